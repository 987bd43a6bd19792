-- A worker that takes up a stale rollout holds it until then. If it has not finished by that time, another takes
-- it up, so an outage or a lost worker delays the work and does not drop it.
ALTER TABLE rollouts ADD assessing_until timestamptz;

CREATE OR REPLACE FUNCTION tenants_to_learn_for(of_agent text) RETURNS SETOF text
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = twogear, pg_temp AS $$
    SELECT id FROM tenants WHERE EXISTS (
        SELECT FROM jobs WHERE agent = of_agent AND tenant = tenants.id AND unlearned AND ended_at IS NOT NULL)
    UNION
    SELECT tenant FROM rollouts
    WHERE agent = of_agent AND (stale OR assessing_until <= now() OR training_until <= now())
$$;

-- `file_models` follows the newest worker that is alive, and one with System 1 before any without.
ALTER TABLE job_workers ADD started_at timestamptz NOT NULL DEFAULT now(), ADD has_system1 boolean NOT NULL DEFAULT true;
