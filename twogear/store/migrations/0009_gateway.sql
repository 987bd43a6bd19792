-- Null: the key may use every route that its roles allow.
ALTER TABLE keys ADD COLUMN confined_to text CHECK (confined_to IN ('read', 'calls'));

CREATE FUNCTION live_key(key_hash bytea) RETURNS SETOF keys
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = twogear, pg_temp AS $$
BEGIN
    RETURN QUERY SELECT * FROM keys WHERE hash = key_hash AND revoked_at IS NULL;
END $$;

-- Release 0.1 looks keys up with this, and may still be serving during a deploy. It cannot confine a key.
CREATE OR REPLACE FUNCTION key_holder(key_hash bytea) RETURNS TABLE (tenant text, name text, roles text[])
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = twogear, pg_temp AS $$
    SELECT tenant, name, roles FROM live_key(key_hash) WHERE confined_to IS NULL
$$;

-- One query serves every caller that waits, of whichever tenant. It returns counts and statuses, never content.
-- A parent counts as running while a descendant is.
CREATE FUNCTION job_progress(uids uuid[]) RETURNS TABLE (uid uuid, records integer, status text)
-- Planning it costs five times what running it does, and only PL/pgSQL keeps a plan.
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = twogear, pg_temp SET plan_cache_mode = force_generic_plan
AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY SELECT uid, records, CASE WHEN held = 'children' AND EXISTS (
        WITH RECURSIVE below AS (
            SELECT uid, status, held FROM jobs WHERE parent = asked.uid
            UNION ALL
            SELECT jobs.uid, jobs.status, jobs.held FROM jobs JOIN below ON parent = below.uid
            WHERE below.held = 'children')
        SELECT FROM below WHERE status = 'running') THEN 'running' ELSE status END
    FROM jobs asked WHERE uid = ANY (uids);
END $$;

REVOKE ALL ON FUNCTION live_key, job_progress FROM PUBLIC;
GRANT EXECUTE ON FUNCTION live_key, job_progress TO twogear_app;

-- Whether a UHP request asked for its answer as JSON.
ALTER TABLE requests ADD COLUMN typed boolean NOT NULL DEFAULT false;

-- MCP has no idempotency key, so this is what lets a resent or repeated call join the job of the first.
-- A row hangs on its job's first content: a fingerprint has no salt, and must be erased with the arguments.
CREATE TABLE mcp_calls (
    tenant text NOT NULL,
    -- A digest of the key, the agent, the tool and the arguments.
    fingerprint text NOT NULL,
    -- A digest of the client's own name for the call.
    request text NOT NULL,
    job uuid NOT NULL,
    start integer NOT NULL DEFAULT 0 CHECK (start = 0),
    -- True until the client has been sent the outcome.
    untold boolean NOT NULL,
    PRIMARY KEY (tenant, fingerprint, request),
    FOREIGN KEY (job, start) REFERENCES content (chain, seq) ON DELETE CASCADE DEFERRABLE INITIALLY DEFERRED
);
CREATE UNIQUE INDEX one_untold_mcp_call ON mcp_calls (tenant, fingerprint) WHERE untold;
CREATE INDEX mcp_calls_of_job ON mcp_calls (job);

ALTER TABLE mcp_calls ENABLE ROW LEVEL SECURITY;
CREATE POLICY own_rows ON mcp_calls USING (tenant = current_setting('twogear.tenant', true));
GRANT SELECT, INSERT, UPDATE ON mcp_calls TO twogear_app;
