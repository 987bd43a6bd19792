-- These tables describe agents, which all tenants share. They hold no tenant's data.

-- What each agent's newest worker offers at /v1/systemone. The heads are in `models`, the files in `encoders`.
CREATE TABLE question_offers (agent text PRIMARY KEY, body jsonb NOT NULL);

-- What a remote System 1 said of an agent file's examples, so that each is paid for once.
-- `question` and `example` are digests.
CREATE TABLE remote_votes (
    question text NOT NULL,
    served_by text NOT NULL,
    example text NOT NULL,
    vote jsonb NOT NULL,
    PRIMARY KEY (question, served_by, example)
);

-- The scale and bound that those votes gave. Rows never change.
CREATE TABLE remote_calibrations (
    basis text NOT NULL,
    served_by text NOT NULL,
    body jsonb NOT NULL,
    stored_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (basis, served_by)
);

GRANT SELECT, INSERT, UPDATE ON question_offers TO twogear_app;
GRANT SELECT, INSERT ON remote_votes, remote_calibrations TO twogear_app;
