-- Everything at run time goes through the role twogear_app. It owns nothing, so row-level security
-- binds it, and it has no right to change or remove an audit record.

CREATE TABLE tenants (
    id text PRIMARY KEY,
    scope text NOT NULL DEFAULT 'default',
    -- The tenant's own chain in `audit`: job starts and ends, keys, switches, policies.
    register uuid NOT NULL UNIQUE DEFAULT gen_random_uuid(),
    records integer NOT NULL DEFAULT 0,
    head text NOT NULL DEFAULT repeat('0', 64)
);
INSERT INTO tenants (id) VALUES ('default');

CREATE TABLE keys (
    hash bytea PRIMARY KEY,
    tenant text NOT NULL REFERENCES tenants,
    name text NOT NULL,
    roles text[] NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    revoked_at timestamptz
);
CREATE UNIQUE INDEX one_live_key_per_name ON keys (tenant, name) WHERE revoked_at IS NULL;

-- A summary of each job's chain, written in the same transaction. Its row lock orders the chain's writers.
CREATE TABLE jobs (
    uid uuid PRIMARY KEY,
    tenant text NOT NULL REFERENCES tenants,
    id text NOT NULL,
    number bigint GENERATED ALWAYS AS IDENTITY,
    agent text NOT NULL,
    status text NOT NULL DEFAULT 'running'
        CHECK (status IN ('running', 'waiting', 'completed', 'stopped', 'failed', 'cancelled')),
    held text,
    usage jsonb NOT NULL DEFAULT '{}',
    records integer NOT NULL DEFAULT 0,
    head text NOT NULL DEFAULT repeat('0', 64),
    created_at timestamptz NOT NULL DEFAULT now(),
    ended_at timestamptz,
    -- Set while the workflow has not seen the latest change. The reconciler signals it from then on.
    wake_at timestamptz,
    UNIQUE (tenant, id)
) WITH (fillfactor = 80);
CREATE INDEX newest_jobs ON jobs (tenant, number);
CREATE INDEX newest_jobs_by_status ON jobs (tenant, status, number);
CREATE INDEX jobs_to_wake ON jobs (agent, wake_at) WHERE wake_at IS NOT NULL;
CREATE INDEX held_jobs ON jobs (agent) WHERE held IS NOT NULL;

-- `hash` covers every other column. The primary key is what keeps a chain from forking.
CREATE TABLE audit (
    tenant text NOT NULL,
    chain uuid NOT NULL,
    seq integer NOT NULL,
    at timestamptz NOT NULL,
    kind text NOT NULL,
    data jsonb NOT NULL,
    content_digest text,
    previous text NOT NULL,
    hash text NOT NULL,
    PRIMARY KEY (chain, seq)
);

-- UTF-8 JSON as bytes: jsonb would refuse a NUL and reorder keys.
CREATE TABLE content (
    tenant text NOT NULL,
    chain uuid NOT NULL,
    seq integer NOT NULL,
    salt bytea NOT NULL,
    body bytea NOT NULL,
    PRIMARY KEY (chain, seq)
);

CREATE TABLE inbox (
    id text PRIMARY KEY,
    tenant text NOT NULL,
    job uuid NOT NULL REFERENCES jobs ON DELETE CASCADE,
    -- The `asked` record, which holds the item itself.
    seq integer NOT NULL,
    number bigint GENERATED ALWAYS AS IDENTITY,
    -- Null while it waits; then the answer's action, `expired` or `closed`.
    outcome text,
    decided_by text,
    announce_at timestamptz DEFAULT now(),
    announcements integer NOT NULL DEFAULT 0
);
CREATE UNIQUE INDEX one_open_item_per_job ON inbox (job) WHERE outcome IS NULL;
CREATE INDEX open_items ON inbox (tenant, number) WHERE outcome IS NULL;
CREATE INDEX items_to_announce ON inbox (announce_at) WHERE outcome IS NULL AND announce_at IS NOT NULL;

-- The ledger of writes.
CREATE TABLE effects (
    tenant text NOT NULL,
    job uuid NOT NULL REFERENCES jobs ON DELETE CASCADE,
    step integer NOT NULL,
    tool text NOT NULL,
    effect text NOT NULL CHECK (effect IN ('idempotent', 'once')),
    state text NOT NULL CHECK (state IN ('claimed', 'done', 'not_done', 'unknown')),
    attempts integer NOT NULL,
    -- Kept only while the outcome is unknown, to hold the same call back in other jobs.
    fingerprint text,
    PRIMARY KEY (job, step)
);
CREATE INDEX unresolved_effects ON effects (tenant, fingerprint) WHERE fingerprint IS NOT NULL;

-- The kill switch. An empty tenant or tool means all of them.
CREATE TABLE halts (
    tenant text NOT NULL,
    tool text NOT NULL,
    system1 boolean NOT NULL,
    -- A tenant's admin cannot lift an operator's halt.
    by_operator boolean NOT NULL,
    halted_by text NOT NULL,
    halted_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (tenant, tool, system1, by_operator)
);

-- The remaining tables describe agents, which all tenants share. They hold no tenant's data.

CREATE TABLE definitions (version text PRIMARY KEY, agent text NOT NULL, body text NOT NULL);

-- The definition that each agent's newest job worker started with.
CREATE TABLE agents (name text PRIMARY KEY, version text NOT NULL REFERENCES definitions);

-- While an agent has a row here that is fresh, its job workers leave System 1 to its decision workers.
CREATE TABLE decision_workers (id uuid PRIMARY KEY, agent text NOT NULL, seen_at timestamptz NOT NULL);

CREATE TABLE policies (
    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    agent text NOT NULL,
    version text NOT NULL,
    body text NOT NULL,
    from_agent_file boolean NOT NULL,
    published_by text NOT NULL,
    published_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX newest_policy ON policies (agent, number);

-- What each MCP tool is pinned to, and what its server offers instead, if that differs.
CREATE TABLE catalog (
    agent text NOT NULL,
    tool text NOT NULL,
    accepted text,
    accepted_by text,
    signature text,
    offered text,
    signed_by text,
    PRIMARY KEY (agent, tool)
);

-- How many decisions went to the LLM in each hour only because System 1 was down.
CREATE TABLE fallbacks (
    agent text NOT NULL,
    hour timestamptz NOT NULL,
    decisions integer NOT NULL,
    PRIMARY KEY (agent, hour)
);

DO $$
DECLARE
    name text;
BEGIN
    FOREACH name IN ARRAY ARRAY['keys', 'jobs', 'audit', 'content', 'inbox', 'effects', 'halts'] LOOP
        EXECUTE format('ALTER TABLE %I ENABLE ROW LEVEL SECURITY', name);
        EXECUTE format(
            'CREATE POLICY own_rows ON %I USING (tenant = current_setting(''twogear.tenant'', true))', name);
    END LOOP;
END $$;
CREATE POLICY global_halts ON halts FOR SELECT USING (tenant = '');
ALTER TABLE tenants ENABLE ROW LEVEL SECURITY;
CREATE POLICY own_row ON tenants USING (id = current_setting('twogear.tenant', true));

-- The only ways across tenants. They return names and ids, never content.

CREATE FUNCTION key_holder(key_hash bytea) RETURNS TABLE (tenant text, name text, roles text[])
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = twogear, pg_temp AS $$
    SELECT tenant, name, roles FROM keys WHERE hash = key_hash AND revoked_at IS NULL
$$;

CREATE FUNCTION tenant_ids() RETURNS SETOF text
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = twogear, pg_temp AS $$
    SELECT id FROM tenants ORDER BY id
$$;

CREATE FUNCTION every_halt() RETURNS SETOF halts
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = twogear, pg_temp AS $$
    SELECT * FROM halts
$$;

CREATE FUNCTION take_wakes(of_agent text) RETURNS TABLE (tenant text, uid uuid, ended boolean)
LANGUAGE sql SECURITY DEFINER SET search_path = twogear, pg_temp AS $$
    UPDATE jobs SET wake_at = now() + interval '10 seconds'
    WHERE uid IN (
        SELECT uid FROM jobs WHERE agent = of_agent AND wake_at <= now()
        ORDER BY wake_at LIMIT 200 FOR NO KEY UPDATE SKIP LOCKED)
    RETURNING tenant, uid, ended_at IS NOT NULL
$$;

CREATE FUNCTION wake_running_jobs(of_agent text) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = twogear, pg_temp AS $$
    UPDATE jobs SET wake_at = now()
    WHERE uid IN (
        SELECT uid FROM jobs
        WHERE tenant IN (SELECT id FROM tenants) AND status = 'running' AND agent = of_agent
        FOR NO KEY UPDATE SKIP LOCKED)
$$;

-- A job that is still held after this says so again, as soon as its worker has looked.
CREATE FUNCTION wake_held_jobs(of_tenant text, of_agent text) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = twogear, pg_temp AS $$
    UPDATE jobs SET wake_at = now(), status = 'running', held = NULL
    WHERE held IS NOT NULL AND of_tenant IN ('', tenant) AND of_agent IN ('', agent)
$$;

CREATE FUNCTION take_announcements(of_agent text) RETURNS TABLE (tenant text, id text)
LANGUAGE sql SECURITY DEFINER SET search_path = twogear, pg_temp AS $$
    UPDATE inbox
    SET announce_at = now() + interval '1 second' * least(15 * 2 ^ least(announcements, 8), 3600),
        announcements = announcements + 1
    WHERE id IN (
        SELECT inbox.id FROM inbox JOIN jobs ON jobs.uid = inbox.job
        WHERE outcome IS NULL AND announce_at <= now() AND agent = of_agent
        ORDER BY announce_at LIMIT 20 FOR NO KEY UPDATE OF inbox SKIP LOCKED)
    RETURNING tenant, id
$$;

REVOKE ALL ON ALL FUNCTIONS IN SCHEMA twogear FROM PUBLIC;
GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA twogear TO twogear_app;
GRANT USAGE ON SCHEMA twogear TO twogear_app;
GRANT SELECT ON migrations TO twogear_app;
GRANT SELECT, INSERT ON audit, definitions, policies TO twogear_app;
GRANT SELECT, INSERT, DELETE ON content, halts TO twogear_app;
GRANT SELECT, INSERT, UPDATE ON tenants, keys, jobs, inbox, effects, catalog, fallbacks, agents TO twogear_app;
GRANT SELECT, INSERT, UPDATE, DELETE ON decision_workers TO twogear_app;
