-- Where job workers reach each decision worker. It makes a new certificate and token at every start.
-- `decision_workers` stays empty, so that a job worker of release 0.1 decides for itself during a deploy.
CREATE TABLE decision_endpoints (
    token text PRIMARY KEY,
    agent text NOT NULL,
    host text NOT NULL,
    port integer NOT NULL,
    certificate text NOT NULL,
    encoder text NOT NULL,
    device text NOT NULL,
    precision text NOT NULL,
    seen_at timestamptz NOT NULL DEFAULT now()
);

GRANT SELECT, INSERT, UPDATE, DELETE ON decision_endpoints TO twogear_app;

-- What a transaction adds to a tenant's register. Each row is chained and removed while it commits, so the
-- tenant's lock is never held across a trip to the client, whose event loop may be busy with other jobs.
CREATE TABLE register_entries (
    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    tenant text NOT NULL DEFAULT current_setting('twogear.tenant'),
    kind text NOT NULL,
    data jsonb NOT NULL,
    -- `data` in RFC 8785 form.
    canonical bytea NOT NULL
);
ALTER TABLE register_entries ENABLE ROW LEVEL SECURITY;
CREATE POLICY own_rows ON register_entries USING (tenant = current_setting('twogear.tenant', true));
GRANT SELECT, INSERT ON register_entries TO twogear_app;

-- The hash is that of `Link.covered`, in engine/audit/chain.py.
CREATE FUNCTION chain_entry() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = twogear, pg_temp AS $$
DECLARE
    owner tenants;
    moment timestamptz;
    digest text;
BEGIN
    DELETE FROM register_entries WHERE number = NEW.number;
    SELECT * INTO STRICT owner FROM tenants WHERE id = NEW.tenant FOR NO KEY UPDATE;
    moment := clock_timestamp();
    digest := encode(sha256(
        convert_to(format('{"at":"%s+00:00","chain":"%s","content_digest":null,"data":',
            to_char(moment AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US'), owner.register), 'UTF8')
        || NEW.canonical
        || convert_to(format(',"kind":%s,"previous":"%s","seq":%s,"tenant":%s}',
            to_json(NEW.kind), owner.head, owner.records, to_json(owner.id)), 'UTF8')), 'hex');
    INSERT INTO audit (tenant, chain, seq, at, kind, data, previous, hash)
    VALUES (owner.id, owner.register, owner.records, moment, NEW.kind, NEW.data, owner.head, digest);
    UPDATE tenants SET records = records + 1, head = digest WHERE id = owner.id;
    RETURN NULL;
END $$;
REVOKE ALL ON FUNCTION chain_entry FROM PUBLIC;

CREATE CONSTRAINT TRIGGER chain_at_commit AFTER INSERT ON register_entries
DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION chain_entry();

-- It runs at the end of every job, and would plan its summary anew each time.
ALTER FUNCTION index_record SET plan_cache_mode = force_generic_plan;
