-- Every System 1 that has decided something, so that its decisions can be replayed. Rows never change.
-- An empty tenant means the whole agent's. A model that learned from one tenant's labels is that tenant's alone.

CREATE TABLE models (
    tenant text NOT NULL,
    agent text NOT NULL,
    version text NOT NULL,
    encoder text NOT NULL,
    max_error double precision NOT NULL,
    heads bytea NOT NULL,
    stored_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (tenant, agent, version)
);

-- In parts, since a graph can be larger than a value may be.
CREATE TABLE encoders (
    tenant text NOT NULL,
    identity text NOT NULL,
    file text NOT NULL CHECK (file IN ('model.onnx', 'tokenizer.json')),
    part integer NOT NULL,
    body bytea NOT NULL,
    PRIMARY KEY (tenant, identity, file, part)
);

-- Weights hardly compress, and trying would slow a worker's first start.
ALTER TABLE models ALTER heads SET STORAGE EXTERNAL;
ALTER TABLE encoders ALTER body SET STORAGE EXTERNAL;

DO $$
DECLARE
    name text;
BEGIN
    FOREACH name IN ARRAY ARRAY['models', 'encoders'] LOOP
        EXECUTE format('ALTER TABLE %I ENABLE ROW LEVEL SECURITY', name);
        EXECUTE format(
            'CREATE POLICY own_rows ON %I USING (tenant = current_setting(''twogear.tenant'', true))', name);
        EXECUTE format('CREATE POLICY shared_rows ON %I FOR SELECT USING (tenant = '''')', name);
    END LOOP;
END $$;

GRANT SELECT, INSERT ON models, encoders TO twogear_app;
