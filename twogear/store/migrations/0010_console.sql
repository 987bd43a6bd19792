-- Company sign-in, and three indexes into the audit: calls, waiting items and the figures of ended jobs.
-- Triggers keep the indexes, so the same code fills them from old records and follows an older worker's
-- writes during a deploy. They hold nothing that the records do not, and no content outlives its item.

-- The name that the audit gives a person. It stays when their address changes, and passes to nobody else.
CREATE TABLE people (
    tenant text NOT NULL REFERENCES tenants,
    issuer text NOT NULL,
    subject text NOT NULL,
    name text NOT NULL,
    roles text[] NOT NULL,
    PRIMARY KEY (tenant, issuer, subject),
    UNIQUE (tenant, name)
);

-- A person's sign-in has an empty `key_hash`. The provider's tokens are encrypted with the browser's cookie.
ALTER TABLE sign_ins ADD COLUMN person text, ADD COLUMN tokens bytea, ADD COLUMN check_at timestamptz;
GRANT UPDATE ON sign_ins TO twogear_app;

-- Calls

CREATE TABLE calls (
    tenant text NOT NULL,
    job uuid NOT NULL REFERENCES jobs ON DELETE CASCADE,
    step integer NOT NULL,
    -- The gate's latest verdict on the call. Its content has the arguments.
    seq integer NOT NULL,
    at timestamptz NOT NULL,
    tool text,
    source text,
    outcome text NOT NULL,
    -- An approval is for one exact call, so it lapses when the digest changes.
    digest text,
    approved_by text[] NOT NULL DEFAULT '{}',
    -- The latest request for approval, or approval, of this very call. Its content has the summary.
    shown_seq integer,
    PRIMARY KEY (job, step)
);
CREATE INDEX newest_calls ON calls (tenant, at, job, step);
CREATE INDEX calls_by_tool ON calls (tenant, tool, at, job, step);
CREATE INDEX calls_by_source ON calls (tenant, source, at, job, step);
CREATE INDEX calls_by_outcome ON calls (tenant, outcome, at, job, step) WHERE outcome <> 'ok';

-- `calls.approved_by` as rows, since an index on an array cannot give the newest first.
CREATE TABLE approvers (
    tenant text NOT NULL,
    name text NOT NULL,
    at timestamptz NOT NULL,
    job uuid NOT NULL REFERENCES jobs ON DELETE CASCADE,
    step integer NOT NULL,
    PRIMARY KEY (job, step, name)
);
CREATE INDEX calls_by_approver ON approvers (tenant, name, at, job, step);

CREATE FUNCTION index_call(record audit) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    data jsonb := record.data;
    this_step integer := data ->> 'step';
    call calls;
BEGIN
    IF record.kind = 'verdict' AND data ->> 'outcome' <> 'escalate' THEN
        -- A playbook that is simply allowed is no call: its steps are.
        IF data ? 'playbook' AND data ->> 'outcome' = 'allow' AND data ->> 'reason' <> 'approved' THEN
            RETURN;
        END IF;
        INSERT INTO calls VALUES (
            record.tenant, record.chain, this_step, record.seq, record.at, data ->> 'tool', data ->> 'source',
            CASE data ->> 'outcome' WHEN 'allow' THEN 'running' WHEN 'block' THEN 'blocked' ELSE 'waiting' END,
            data ->> 'digest')
        ON CONFLICT (job, step) DO UPDATE SET seq = excluded.seq, at = excluded.at, source = excluded.source,
            digest = excluded.digest,
            outcome = CASE WHEN calls.outcome = 'unknown' THEN 'unknown' ELSE excluded.outcome END,
            approved_by = CASE WHEN calls.digest = excluded.digest THEN calls.approved_by ELSE '{}' END,
            shown_seq = CASE WHEN calls.digest = excluded.digest THEN calls.shown_seq END
        RETURNING * INTO call;
    ELSIF record.kind = 'answered' AND data ->> 'kind' = 'approval' AND data ->> 'action' = 'approve' THEN
        UPDATE calls SET digest = data ->> 'digest', shown_seq = record.seq, approved_by = CASE
            WHEN data ->> 'digest' IS NULL THEN '{}'
            WHEN digest = data ->> 'digest' THEN array_remove(approved_by, data ->> 'by') || (data ->> 'by')
            ELSE ARRAY[data ->> 'by'] END
        WHERE (job, step) = (record.chain, this_step);
    ELSIF record.kind = 'asked' AND data ->> 'kind' = 'approval' THEN
        UPDATE calls SET shown_seq = record.seq, approved_by = ARRAY(SELECT jsonb_array_elements_text(data -> 'approved_by'))
        WHERE (job, step) = (record.chain, this_step);
    ELSIF record.kind = 'expired' OR (record.kind = 'answered' AND data ->> 'kind' = 'approval') THEN
        UPDATE calls SET outcome = CASE record.kind WHEN 'expired' THEN 'expired' ELSE 'rejected' END
        WHERE job = record.chain AND outcome = 'waiting';
    ELSIF record.kind = 'result' AND (data ->> 'outcome' <> 'retry' OR data ->> 'doubt' IS NOT NULL) THEN
        UPDATE calls SET outcome = CASE WHEN data ->> 'outcome' IN ('ok', 'failed') THEN data ->> 'outcome' ELSE 'unknown' END
        -- One attempt that took effect is enough, whatever the others said.
        WHERE (job, step) = (record.chain, this_step) AND outcome <> 'ok';
    ELSIF record.kind = 'wait_begun' OR (record.kind = 'late_result' AND data ->> 'outcome' = 'ok') THEN
        UPDATE calls SET outcome = 'ok' WHERE (job, step) = (record.chain, this_step);
    ELSIF record.kind = 'playbook_ended' THEN
        UPDATE calls SET outcome = CASE data ->> 'outcome' WHEN 'done' THEN 'ok' ELSE 'failed' END
        WHERE job = record.chain AND tool = data ->> 'playbook' AND outcome = 'running';
    ELSIF record.kind = 'ended' THEN
        UPDATE calls SET outcome = CASE WHEN step::text = data ->> 'unresolved_step' THEN 'unknown' ELSE 'cancelled' END
        WHERE job = record.chain AND outcome IN ('waiting', 'running');
    END IF;
    IF call.approved_by <> '{}' OR record.kind IN ('asked', 'answered') THEN
        DELETE FROM approvers WHERE (job, step) = (record.chain, this_step);
        INSERT INTO approvers SELECT tenant, unnest(approved_by), at, job, step FROM calls
        WHERE (job, step) = (record.chain, this_step);
    END IF;
END $$;

-- What the register says of one job, so that a page can verify the job without reading all of the register.

CREATE INDEX listings_of_job ON audit ((data ->> 'uid')) WHERE starts_with(kind, 'job_');

-- Under row-level security, a query cannot use an index on `->>`.
CREATE FUNCTION listings_of(of_job text) RETURNS SETOF audit
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = twogear, pg_temp AS $$
    SELECT audit.* FROM audit JOIN tenants ON register = chain
    WHERE starts_with(kind, 'job_') AND data ->> 'uid' = of_job AND id = current_setting('twogear.tenant', true)
$$;
REVOKE ALL ON FUNCTION listings_of FROM PUBLIC;
GRANT EXECUTE ON FUNCTION listings_of TO twogear_app;

-- Figures

-- What the report needs of one job's records. An ended job's are stored, an open job's are computed.
CREATE TABLE job_figures (
    tenant text NOT NULL,
    job uuid PRIMARY KEY REFERENCES jobs ON DELETE CASCADE,
    -- Null once `retention` has dealt with the job.
    unerased_since timestamptz,
    llm_calls integer NOT NULL,
    llm_replies integer NOT NULL,
    reply_cost double precision NOT NULL,
    unpriced integer NOT NULL,
    choices integer NOT NULL,
    answers_by_code integer NOT NULL,
    answered integer NOT NULL,
    overridden integer NOT NULL,
    waited boolean NOT NULL,
    system1_ms real[],
    system2_ms real[],
    tool_ms real[],
    -- The kind of each record that the report counts, once for each record.
    events text[]
);
CREATE INDEX jobs_to_erase ON job_figures (tenant, unerased_since) WHERE unerased_since IS NOT NULL;

CREATE FUNCTION figures_of(of_job uuid) RETURNS SETOF job_figures LANGUAGE sql STABLE AS $$
    SELECT min(tenant), of_job, max(at),
        count(*) FILTER (WHERE kind = 'llm_reserved')::int,
        count(*) FILTER (WHERE decider = 'system2')::int,
        coalesce(sum((data ->> 'cost_usd')::float8) FILTER (WHERE decider = 'system2'), 0),
        count(*) FILTER (WHERE (data ->> 'unpriced_tokens')::bigint > 0)::int,
        count(*) FILTER (WHERE decider = 'system1' AND data ->> 'output' = 'value')::int,
        count(*) FILTER (WHERE kind = 'ended' AND data ->> 'completed_by' = 'code')::int,
        count(*) FILTER (WHERE kind = 'answered' AND data ->> 'kind' = 'approval')::int,
        count(*) FILTER (WHERE kind = 'answered' AND data ->> 'kind' = 'approval'
            AND (data ->> 'action' = 'reject' OR data ->> 'edited' = 'true'))::int,
        coalesce(bool_or(kind IN ('asked', 'held', 'wait_begun', 'children_begun', 'retried')), false),
        array_agg(ms) FILTER (WHERE decider = 'system1' AND data ->> 'model_version' <> ''),
        array_agg(ms) FILTER (WHERE decider = 'system2' AND data ->> 'model_version' <> ''),
        array_agg(ms) FILTER (WHERE kind = 'result' AND ms IS NOT NULL),
        array_agg(kind) FILTER (
            WHERE kind IN ('held', 'wait_begun', 'event', 'steered', 'child_started', 'undo_begun', 'retried', 'late_result'))
    FROM (
        SELECT *, CASE kind WHEN 'decision' THEN data ->> 'source' END AS decider, (data ->> 'latency_ms')::real AS ms
        FROM audit WHERE chain = of_job) records
$$;

CREATE FUNCTION index_record() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = twogear, pg_temp AS $$
BEGIN
    PERFORM index_call(NEW);
    -- A job that is retried ends again, and a late result may follow the end, even with content to erase.
    IF NEW.kind IN ('ended', 'late_result') THEN
        DELETE FROM job_figures WHERE job = NEW.chain;
        INSERT INTO job_figures SELECT * FROM figures_of(NEW.chain);
    END IF;
    RETURN NULL;
END $$;

-- Waiting items

CREATE TABLE waiting_items (
    tenant text NOT NULL,
    id text PRIMARY KEY REFERENCES inbox ON DELETE CASCADE,
    number bigint NOT NULL,
    -- Infinity if it never expires.
    expires_at timestamptz NOT NULL,
    kind text,
    tool text,
    role text,
    not_by text[] NOT NULL,
    -- What a search reads, with ASCII in lower case. The row goes when the item is decided.
    text text COLLATE "C" NOT NULL
) WITH (toast_tuple_target = 8160);
CREATE INDEX oldest_items ON waiting_items (tenant, number);
CREATE INDEX items_by_expiry ON waiting_items (tenant, expires_at, number);
-- Also counts a person's items without reading their text.
CREATE INDEX items_by_tool ON waiting_items (tenant, tool) INCLUDE (role, not_by);

-- The values in a record's content, without its keys. jsonb takes no NUL and no half of a surrogate pair.
CREATE FUNCTION values_in(body bytea, VARIADIC left_out text[]) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT left(string_agg(value #>> '{}', ' '), 3500)
    FROM jsonb_path_query(
        regexp_replace(convert_from(body, 'UTF8'), '\\u(0000|d[89a-f][0-9a-f]{2})', '\\u0020', 'g')::jsonb - left_out,
        'strict $.**') value
    WHERE jsonb_typeof(value) IN ('string', 'number')
$$;

CREATE FUNCTION index_item(item inbox) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO waiting_items
    SELECT item.tenant, item.id, item.number, coalesce(to_timestamp((data ->> 'expires_at')::float8), 'infinity'),
        data ->> 'kind', data ->> 'tool', data ->> 'role', ARRAY(SELECT jsonb_array_elements_text(data -> 'not_by')),
        lower(concat_ws(' ', item.id, (SELECT id FROM jobs WHERE uid = item.job), data ->> 'tool',
            (SELECT values_in(body, 'origin', 'goal') FROM content WHERE (chain, seq) = (item.job, item.seq)),
            (SELECT values_in(body, 'salt', 'task') FROM content WHERE (chain, seq) = (item.job, 0))) COLLATE "C")
    FROM audit WHERE (chain, seq) = (item.job, item.seq);
END $$;

CREATE FUNCTION follow_inbox() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = twogear, pg_temp AS $$
BEGIN
    DELETE FROM waiting_items WHERE id = NEW.id;
    IF NEW.outcome IS NULL THEN
        PERFORM index_item(NEW);
    END IF;
    RETURN NULL;
END $$;

-- First the triggers, whose locks keep writers out, and then what is already on record.
CREATE TRIGGER index_record AFTER INSERT ON audit FOR EACH ROW
WHEN (NEW.kind IN (
    'verdict', 'asked', 'answered', 'expired', 'result', 'late_result', 'wait_begun', 'playbook_ended', 'ended'))
EXECUTE FUNCTION index_record();
CREATE TRIGGER follow_inbox AFTER INSERT OR UPDATE OF outcome, seq ON inbox FOR EACH ROW
EXECUTE FUNCTION follow_inbox();

DO $$
DECLARE
    past audit;
    name text;
BEGIN
    FOR past IN
        SELECT audit.* FROM audit JOIN jobs ON uid = chain
        WHERE kind IN ('verdict', 'asked', 'answered', 'expired', 'result', 'playbook_ended', 'ended') ORDER BY chain, seq
    LOOP
        PERFORM index_call(past);
    END LOOP;
    INSERT INTO job_figures SELECT figures.* FROM jobs, figures_of(uid) figures WHERE ended_at IS NOT NULL;
    -- Release 0.1 recorded a price that it did not know as nothing.
    UPDATE job_figures SET unpriced = llm_replies WHERE llm_replies > 0 AND reply_cost = 0;
    PERFORM index_item(inbox) FROM inbox WHERE outcome IS NULL;

    FOREACH name IN ARRAY ARRAY['people', 'calls', 'approvers', 'job_figures', 'waiting_items'] LOOP
        EXECUTE format('ALTER TABLE %I ENABLE ROW LEVEL SECURITY', name);
        EXECUTE format(
            'CREATE POLICY own_rows ON %I USING (tenant = current_setting(''twogear.tenant'', true))', name);
    END LOOP;
END $$;

-- Only the triggers write to the indexes, so Twogear can no more hide a call than remove its record.
REVOKE ALL ON FUNCTION index_record, follow_inbox, index_call, index_item FROM PUBLIC;
GRANT SELECT ON calls, approvers, job_figures, waiting_items TO twogear_app;
GRANT UPDATE (unerased_since) ON job_figures TO twogear_app;
GRANT SELECT, INSERT, UPDATE ON people TO twogear_app;
