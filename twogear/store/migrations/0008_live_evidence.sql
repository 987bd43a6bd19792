-- Learning from the planner, and certificates from a random sample of live decisions.

-- Jobs from before this migration were not sampled, and their planner saw System 1's guesses.
ALTER TABLE jobs ADD unlearned boolean NOT NULL DEFAULT false;
ALTER TABLE jobs ALTER unlearned SET DEFAULT true;
CREATE INDEX jobs_to_learn_from ON jobs (agent, tenant, number) WHERE unlearned AND ended_at IS NOT NULL;

ALTER TABLE file_models
    ADD sample double precision NOT NULL DEFAULT 0.05,
    ADD promote text NOT NULL DEFAULT 'manual',
    -- The calibration file's.
    ADD certificate jsonb,
    ADD exemplified text[] NOT NULL DEFAULT '{}';

ALTER TABLE labels
    ADD by_planner boolean NOT NULL DEFAULT false,
    -- Null unless the decision was drawn for a check. The random ones test models, and never train one.
    ADD draw text CHECK (draw IN ('random', 'check')),
    -- False for the planner's choice in a job that did not end well.
    ADD teaches boolean NOT NULL DEFAULT true,
    ADD first boolean NOT NULL DEFAULT true;
UPDATE labels SET draw = 'check' WHERE (job, seq) IN (SELECT job, seq FROM samples);
CREATE INDEX labels_by_number ON labels (tenant, agent, number) INCLUDE (by_planner, draw, teaches, tool);
CREATE INDEX evidence ON labels (tenant, agent, number) WHERE draw IS NOT NULL OR NOT by_planner;

-- What each model makes of the labelled decisions that it was not trained on. It goes with its label.
CREATE TABLE predictions (
    tenant text NOT NULL,
    agent text NOT NULL,
    model_version text NOT NULL,
    label bigint NOT NULL REFERENCES labels (number) ON DELETE CASCADE,
    -- Null: it would make no call, and the other columns say nothing.
    tool text,
    args bytea,
    confidence double precision NOT NULL,
    familiar boolean NOT NULL,
    inferred boolean NOT NULL,
    follow_up boolean NOT NULL,
    -- Null: the label has no arguments to hold an inferred one against.
    is_right boolean,
    PRIMARY KEY (tenant, agent, model_version, label)
);
CREATE INDEX predictions_of_label ON predictions (label);

-- A null `learned_live` marks a model of release 0.1, which is fitted again from the same labels.
ALTER TABLE trainings ADD certificate jsonb, ADD learned_live boolean, ADD has_acted boolean NOT NULL DEFAULT true;

ALTER TABLE rollouts
    ADD assurances jsonb NOT NULL DEFAULT '{}',
    ADD warming_up boolean,
    ADD vetoed text,
    -- The newest label, and the agent file's model, that the last training started from.
    ADD trained_through bigint NOT NULL DEFAULT 0,
    ADD trained_from text,
    -- Set when a label has changed, until a worker has looked.
    ADD stale boolean NOT NULL DEFAULT true,
    -- The training that is asked for or under way. A worker holds it until `training_until`.
    ADD training_by text,
    ADD training_since timestamptz,
    ADD training_step text,
    ADD training_until timestamptz;

-- Who was last offered each decision, so that two reviewers get different ones.
CREATE TABLE review_leases (
    tenant text NOT NULL,
    job uuid NOT NULL,
    seq integer NOT NULL,
    reviewer text NOT NULL,
    until timestamptz NOT NULL,
    PRIMARY KEY (job, seq)
);

DO $$
DECLARE
    name text;
BEGIN
    FOREACH name IN ARRAY ARRAY['predictions', 'review_leases'] LOOP
        EXECUTE format('ALTER TABLE %I ENABLE ROW LEVEL SECURITY', name);
        EXECUTE format(
            'CREATE POLICY own_rows ON %I USING (tenant = current_setting(''twogear.tenant'', true))', name);
    END LOOP;
END $$;

-- For workers, which serve every tenant. Versions, tool names and figures only.
CREATE FUNCTION live_rollouts(of_agent text, of_basis text)
RETURNS TABLE (
    tenant text, champion text, challenger text, canary double precision, assurances jsonb, warming_up boolean)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = twogear, pg_temp AS $$
    SELECT usable.tenant, usable.champion, usable.challenger, usable.canary, r.assurances, r.warming_up
    FROM rollouts_in_force(of_agent, of_basis) usable
    JOIN rollouts r ON (r.agent, r.tenant) = (of_agent, usable.tenant)
$$;

CREATE FUNCTION tenants_to_learn_for(of_agent text) RETURNS SETOF text
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = twogear, pg_temp AS $$
    SELECT id FROM tenants WHERE EXISTS (
        SELECT FROM jobs WHERE agent = of_agent AND tenant = tenants.id AND unlearned AND ended_at IS NOT NULL)
    UNION
    SELECT tenant FROM rollouts WHERE agent = of_agent AND (stale OR training_until <= now())
$$;

-- After a deploy, the agent file's model may be a new one, with no evidence scored.
CREATE FUNCTION mark_rollouts_stale(of_agent text) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = twogear, pg_temp AS $$
    UPDATE rollouts SET stale = true WHERE agent = of_agent AND NOT stale
$$;

-- Challengers that never decided anything are not needed for replay. No other model can be deleted.
CREATE FUNCTION drop_old_challengers(of_agent text, but text) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = twogear, pg_temp AS $$
    WITH dropped AS (
        DELETE FROM trainings
        WHERE (tenant, agent) = (current_setting('twogear.tenant'), of_agent) AND NOT has_acted AND version <> but
        RETURNING tenant, agent, version)
    DELETE FROM models WHERE (tenant, agent, version) IN (SELECT * FROM dropped)
$$;

REVOKE ALL ON FUNCTION live_rollouts, tenants_to_learn_for, mark_rollouts_stale, drop_old_challengers FROM PUBLIC;
GRANT EXECUTE ON FUNCTION live_rollouts, tenants_to_learn_for, mark_rollouts_stale, drop_old_challengers TO twogear_app;
GRANT SELECT, INSERT, UPDATE, DELETE ON predictions, review_leases TO twogear_app;
