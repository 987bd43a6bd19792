-- A conversation is a series of jobs, named by the uid of its first. Null: a job on its own.
ALTER TABLE jobs ADD COLUMN conversation uuid;
CREATE INDEX jobs_of_conversation ON jobs (conversation, number) WHERE conversation IS NOT NULL;
CREATE UNIQUE INDEX one_open_job_per_conversation ON jobs (conversation)
    WHERE conversation IS NOT NULL AND ended_at IS NULL;
CREATE INDEX newest_conversations ON jobs (tenant, number) WHERE conversation = uid;
CREATE INDEX items_of_job ON inbox (job, seq);

ALTER TABLE agents ADD COLUMN created_at timestamptz NOT NULL DEFAULT now();

-- A file hangs on the first content of the job that last wrote it, so erasing that erases the file.
CREATE TABLE workspace_files (
    tenant text NOT NULL,
    -- For a job on its own, its uid.
    conversation uuid NOT NULL,
    path text NOT NULL,
    body bytea NOT NULL,
    job uuid NOT NULL,
    start integer NOT NULL DEFAULT 0 CHECK (start = 0),
    written_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (conversation, path),
    FOREIGN KEY (job, start) REFERENCES content (chain, seq) ON DELETE CASCADE DEFERRABLE INITIALLY DEFERRED
);
CREATE INDEX files_of_job ON workspace_files (job);

-- Files that wait to be attached to a task.
CREATE TABLE uploads (
    tenant text NOT NULL,
    id text PRIMARY KEY,
    filename text NOT NULL,
    body bytea NOT NULL,
    -- Erasing any of these jobs erases the upload.
    used_by uuid[] NOT NULL DEFAULT '{}',
    created_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX uploads_by_age ON uploads (tenant, created_at);

-- A response is the stretch of a job's chain that begins at `seq`. This is the request that began it, if one did.
CREATE TABLE requests (
    tenant text NOT NULL,
    job uuid NOT NULL REFERENCES jobs ON DELETE CASCADE,
    seq integer NOT NULL,
    -- A digest of the Idempotency-Key. It outlives the body, so that a late retry still starts nothing.
    key text,
    -- What the response echoes, as JSON. Null once the response is deleted or the job is erased.
    body bytea,
    PRIMARY KEY (job, seq),
    UNIQUE (tenant, key)
);

DO $$
DECLARE
    name text;
BEGIN
    FOREACH name IN ARRAY ARRAY['workspace_files', 'uploads', 'requests'] LOOP
        EXECUTE format('ALTER TABLE %I ENABLE ROW LEVEL SECURITY', name);
        EXECUTE format(
            'CREATE POLICY own_rows ON %I USING (tenant = current_setting(''twogear.tenant'', true))', name);
    END LOOP;
END $$;

GRANT SELECT, INSERT, UPDATE ON workspace_files, requests TO twogear_app;
GRANT SELECT, INSERT, UPDATE, DELETE ON uploads TO twogear_app;
