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
-- `model_version` is that of the worker's agent file, or NULL without System 1.
ALTER TABLE job_workers ADD started_at timestamptz NOT NULL DEFAULT now(), ADD model_version text;

-- It rises whenever there is new evidence, which tells the workers of an older file to look at their own models.
ALTER TABLE rollouts ADD assessments bigint NOT NULL DEFAULT 0;

CREATE FUNCTION assessments_begun(of_agent text) RETURNS TABLE (tenant text, assessments bigint)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = twogear, pg_temp AS $$
    SELECT tenant, assessments FROM rollouts WHERE agent = of_agent
$$;
REVOKE ALL ON FUNCTION assessments_begun FROM PUBLIC;
GRANT EXECUTE ON FUNCTION assessments_begun TO twogear_app;
