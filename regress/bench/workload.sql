-- The order service that the benchmark simulates. Events are numbered from 1, so a consumer can tell which are missing.

CREATE TABLE orders (
    id          bigint PRIMARY KEY,
    customer_id integer NOT NULL,
    status      text    NOT NULL,
    total_cents integer NOT NULL
);
CREATE SEQUENCE event_numbers;

CREATE FUNCTION event_id(number bigint) RETURNS uuid LANGUAGE sql IMMUTABLE
RETURN ('00000000-0000-4000-8000-' || lpad(to_hex(number), 12, '0'))::uuid;

CREATE FUNCTION event_number(id uuid) RETURNS bigint LANGUAGE sql IMMUTABLE
RETURN ('x' || right(id::text, 12))::bit(48)::bigint;

-- An order that prints as exactly `bytes`: line items as far as they fit, then a note.
CREATE FUNCTION order_payload(bytes integer) RETURNS jsonb LANGUAGE sql IMMUTABLE AS $$
    SELECT body || jsonb_build_object('note', repeat('x', bytes - octet_length(body::text)))
    FROM (
        SELECT jsonb_build_object('customer_id', 48213, 'currency', 'EUR', 'total_cents', 12990, 'note', '', 'items',
            coalesce(jsonb_agg(jsonb_build_object('sku', md5(i::text), 'quantity', i % 9 + 1, 'cents', 4330)), '[]'))
        FROM generate_series(1, (bytes - 100) / 80) AS i
    ) AS built (body)
$$;

-- What the events of this database look like. One row.
CREATE TABLE event_shape (payload jsonb NOT NULL, topics integer NOT NULL, aggregates bigint NOT NULL);

CREATE PROCEDURE insert_events(first_number bigint, last_number bigint) LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO outbox_events (event_id, aggregate_type, aggregate_id, event_type, payload, traceparent)
    SELECT event_id(n), 'order' || n % topics, n % aggregates, 'OrderPlaced', payload,
           '00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01'
    FROM event_shape, generate_series(first_number, last_number) AS n;
END $$;

CREATE PROCEDURE insert_order(number bigint) LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO orders VALUES (number, number % 100000, 'placed', 12990);
END $$;

-- A transaction of one event also writes its order. Larger ones are bulk jobs, with events alone.
CREATE PROCEDURE write_backlog(events bigint, per_transaction integer) LANGUAGE plpgsql AS $$
BEGIN
    FOR first_number IN 1..events BY per_transaction LOOP
        IF per_transaction = 1 THEN
            CALL insert_order(first_number);
        END IF;
        CALL insert_events(first_number, least(first_number + per_transaction - 1, events));
        COMMIT;
    END LOOP;
END $$;
