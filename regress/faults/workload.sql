-- The writers' and the operator's own records, which the checker believes instead of anything in schema outbox.
-- outbox_table stands for the table under test.

CREATE TABLE aggregates (id integer PRIMARY KEY, sequence integer NOT NULL DEFAULT 0) WITH (fillfactor = 50);
INSERT INTO aggregates SELECT generate_series(0, 2999);

CREATE TABLE committed (event_id uuid, aggregate integer, sequence integer, poison boolean);
CREATE TABLE discards (event_id text, discarded_at timestamptz DEFAULT now());
CREATE TABLE failures (event_id text, corrected boolean);

-- A fifth of the events go to the first four aggregates of the range.
CREATE FUNCTION write_events(events integer, among int4range, poison_share float8, backdated_to date DEFAULT NULL)
RETURNS void LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET enable_seqscan = off AS $$
DECLARE
    picks integer[] := ARRAY(
        SELECT lower(among) + floor(random() * CASE WHEN random() < 0.2 THEN 4 ELSE upper(among) - lower(among) END)
        FROM generate_series(1, events));
BEGIN
    PERFORM FROM aggregates WHERE id = ANY (picks) ORDER BY id FOR UPDATE;
    WITH bumped AS (
        UPDATE aggregates a SET sequence = a.sequence + wanted.count
        FROM (SELECT id, count(*)::integer FROM unnest(picks) id GROUP BY id) wanted
        WHERE a.id = wanted.id
        RETURNING a.id, a.sequence - wanted.count + 1 AS first, a.sequence AS last
    ), recorded AS (
        INSERT INTO committed
        SELECT gen_random_uuid(), id, generate_series, random() < poison_share
        FROM bumped, generate_series(first, last)
        RETURNING *
    )
    INSERT INTO outbox_table (event_id, aggregate_type, aggregate_id, event_type, payload, created_at)
    SELECT event_id, 'order', aggregate, 'OrderPlaced',
           jsonb_build_object('n', sequence, 'order', repeat('o', 150))
               || CASE WHEN poison THEN jsonb_build_object('poison', repeat('x', 250000)) ELSE '{}' END,
           coalesce(backdated_to, clock_timestamp())
    FROM (SELECT * FROM recorded ORDER BY sequence) in_order;
END $$;

-- A row's final state does not show that it was once marked failed.
CREATE FUNCTION record_failure() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO public.failures VALUES (NEW.event_id, NEW.payload NOT LIKE '%"poison"%');
    RETURN NULL;
END $$;

CREATE TRIGGER record_new_failure AFTER INSERT ON outbox_dlq
FOR EACH ROW WHEN (NEW.state = 'failed') EXECUTE FUNCTION record_failure();

CREATE TRIGGER record_later_failure AFTER UPDATE ON outbox_dlq
FOR EACH ROW WHEN (NEW.state = 'failed' AND OLD.state <> 'failed') EXECUTE FUNCTION record_failure();
