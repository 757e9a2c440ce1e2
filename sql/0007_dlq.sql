-- Dead letters keep their key, and a missing topic's rows wait for that topic instead of holding their aggregates.
-- Also the leader's statements on outbox_dlq; shipper/dlq/store.h says what each is for.

ALTER TABLE public.outbox_dlq
    -- The record's key. Where it is NULL, the key is made from aggregate_id.
    ADD key bytea,
    -- The event's created_at as committed, which operators have no reason to edit.
    ADD event_created_at text,
    ADD awaits_topic boolean NOT NULL DEFAULT false;

UPDATE public.outbox_dlq SET event_created_at = headers ->> 'created_at' WHERE headers ? 'created_at';

-- Each of these finds a few rows among millions of held ones.
CREATE INDEX outbox_dlq_holds_aggregate ON public.outbox_dlq (slot, aggregate_key, id)
    WHERE resolved_at IS NULL AND NOT awaits_topic;
CREATE INDEX outbox_dlq_awaits_topic ON public.outbox_dlq (slot, topic, id) WHERE resolved_at IS NULL AND awaits_topic;
CREATE INDEX outbox_dlq_not_held ON public.outbox_dlq (slot, aggregate_key, state, id)
    WHERE state IN ('failed', 'retrying');

CREATE FUNCTION outbox.forget_key() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    NEW.key := NULL;
    RETURN NEW;
END $$;

CREATE TRIGGER correct_key BEFORE UPDATE OF aggregate_id ON public.outbox_dlq FOR EACH ROW
WHEN (NEW.aggregate_id IS DISTINCT FROM OLD.aggregate_id AND NEW.key IS NOT DISTINCT FROM OLD.key)
EXECUTE FUNCTION outbox.forget_key();

-- The arrays have one element for each event. One without an id gets a new row.
CREATE FUNCTION outbox.dlq_write(
    slot_name text, epoch bigint, keys bytea[], aggregate_keys bytea[], ids text[], states text[], await_topics text[],
    errors text[], event_ids text[], aggregate_types text[], aggregate_ids text[], event_types text[], times text[],
    topics text[], payloads text[], payload_formats text[], payloads_omitted text[], header_sets text[],
    identities text[])
RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    PERFORM outbox.fence(slot_name, epoch);
    UPDATE public.outbox_dlq d
    SET state = f.state, awaits_topic = f.awaits_topic,
        attempts = d.attempts + jsonb_array_length(f.error), error = d.error || f.error,
        failed_at = CASE WHEN f.state = 'failed' THEN now() ELSE d.failed_at END,
        resolved_at = CASE WHEN f.state = 'delivered' THEN now() END
    FROM unnest(ids::bigint[], states, await_topics::boolean[], errors::jsonb[]) f (id, state, awaits_topic, error)
    -- IS TRUE keeps the planner from a partial index, here and below: the primary key is the one to use.
    WHERE d.id = f.id AND (d.state = 'retrying') IS TRUE;
    IF array_position(ids, NULL) IS NULL THEN
        RETURN;
    END IF;

    INSERT INTO public.outbox_dlq (
        slot, key, aggregate_key, state, awaits_topic, attempts, error, event_id, aggregate_type, aggregate_id,
        event_type, event_created_at, topic, payload, payload_format, payload_omitted, headers, identity)
    SELECT slot_name, key, aggregate_key, state, awaits_topic::boolean, jsonb_array_length(error::jsonb), error::jsonb,
           event_id, aggregate_type, aggregate_id, event_type, created_at, topic, payload, payload_format,
           payload_omitted::boolean, headers::jsonb, decode(identity, 'hex')
    FROM unnest(keys, aggregate_keys, ids, states, await_topics, errors, event_ids, aggregate_types, aggregate_ids,
                event_types, times, topics, payloads, payload_formats, payloads_omitted, header_sets, identities)
         WITH ORDINALITY f (key, aggregate_key, id, state, awaits_topic, error, event_id, aggregate_type, aggregate_id,
                            event_type, created_at, topic, payload, payload_format, payload_omitted, headers, identity)
    WHERE id IS NULL ORDER BY ordinality
    ON CONFLICT DO NOTHING;
    -- Last, because the heartbeat waits for this row's lock.
    UPDATE outbox.slots s SET screen_until = pg_current_wal_insert_lsn() WHERE s.slot = slot_name;
END $$;

-- This and the next are loose index scans: one probe for each result, however many rows it stands for.
CREATE FUNCTION outbox.dlq_held_aggregates(slot_name text, after_key bytea, most integer)
RETURNS TABLE (aggregate_key bytea, failed boolean)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    WITH RECURSIVE head (aggregate_key) AS (
        SELECT after_key
        UNION ALL
        SELECT next.* FROM head, LATERAL (
            SELECT d.aggregate_key FROM public.outbox_dlq d
            WHERE d.slot = slot_name AND d.aggregate_key > head.aggregate_key
              AND d.resolved_at IS NULL AND NOT d.awaits_topic
            ORDER BY d.aggregate_key, d.id LIMIT 1) next
    )
    SELECT page.aggregate_key, NOT EXISTS (
        SELECT FROM public.outbox_dlq d
        WHERE d.slot = slot_name AND d.aggregate_key = page.aggregate_key AND d.resolved_at IS NULL
          AND NOT d.awaits_topic AND d.state <> 'failed' OFFSET 0)
    FROM (SELECT * FROM head OFFSET 1 LIMIT most) page
$$;

CREATE FUNCTION outbox.dlq_awaited_topics(slot_name text) RETURNS SETOF text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    WITH RECURSIVE head (topic) AS (
        SELECT min(topic) FROM public.outbox_dlq WHERE slot = slot_name AND resolved_at IS NULL AND awaits_topic
        UNION ALL
        SELECT (SELECT min(d.topic) FROM public.outbox_dlq d
                WHERE d.slot = slot_name AND d.topic > head.topic AND d.resolved_at IS NULL AND d.awaits_topic)
        FROM head WHERE head.topic IS NOT NULL
    )
    SELECT topic FROM head WHERE topic IS NOT NULL
$$;

-- Here and below, BETWEEN x AND x stands in for = x. Given an equality, the planner sees that the order is by id alone,
-- and may walk the primary key through millions of other rows. Given a range, only the index on both columns will do.
CREATE FUNCTION outbox.dlq_peek(slot_name text, keys bytea[], after_ids bigint[], most integer, blocked_topics text[])
RETURNS TABLE (index bigint, id bigint, failed boolean, size integer, topic text)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT wanted.n - 1, found.*
    FROM unnest(keys, after_ids) WITH ORDINALITY wanted (key, after_id, n), LATERAL (
        SELECT d.id, d.state = 'failed', coalesce(octet_length(d.payload), 0) + octet_length(d.headers::text),
               left(d.topic, 250)
        FROM public.outbox_dlq d
        WHERE d.slot = slot_name AND d.resolved_at IS NULL
          AND d.aggregate_key BETWEEN wanted.key AND wanted.key AND d.id > wanted.after_id
          AND (NOT d.awaits_topic OR d.topic NOT IN (SELECT unnest(blocked_topics)))
        ORDER BY d.aggregate_key, d.id LIMIT most) found
    ORDER BY 1, 2
$$;

CREATE FUNCTION outbox.dlq_release(slot_name text, epoch bigint, topics text[], after_ids bigint[], most integer)
RETURNS TABLE (index bigint, id bigint, aggregate_key bytea)
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT outbox.fence(slot_name, epoch);
    UPDATE public.outbox_dlq released SET awaits_topic = false
    FROM unnest(topics, after_ids) WITH ORDINALITY wanted (topic, after_id, n), LATERAL (
        SELECT d.id FROM public.outbox_dlq d
        WHERE d.slot = slot_name AND d.resolved_at IS NULL AND d.awaits_topic
          AND d.topic BETWEEN wanted.topic AND wanted.topic AND d.id > wanted.after_id
        ORDER BY d.topic, d.id LIMIT most) found
    WHERE released.id = found.id
    RETURNING wanted.n - 1, released.id, released.aggregate_key
$$;

CREATE FUNCTION outbox.dlq_claim_probes(slot_name text, epoch bigint, topics text[]) RETURNS SETOF public.outbox_dlq
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT outbox.fence(slot_name, epoch);
    UPDATE public.outbox_dlq probe SET state = 'retrying'
    FROM (
        SELECT found.id, sum(found.size) OVER (ORDER BY random()) - found.size AS bytes_before
        FROM unnest(topics) wanted (topic), LATERAL (
            SELECT d.id, coalesce(octet_length(d.payload), 0) AS size FROM public.outbox_dlq d
            WHERE d.slot = slot_name AND d.resolved_at IS NULL AND d.awaits_topic
              AND d.topic BETWEEN wanted.topic AND wanted.topic
              AND NOT EXISTS (SELECT FROM public.outbox_dlq e
                              WHERE e.slot = slot_name AND e.aggregate_key = d.aggregate_key AND e.id < d.id
                                AND e.resolved_at IS NULL AND (NOT e.awaits_topic OR e.topic = d.topic))
            ORDER BY d.topic, d.id LIMIT 1) found
    ) chosen
    -- Large rows take turns.
    WHERE probe.id = chosen.id AND chosen.bytes_before < 2097152 AND (probe.resolved_at IS NULL) IS TRUE
    RETURNING probe.*
$$;

CREATE FUNCTION outbox.dlq_claim(slot_name text, epoch bigint, send bigint[], postpone bigint[], failed bigint[])
RETURNS SETOF public.outbox_dlq
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT outbox.fence(slot_name, epoch);
    UPDATE public.outbox_dlq d SET state = 'held'
    FROM public.outbox_dlq obstacle
    WHERE obstacle.id = ANY (failed) AND d.slot = slot_name AND d.aggregate_key = obstacle.aggregate_key
      AND d.state = 'retrying' AND d.id > obstacle.id AND (obstacle.state = 'failed') IS TRUE;
    UPDATE public.outbox_dlq SET state = 'held', awaits_topic = true
    WHERE id = ANY (postpone) AND (state IN ('held', 'retrying')) IS TRUE;
    WITH claimed AS (
        UPDATE public.outbox_dlq SET state = 'retrying', awaits_topic = false
        WHERE id = ANY (send) AND (state IN ('held', 'retrying')) IS TRUE
        RETURNING *
    )
    SELECT * FROM claimed ORDER BY id
$$;

-- The operator's functions, now at a cost that does not grow with the rows of other aggregates.
CREATE OR REPLACE FUNCTION outbox.dlq_discard(VARIADIC ids bigint[]) RETURNS SETOF public.outbox_dlq
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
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
             LATERAL outbox.dlq_free_rows(gone.slot, gone.aggregate_key) free
        JOIN public.outbox_dlq d ON d.id = free.id
        WHERE free.id > gone.id AND free.state <> 'failed'
        ORDER BY free.id;
END $$;

-- An aggregate's unresolved rows up to and including the first failed one. Adding 0 keeps min() off the primary key.
CREATE FUNCTION outbox.dlq_free_rows(slot_name text, of_key bytea) RETURNS TABLE (id bigint, state text)
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT d.id, d.state
    FROM (SELECT coalesce(min(id + 0), 9223372036854775807) AS id FROM public.outbox_dlq
          WHERE slot = slot_name AND aggregate_key = of_key AND state = 'failed') first_failed,
         LATERAL (SELECT id, state FROM public.outbox_dlq
                  WHERE slot = slot_name AND aggregate_key = of_key AND resolved_at IS NULL AND id <= first_failed.id
                  OFFSET 0) d;
END;

INSERT INTO outbox.migrations (version) VALUES (7);
