-- A family is a job and its descendants, or the calls of one session. Its members share a budget.
ALTER TABLE jobs
    ADD COLUMN parent uuid,
    ADD COLUMN family uuid,
    ADD COLUMN session text,
    -- Set from a cancellation until the job has ended, so that a tool in flight can be told.
    ADD COLUMN cancelling boolean NOT NULL DEFAULT false;
CREATE INDEX children_of_job ON jobs (parent, number) WHERE parent IS NOT NULL;
CREATE INDEX jobs_of_session ON jobs (tenant, session, number) WHERE session IS NOT NULL;

-- The sum of what its members' chains say. Its row is locked before any member's, so they take turns.
CREATE TABLE families (
    id uuid PRIMARY KEY,
    tenant text NOT NULL,
    steps bigint NOT NULL DEFAULT 0,
    tokens bigint NOT NULL DEFAULT 0,
    nano_usd bigint NOT NULL DEFAULT 0,
    children bigint NOT NULL DEFAULT 0,
    reserved_tokens bigint NOT NULL DEFAULT 0,
    reserved_nano_usd bigint NOT NULL DEFAULT 0
);

-- The `remembered` records of each conversation and session, in the order in which they were written.
CREATE TABLE memories (
    tenant text NOT NULL,
    thread uuid NOT NULL,
    number bigint GENERATED ALWAYS AS IDENTITY,
    job uuid NOT NULL REFERENCES jobs ON DELETE CASCADE,
    seq integer NOT NULL,
    PRIMARY KEY (thread, number)
);

-- `call` is a fingerprint that is kept until the job is erased, so that people hear of an identical call.
ALTER TABLE effects
    ADD COLUMN call text,
    ADD COLUMN at timestamptz NOT NULL DEFAULT now(),
    -- An attempt answered late that it took effect: after another had, or after it was taken as not done.
    ADD COLUMN surprise text CHECK (surprise IN ('repeated', 'thought_failed'));
UPDATE effects SET call = fingerprint WHERE fingerprint IS NOT NULL;
CREATE INDEX identical_effects ON effects (tenant, call, state, at) WHERE call IS NOT NULL;
CREATE INDEX surprises ON effects (tenant, at) WHERE surprise IS NOT NULL;

ALTER TABLE inbox ADD COLUMN call text;
CREATE INDEX identical_items ON inbox (tenant, call, number) WHERE call IS NOT NULL;

-- A job that waits for a time, an event or its children is not held by anything that a person can lift.
CREATE OR REPLACE FUNCTION wake_held_jobs(of_tenant text, of_agent text) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = twogear, pg_temp AS $$
    UPDATE jobs SET wake_at = now(), status = 'running', held = NULL
    WHERE held NOT IN ('timer', 'event', 'children') AND of_tenant IN ('', tenant) AND of_agent IN ('', agent)
$$;

-- A worker that starts may be the remedy that a held job waits for.
CREATE OR REPLACE FUNCTION wake_running_jobs(of_agent text) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = twogear, pg_temp AS $$
    UPDATE jobs SET wake_at = now()
    WHERE uid IN (
        SELECT uid FROM jobs
        WHERE tenant IN (SELECT id FROM tenants) AND agent = of_agent
            AND (status = 'running' OR held NOT IN ('timer', 'event', 'children'))
        FOR NO KEY UPDATE SKIP LOCKED)
$$;

DO $$
DECLARE
    name text;
BEGIN
    FOREACH name IN ARRAY ARRAY['families', 'memories'] LOOP
        EXECUTE format('ALTER TABLE %I ENABLE ROW LEVEL SECURITY', name);
        EXECUTE format(
            'CREATE POLICY own_rows ON %I USING (tenant = current_setting(''twogear.tenant'', true))', name);
    END LOOP;
END $$;

GRANT SELECT, INSERT, UPDATE ON families TO twogear_app;
GRANT SELECT, INSERT ON memories TO twogear_app;
