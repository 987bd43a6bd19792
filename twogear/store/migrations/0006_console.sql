-- A browser's sign-in to the console, or a link that gives one. Only the hash of its token is kept.
-- It has no rights of its own: each request takes them from the key, so it ends when the key is revoked.
CREATE TABLE sign_ins (
    hash bytea PRIMARY KEY,
    tenant text NOT NULL REFERENCES tenants,
    -- No foreign key: the local stack's key has no row.
    key_hash bytea NOT NULL,
    is_link boolean NOT NULL,
    expires_at timestamptz NOT NULL
);

ALTER TABLE sign_ins ENABLE ROW LEVEL SECURITY;
CREATE POLICY own_rows ON sign_ins USING (tenant = current_setting('twogear.tenant', true));
GRANT SELECT, INSERT, DELETE ON sign_ins TO twogear_app;
