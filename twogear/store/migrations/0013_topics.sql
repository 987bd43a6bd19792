-- The running count of requests that no tool fits, as `TopicWatch` keeps it.
ALTER TABLE rollouts ADD topics jsonb NOT NULL DEFAULT '{}';
