-- Each person's halt stands by itself. Key names are unique only within a tenant.
ALTER TABLE halts ADD COLUMN by_tenant text NOT NULL DEFAULT '';
ALTER TABLE halts DROP CONSTRAINT halts_pkey;
ALTER TABLE halts ADD PRIMARY KEY (tenant, tool, system1, by_operator, halted_by, by_tenant);

-- When a deploy meets a policy that a person applied, the row that it adds combines the two.
ALTER TABLE policies
    ADD COLUMN file_version text,
    ADD COLUMN applied bigint REFERENCES policies;

-- Set on the jobs that were open when a restore was noticed, until each has put that on its record.
ALTER TABLE jobs ADD COLUMN restored boolean NOT NULL DEFAULT false;

-- One row. A copy of the database carries the identity of its original, and so gives itself away.
CREATE TABLE installation (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    identity text,
    restore_noticed_at timestamptz
);
INSERT INTO installation DEFAULT VALUES;

CREATE FUNCTION mark_open_jobs_restored() RETURNS bigint
LANGUAGE sql SECURITY DEFINER SET search_path = twogear, pg_temp AS $$
    WITH marked AS (
        UPDATE jobs SET restored = true
        WHERE tenant IN (SELECT id FROM tenants) AND status IN ('running', 'waiting') RETURNING 1)
    SELECT count(*) FROM marked
$$;

-- The agent's schedules that Temporal has been given.
CREATE TABLE schedules (
    agent text NOT NULL,
    name text NOT NULL,
    PRIMARY KEY (agent, name)
);

-- The ends of jobs that the webhook has yet to take. A job that is retried ends more than once.
ALTER TABLE agents ADD COLUMN has_webhook boolean NOT NULL DEFAULT false;
CREATE TABLE unannounced_endings (
    tenant text NOT NULL,
    job uuid NOT NULL REFERENCES jobs ON DELETE CASCADE,
    -- The `ended` record.
    seq integer NOT NULL,
    agent text NOT NULL,
    announce_at timestamptz NOT NULL DEFAULT now(),
    announcements integer NOT NULL DEFAULT 0,
    PRIMARY KEY (job, seq)
);
CREATE INDEX endings_to_announce ON unannounced_endings (agent, announce_at);
ALTER TABLE unannounced_endings ENABLE ROW LEVEL SECURITY;
CREATE POLICY own_rows ON unannounced_endings USING (tenant = current_setting('twogear.tenant', true));

-- A trigger, so that the note shares the ending's commit, whichever release's process makes it.
CREATE FUNCTION note_ending() RETURNS trigger LANGUAGE plpgsql SET search_path = twogear, pg_temp AS $$
BEGIN
    IF (SELECT has_webhook FROM agents WHERE name = NEW.agent) THEN
        INSERT INTO unannounced_endings (tenant, job, seq, agent)
        SELECT tenant, chain, seq, NEW.agent FROM audit WHERE chain = NEW.uid AND kind = 'ended'
        ORDER BY seq DESC LIMIT 1 ON CONFLICT DO NOTHING;
    END IF;
    RETURN NULL;
END $$;
CREATE TRIGGER note_ending AFTER UPDATE OF ended_at ON jobs FOR EACH ROW
    WHEN (NEW.ended_at IS NOT NULL AND OLD.ended_at IS NULL)
    EXECUTE FUNCTION note_ending();

CREATE FUNCTION take_endings(of_agent text) RETURNS TABLE (tenant text, job uuid, seq integer)
LANGUAGE sql SECURITY DEFINER SET search_path = twogear, pg_temp AS $$
    UPDATE unannounced_endings
    SET announce_at = now() + interval '1 second' * least(15 * 2 ^ least(announcements, 8), 3600),
        announcements = announcements + 1
    WHERE (job, seq) IN (
        SELECT job, seq FROM unannounced_endings WHERE agent = of_agent AND announce_at <= now()
        ORDER BY announce_at LIMIT 20 FOR NO KEY UPDATE SKIP LOCKED)
    RETURNING tenant, job, seq
$$;

-- If Temporal runs fewer workflows than there are jobs that wait, it has lost some, and their timers with them.
CREATE FUNCTION wake_forgotten_jobs(of_agent text, workflows bigint) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = twogear, pg_temp AS $$
    WITH waiting AS (
        SELECT uid FROM jobs WHERE tenant IN (SELECT id FROM tenants) AND status = 'waiting' AND agent = of_agent)
    UPDATE jobs SET wake_at = now()
    WHERE (SELECT count(*) FROM waiting) > workflows
        AND uid IN (SELECT uid FROM jobs WHERE uid IN (SELECT uid FROM waiting) FOR NO KEY UPDATE SKIP LOCKED)
$$;

CREATE FUNCTION purge_uploads(kept_for interval) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = twogear, pg_temp AS $$
    DELETE FROM uploads WHERE tenant IN (SELECT id FROM tenants) AND created_at < now() - kept_for
$$;

-- Temporal goes on listing a worker for minutes after it has gone, so each says here that it is alive.
CREATE TABLE job_workers (id uuid PRIMARY KEY, agent text NOT NULL, seen_at timestamptz NOT NULL);

REVOKE ALL ON FUNCTION mark_open_jobs_restored, note_ending, take_endings, wake_forgotten_jobs, purge_uploads
    FROM PUBLIC;
GRANT EXECUTE ON FUNCTION mark_open_jobs_restored, note_ending, take_endings, wake_forgotten_jobs, purge_uploads
    TO twogear_app;
GRANT SELECT, UPDATE ON installation TO twogear_app;
GRANT SELECT, INSERT, UPDATE, DELETE ON schedules, unannounced_endings, job_workers TO twogear_app;
