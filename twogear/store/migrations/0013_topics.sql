-- Whether a tool fitted a job's request, once it has ended. NULL if System 1 was not asked to choose one.
ALTER TABLE jobs ADD fit text;  -- tool, no_tool or unknown.
CREATE INDEX jobs_to_count_topics_in ON jobs (agent, tenant, number) WHERE unlearned OR fit IS NOT NULL;

-- The newest job when new topics last appeared, and `Rollout.voids`.
ALTER TABLE rollouts ADD topics_after bigint NOT NULL DEFAULT 0, ADD voids jsonb NOT NULL DEFAULT '{}';

-- Like `file_models`, this belongs to no tenant. A sketch holds short hashes of masked requests.
CREATE TABLE calibration_files (
    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    agent text NOT NULL,
    sketch text NOT NULL
);
GRANT SELECT, INSERT ON calibration_files TO twogear_app;
ALTER TABLE file_models ADD calibration bigint NOT NULL DEFAULT 0;
