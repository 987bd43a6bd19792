-- When a worker is to score the models and assess them. One that is at it moves this ahead, and clears it when
-- it has finished, so that an outage or a lost worker delays the work and does not drop it.
ALTER TABLE rollouts DROP stale, ADD assess_at timestamptz DEFAULT now();

CREATE OR REPLACE FUNCTION tenants_to_learn_for(of_agent text) RETURNS SETOF text
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = twogear, pg_temp AS $$
    SELECT id FROM tenants WHERE EXISTS (
        SELECT FROM jobs WHERE agent = of_agent AND tenant = tenants.id AND unlearned AND ended_at IS NOT NULL)
    UNION
    SELECT tenant FROM rollouts WHERE agent = of_agent AND (assess_at <= now() OR training_until <= now())
$$;

CREATE OR REPLACE FUNCTION mark_rollouts_stale(of_agent text) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = twogear, pg_temp AS $$
    UPDATE rollouts SET assess_at = now() WHERE agent = of_agent
$$;
