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
