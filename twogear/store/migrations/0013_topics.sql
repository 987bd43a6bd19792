-- Whether the planner found no tool for a job. NULL unless it has completed, and System 1 was asked to choose one.
ALTER TABLE jobs ADD unmatched boolean;
CREATE INDEX jobs_to_count_topics_in ON jobs (agent, tenant, number) WHERE unlearned OR unmatched IS NOT NULL;

-- The newest job when new topics last appeared. Only later ones are counted.
ALTER TABLE rollouts ADD topics_after bigint NOT NULL DEFAULT 0;
