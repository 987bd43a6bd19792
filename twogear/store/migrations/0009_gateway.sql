-- Null: the key may use every route that its roles allow.
ALTER TABLE keys ADD COLUMN confined_to text CHECK (confined_to IN ('read', 'calls'));

CREATE FUNCTION live_key(key_hash bytea) RETURNS SETOF keys
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = twogear, pg_temp AS $$
    SELECT * FROM keys WHERE hash = key_hash AND revoked_at IS NULL
$$;

-- Release 0.1 looks keys up with this, and may still be serving during a deploy. It cannot confine a key.
CREATE OR REPLACE FUNCTION key_holder(key_hash bytea) RETURNS TABLE (tenant text, name text, roles text[])
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = twogear, pg_temp AS $$
    SELECT tenant, name, roles FROM live_key(key_hash) WHERE confined_to IS NULL
$$;

-- One query serves every caller that waits, of whichever tenant. It returns counts and statuses, never content.
CREATE FUNCTION job_progress(uids uuid[]) RETURNS TABLE (uid uuid, records integer, status text)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = twogear, pg_temp AS $$
    SELECT uid, records, status FROM jobs WHERE uid = ANY (uids)
$$;

REVOKE ALL ON FUNCTION live_key, job_progress FROM PUBLIC;
GRANT EXECUTE ON FUNCTION live_key, job_progress TO twogear_app;
