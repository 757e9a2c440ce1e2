-- Dead letters. Operators mark rows; only the leading shipper sends them and lifts holds.

CREATE TABLE public.outbox_dlq (
    id              bigint      GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    slot            text        NOT NULL,
    event_id        text,
    aggregate_type  text,
    aggregate_id    text,
    event_type      text,
    topic           text        NOT NULL,
    payload         text,
    payload_format  text        NOT NULL DEFAULT 'text' CHECK (payload_format IN ('text', 'base64')),
    payload_omitted boolean     NOT NULL DEFAULT false,
    headers         jsonb       NOT NULL CHECK (jsonb_typeof(headers) = 'object'),
    state           text        NOT NULL CHECK (state IN ('failed', 'held', 'retrying', 'delivered', 'discarded')),
    attempts        integer     NOT NULL,
    error           jsonb       NOT NULL,
    failed_at       timestamptz NOT NULL DEFAULT clock_timestamp(),
    resolved_at     timestamptz,
    -- Both describe the event as it was committed, whatever an operator corrects later.
    aggregate_key   bytea       NOT NULL,
    identity        bytea       NOT NULL,
    UNIQUE (slot, identity),
    CHECK ((resolved_at IS NOT NULL) = (state IN ('delivered', 'discarded'))),
    CONSTRAINT payload_matches_format CHECK (payload_format = 'text' OR payload !~ '[^A-Za-z0-9+/=\s]')
);

CREATE INDEX outbox_dlq_unresolved ON public.outbox_dlq (slot, aggregate_key, id) WHERE resolved_at IS NULL;

CREATE FUNCTION outbox.announce_dead_letters() RETURNS trigger
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_notify('outbox_dlq', slot) FROM added GROUP BY slot;
    RETURN NULL;
END $$;

CREATE TRIGGER announce AFTER INSERT ON public.outbox_dlq REFERENCING NEW TABLE AS added
FOR EACH STATEMENT EXECUTE FUNCTION outbox.announce_dead_letters();

-- Tells the leader what to look at again: "SLOT KEY" for one aggregate, or "" for all of them.
CREATE FUNCTION outbox.request_review() RETURNS trigger
LANGUAGE plpgsql AS $$
DECLARE
    requests text[];
BEGIN
    IF TG_OP <> 'TRUNCATE' THEN
        requests := ARRAY(SELECT DISTINCT slot || ' ' || encode(aggregate_key, 'hex') FROM changed
                          WHERE TG_OP = 'UPDATE' OR resolved_at IS NULL LIMIT 101);
    END IF;
    IF requests IS NULL OR cardinality(requests) > 100 THEN
        requests := ARRAY[''];
    END IF;
    PERFORM pg_notify('outbox_review', request) FROM unnest(requests) request;
    RETURN NULL;
END $$;

CREATE TRIGGER review_update AFTER UPDATE ON public.outbox_dlq REFERENCING OLD TABLE AS changed
FOR EACH STATEMENT WHEN (current_setting('outbox.is_leader', true) IS DISTINCT FROM 'on')
EXECUTE FUNCTION outbox.request_review();

CREATE TRIGGER review_delete AFTER DELETE ON public.outbox_dlq REFERENCING OLD TABLE AS changed
FOR EACH STATEMENT EXECUTE FUNCTION outbox.request_review();

CREATE TRIGGER review_truncate AFTER TRUNCATE ON public.outbox_dlq
FOR EACH STATEMENT EXECUTE FUNCTION outbox.request_review();

-- Locks the rows, and fails unless all exist and are unresolved.
CREATE FUNCTION outbox.lock_unresolved(ids bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    wrong record;
BEGIN
    PERFORM FROM public.outbox_dlq WHERE id = ANY (ids) ORDER BY id FOR UPDATE;
    SELECT id, d.state INTO wrong
    FROM unnest(ids) id LEFT JOIN public.outbox_dlq d USING (id)
    WHERE d.state IS NULL OR d.resolved_at IS NOT NULL;
    IF FOUND THEN
        RAISE 'dead letter % %', wrong.id, coalesce('is already ' || wrong.state, 'does not exist')
            USING HINT = 'outbox-shipper dlq list shows the unresolved ones.';
    END IF;
END $$;

-- The unresolved rows of a slot, each with the failed row that it waits for, which may be itself.
CREATE FUNCTION outbox.dlq_queue(slot text)
RETURNS TABLE (id bigint, aggregate_key bytea, state text, waits_for bigint)
LANGUAGE sql STABLE AS $$
    SELECT d.id, d.aggregate_key, d.state,
           min(d.id) FILTER (WHERE d.state = 'failed') OVER (PARTITION BY d.aggregate_key ORDER BY d.id)
    FROM public.outbox_dlq d
    WHERE d.slot = $1 AND d.resolved_at IS NULL
$$;

-- Asks the shipper to send these rows as they now stand. Returns how many were marked.
CREATE FUNCTION outbox.dlq_retry(VARIADIC ids bigint[]) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    marked bigint;
    wrong  record;
BEGIN
    PERFORM outbox.lock_unresolved(ids);
    SELECT id INTO wrong FROM public.outbox_dlq WHERE id = ANY (ids) AND payload_omitted AND payload IS NULL;
    IF FOUND THEN
        RAISE 'dead letter % has its payload omitted, and must not go out as a tombstone', wrong.id
            USING HINT = format('Give it a payload first: UPDATE outbox_dlq SET payload = ... WHERE id = %s', wrong.id);
    END IF;
    UPDATE public.outbox_dlq SET state = 'retrying' WHERE id = ANY (ids) AND state = 'failed';
    GET DIAGNOSTICS marked = ROW_COUNT;
    SELECT named.id, earlier.id AS earlier_id INTO wrong
    FROM (SELECT slot, aggregate_key, max(id) AS id FROM public.outbox_dlq WHERE id = ANY (ids) GROUP BY 1, 2) named
    JOIN public.outbox_dlq earlier USING (slot, aggregate_key)
    WHERE earlier.id < named.id AND earlier.state = 'failed' AND earlier.resolved_at IS NULL;
    IF FOUND THEN
        RAISE 'dead letter % cannot be sent ahead of %, an earlier one of its aggregate', wrong.id, wrong.earlier_id
            USING HINT = format('Retry or discard %s first.', wrong.earlier_id);
    END IF;
    RETURN marked;
END $$;

-- Retries every failed row of a slot, except one that lacks its payload and those behind it.
CREATE FUNCTION outbox.dlq_retry_all(slot text DEFAULT 'outbox') RETURNS bigint
LANGUAGE sql AS $$
    WITH marked AS (
        UPDATE public.outbox_dlq SET state = 'retrying'
        WHERE state = 'failed' AND id = ANY (ARRAY(
            SELECT id
            FROM (SELECT d.id, bool_or(d.payload_omitted AND d.payload IS NULL)
                               OVER (PARTITION BY d.aggregate_key ORDER BY d.id) AS blocked
                  FROM public.outbox_dlq d
                  WHERE d.slot = $1 AND d.resolved_at IS NULL AND d.state = 'failed') failed
            WHERE NOT blocked))
        RETURNING 1
    )
    SELECT count(*) FROM marked
$$;

-- Gives these rows up for good. Returns the rows behind them that are now free to go.
CREATE FUNCTION outbox.dlq_discard(VARIADIC ids bigint[]) RETURNS SETOF public.outbox_dlq
LANGUAGE plpgsql AS $$
DECLARE
    sending bigint;
BEGIN
    PERFORM outbox.lock_unresolved(ids);
    SELECT id INTO sending FROM public.outbox_dlq WHERE id = ANY (ids) AND state = 'retrying';
    IF FOUND THEN
        RAISE 'dead letter % is being retried, and may already be in Kafka', sending
            USING HINT = 'Wait for the running shipper to report its outcome.';
    END IF;
    UPDATE public.outbox_dlq SET state = 'discarded', resolved_at = now() WHERE id = ANY (ids);
    RETURN QUERY
        SELECT d.*
        FROM (SELECT slot, aggregate_key, min(id) AS id FROM public.outbox_dlq WHERE id = ANY (ids) GROUP BY 1, 2) gone,
             LATERAL (SELECT q.id FROM outbox.dlq_queue(gone.slot) q
                      WHERE q.aggregate_key = gone.aggregate_key AND q.waits_for IS NULL) free
        JOIN public.outbox_dlq d ON d.id = free.id
        WHERE d.id > gone.id
        ORDER BY d.id;
END $$;

INSERT INTO outbox.migrations (version) VALUES (2);
