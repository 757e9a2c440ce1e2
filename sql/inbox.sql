-- The consumer's half: at-least-once delivery with exactly-once effect.
-- Install it in the consumer's database. It needs none of the other files, and is safe to repeat.

CREATE SCHEMA IF NOT EXISTS outbox;

CREATE TABLE IF NOT EXISTS outbox.inbox (
    consumer   text COLLATE "C" NOT NULL,
    event_id   text COLLATE "C" NOT NULL,
    claimed_at timestamptz      NOT NULL DEFAULT now(),
    PRIMARY KEY (consumer, event_id)
);

CREATE INDEX IF NOT EXISTS inbox_claimed_at ON outbox.inbox (claimed_at);

-- True the first time. Call it in the transaction that does the work, so that both commit or neither does.
-- Of two racing consumers the second waits on the primary key, and wins only if the first rolls back.
CREATE OR REPLACE FUNCTION outbox.inbox_claim(consumer text, event_id text) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO outbox.inbox (consumer, event_id) VALUES (inbox_claim.consumer, inbox_claim.event_id)
    ON CONFLICT DO NOTHING;
    RETURN FOUND;
END
$$;

-- Forgets old claims, and returns how many. A forgotten event takes effect again if it is delivered again.
CREATE OR REPLACE FUNCTION outbox.inbox_prune(older_than interval) RETURNS bigint
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    pruned bigint;
BEGIN
    IF older_than IS NULL OR older_than < interval '0' THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('older_than must be zero or more, not %L', older_than),
            HINT = 'Give the age of the oldest claim to keep, such as ''30 days''.';
    END IF;
    DELETE FROM outbox.inbox WHERE claimed_at < now() - older_than;
    GET DIAGNOSTICS pruned = ROW_COUNT;
    RETURN pruned;
END
$$;
