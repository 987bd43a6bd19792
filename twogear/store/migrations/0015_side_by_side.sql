-- What it takes for workers with different agent files to run side by side.

-- The definition whose tools the planner chose among. NULL for a label that speaks of every tool.
ALTER TABLE labels ADD offered text;

-- `Rollout.assessed`.
ALTER TABLE rollouts ADD assessed bigint NOT NULL DEFAULT 0;

DROP FUNCTION assessments_begun, live_rollouts;  -- Release 0.1 calls neither.
CREATE FUNCTION live_rollouts(of_agent text, of_basis text)
RETURNS TABLE (
    tenant text, champion text, challenger text, canary double precision, assurances jsonb, warming_up boolean,
    assessed bigint)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = twogear, pg_temp AS $$
    SELECT usable.tenant, usable.champion, usable.challenger, usable.canary, r.assurances, r.warming_up, r.assessed
    FROM rollouts_in_force(of_agent, of_basis) usable
    JOIN rollouts r ON (r.agent, r.tenant) = (of_agent, usable.tenant)
$$;

-- For a worker that waits for another's training. NULL after a fault.
ALTER TABLE rollouts ADD training_outcome text;

-- A digest of the entry that Temporal was last given.
ALTER TABLE schedules ADD version text;

-- The schedule that started a job, or its family.
ALTER TABLE jobs ADD schedule text;
UPDATE jobs SET schedule = name FROM schedules
WHERE jobs.agent = schedules.agent AND starts_with(id, jobs.agent || ':' || name || ':');
CREATE INDEX jobs_of_schedule ON jobs (agent, schedule, coalesce(ended_at, 'infinity')) WHERE schedule IS NOT NULL;

-- It looks across tenants, since a deploy may move a schedule from one to another.
CREATE FUNCTION other_runs(of_agent text, of_schedule text, but uuid, at timestamptz) RETURNS text
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = twogear, pg_temp AS $$
    SELECT CASE WHEN bool_or(created_at <= at) THEN 'overlaps' WHEN bool_or(ended_at IS NULL) THEN 'behind' END
    FROM jobs WHERE (agent, schedule) = (of_agent, of_schedule) AND coalesce(ended_at, 'infinity') > at
        AND coalesce(family, uid) <> but
$$;

REVOKE ALL ON FUNCTION live_rollouts, other_runs FROM PUBLIC;
GRANT EXECUTE ON FUNCTION live_rollouts, other_runs TO twogear_app;
