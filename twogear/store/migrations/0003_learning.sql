-- Labels, and the models that are trained on them. All but `file_models` belong to one tenant.

-- What each agent's newest job worker made of its file. `basis` stands for the tools and the bound.
CREATE TABLE file_models (
    agent text PRIMARY KEY,
    version text,
    basis text NOT NULL,
    max_error double precision NOT NULL,
    mode text,
    acts boolean NOT NULL
);

-- A label hangs on its decision's job's first content, so erasing that erases the label, even in a race.
CREATE TABLE labels (
    number bigint GENERATED ALWAYS AS IDENTITY UNIQUE,
    tenant text NOT NULL,
    agent text NOT NULL,
    job uuid NOT NULL,
    seq integer NOT NULL,
    start integer NOT NULL DEFAULT 0 CHECK (start = 0),
    tool text,
    -- A row of an examples file, as JSON.
    example bytea NOT NULL,
    labelled_by text NOT NULL,
    labelled_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    PRIMARY KEY (job, seq),
    FOREIGN KEY (job, start) REFERENCES content (chain, seq) ON DELETE CASCADE
);
CREATE INDEX labels_of_agent ON labels (tenant, agent, labelled_at);

-- Calls of System 1's that were drawn at random for review. Only these estimate its live error.
CREATE TABLE samples (
    number bigint GENERATED ALWAYS AS IDENTITY,
    tenant text NOT NULL,
    agent text NOT NULL,
    job uuid NOT NULL,
    seq integer NOT NULL,
    start integer NOT NULL DEFAULT 0 CHECK (start = 0),
    model_version text NOT NULL,
    tool text NOT NULL,
    PRIMARY KEY (job, seq),
    FOREIGN KEY (job, start) REFERENCES content (chain, seq) ON DELETE CASCADE
);
CREATE INDEX samples_of_model ON samples (tenant, agent, model_version, number);

CREATE TABLE trainings (
    tenant text NOT NULL,
    agent text NOT NULL,
    version text NOT NULL,
    basis text NOT NULL,
    labels bigint[] NOT NULL,
    PRIMARY KEY (tenant, agent, version)
);

CREATE TABLE rollouts (
    tenant text NOT NULL,
    agent text NOT NULL,
    -- Null: the agent file's model.
    champion text,
    challenger text,
    canary double precision NOT NULL DEFAULT 0,
    earlier text[] NOT NULL DEFAULT '{}',
    shadowed jsonb NOT NULL DEFAULT '{}',
    judgement jsonb,
    PRIMARY KEY (agent, tenant)
);

CREATE TABLE alerts (
    tenant text NOT NULL,
    agent text NOT NULL,
    model_version text NOT NULL,
    kind text NOT NULL,
    message text NOT NULL,
    raised_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (tenant, agent, model_version, kind)
);

CREATE TABLE drift_watches (
    tenant text NOT NULL,
    agent text NOT NULL,
    -- The model that is watched, and the number of its first job. Its first jobs are what is normal.
    model_version text,
    first_job bigint NOT NULL DEFAULT 0,
    last_job bigint NOT NULL,
    checked_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (tenant, agent)
);

DO $$
DECLARE
    name text;
BEGIN
    FOREACH name IN ARRAY ARRAY['labels', 'samples', 'trainings', 'rollouts', 'alerts', 'drift_watches'] LOOP
        EXECUTE format('ALTER TABLE %I ENABLE ROW LEVEL SECURITY', name);
        EXECUTE format(
            'CREATE POLICY own_rows ON %I USING (tenant = current_setting(''twogear.tenant'', true))', name);
    END LOOP;
END $$;

-- For workers, which serve every tenant. Versions and tool names only. A model for other tools is left out.
CREATE FUNCTION rollouts_in_force(of_agent text, of_basis text)
RETURNS TABLE (tenant text, champion text, challenger text, canary double precision, shadowed jsonb)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = twogear, pg_temp AS $$
    SELECT r.tenant, a.version, b.version, CASE WHEN b.version IS NULL THEN 0 ELSE r.canary END, r.shadowed
    FROM rollouts r
    LEFT JOIN trainings a ON (a.tenant, a.agent, a.version, a.basis) = (r.tenant, r.agent, r.champion, of_basis)
    LEFT JOIN trainings b ON (b.tenant, b.agent, b.version, b.basis) = (r.tenant, r.agent, r.challenger, of_basis)
    WHERE r.agent = of_agent
$$;

REVOKE ALL ON FUNCTION rollouts_in_force FROM PUBLIC;
GRANT EXECUTE ON FUNCTION rollouts_in_force TO twogear_app;
GRANT SELECT, INSERT ON samples TO twogear_app;
GRANT SELECT, INSERT, UPDATE ON file_models, labels, trainings, rollouts, drift_watches TO twogear_app;
GRANT SELECT, INSERT, DELETE ON alerts TO twogear_app;
