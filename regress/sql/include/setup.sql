\set ECHO none
-- Starts a topic afresh: an empty schema public, a reader of frames in schema wire, and a slot.
\set VERBOSITY terse
SET client_min_messages = warning;
SET synchronous_commit = on;
DO $$ BEGIN
    PERFORM pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = 'regress_outbox';
END $$;
DROP SCHEMA IF EXISTS public, other, wire CASCADE;
CREATE SCHEMA public;
CREATE SCHEMA other;
CREATE SCHEMA wire;

CREATE FUNCTION wire.varint(message bytea, INOUT place int, OUT number bigint) LANGUAGE plpgsql AS $$
BEGIN
    number := 0;
    FOR shift IN 0..63 BY 7 LOOP
        number := number | ((get_byte(message, place) & 127)::bigint << shift);
        place := place + 1;
        EXIT WHEN get_byte(message, place - 1) < 128;
    END LOOP;
END $$;

-- The fields of any protobuf message, in order.
CREATE FUNCTION wire.fields(message bytea) RETURNS TABLE (field int, number bigint, bytes bytea) LANGUAGE plpgsql AS $$
DECLARE
    place int := 0;
    part record;
    wire_type int;
BEGIN
    WHILE place < length(message) LOOP
        part := wire.varint(message, place);
        field := part.number >> 3;
        wire_type := part.number & 7;
        place := part.place;
        IF wire_type = 1 THEN
            number := (SELECT bit_or(get_byte(message, place + i)::bigint << 8 * i) FROM generate_series(0, 7) i);
            place := place + 8;
        ELSE
            part := wire.varint(message, place);
            number := part.number;
            place := part.place;
        END IF;
        bytes := CASE WHEN wire_type = 2 THEN substr(message, place + 1, number::int) END;
        place := place + coalesce(length(bytes), 0);
        RETURN NEXT;
    END LOOP;
END $$;

CREATE FUNCTION wire.number(message bytea, wanted int) RETURNS bigint
RETURN coalesce((SELECT number FROM wire.fields(message) WHERE field = wanted), 0);

CREATE FUNCTION wire.repeated(message bytea, wanted int) RETURNS bytea[]
RETURN ARRAY(SELECT bytes FROM wire.fields(message) WHERE field = wanted);

CREATE FUNCTION wire.string(message bytea, wanted int) RETURNS text
RETURN convert_from((wire.repeated(message, wanted))[1], 'UTF8');

CREATE FUNCTION wire.packed(numbers bytea) RETURNS SETOF bigint LANGUAGE plpgsql AS $$
DECLARE
    place int := 0;
    number bigint;
BEGIN
    WHILE place < length(numbers) LOOP
        SELECT * INTO place, number FROM wire.varint(numbers, place);
        RETURN NEXT number;
    END LOOP;
END $$;

-- Consumes the slot. Every topic thereby also checks that the prefilter changes no byte.
CREATE FUNCTION wire.frames(VARIADIC options text[] DEFAULT '{}')
RETURNS TABLE (txn bigint, lsn pg_lsn, frame bytea) LANGUAGE plpgsql AS $$
DECLARE
    unfiltered bytea[] := ARRAY(SELECT data FROM pg_logical_slot_peek_binary_changes(
        'regress_outbox', NULL, NULL, VARIADIC options || '{prefilter,off}'));
    seen int := 0;
BEGIN
    txn := 1;
    FOR lsn, frame IN
        SELECT c.lsn, c.data FROM pg_logical_slot_get_binary_changes('regress_outbox', NULL, NULL, VARIADIC options) c
    LOOP
        seen := seen + 1;
        ASSERT frame = unfiltered[seen], 'the prefilter changed a frame';
        RETURN NEXT;
        txn := txn + (wire.number(frame, 4) <> 0)::int;
    END LOOP;
    ASSERT seen = cardinality(unfiltered), 'the prefilter lost a frame';
END $$;

CREATE FUNCTION wire.describe(columns bytea[]) RETURNS text
RETURN (SELECT string_agg(concat_ws(' ', wire.string(c, 1), format_type(wire.number(c, 2)::oid, NULL),
                                    ('{NULL,NOT_REQUESTED,UNPRINTABLE}'::text[])[wire.number(c, 3) + 1]), ', ')
        FROM unnest(columns) c);

-- One row for each value sent. `columns` is what the value's event announced, if anything.
CREATE FUNCTION wire.cells(VARIADIC options text[] DEFAULT '{}')
RETURNS TABLE (txn bigint, event int, columns text, place int, name text, value bytea, fault text)
LANGUAGE plpgsql AS $$
DECLARE
    message bytea;
    announced bytea[];
    names text[];
    cells bytea[];
    nulls bigint[];
    faults bytea[];
BEGIN
    event := 0;
    FOR txn, message IN SELECT f.txn, unnest(wire.repeated(f.frame, 2)) FROM wire.frames(VARIADIC options) f LOOP
        event := event + 1;
        announced := wire.repeated(message, 1);
        cells := wire.repeated(message, 2);
        nulls := ARRAY(SELECT wire.packed((wire.repeated(message, 3))[1]));
        faults := wire.repeated(message, 4);
        columns := wire.describe(announced);
        IF columns IS NOT NULL THEN
            names := ARRAY(SELECT wire.string(c, 1) FROM unnest(announced) c WHERE wire.number(c, 3) = 0);
        END IF;
        ASSERT cardinality(cells) = cardinality(names), 'the values do not match the columns';
        place := 0;
        FOREACH value IN ARRAY cells LOOP
            fault := (SELECT ('{TOO_LARGE,BAD_ENCODING}'::text[])[wire.number(f, 2)] || ': ' || wire.string(f, 3)
                      FROM unnest(faults) f WHERE wire.number(f, 1) = place);
            IF place = ANY (nulls) THEN
                ASSERT value = '', 'a NULL has bytes';
                value := NULL;
            END IF;
            place := place + 1;
            name := names[place];
            RETURN NEXT;
        END LOOP;
    END LOOP;
END $$;

-- Bytes beyond ASCII are shown in octal, so that no conversion can hide a wrong one.
CREATE FUNCTION wire.show(value bytea) RETURNS text
RETURN CASE WHEN value IS NULL THEN 'NULL'
            WHEN length(value) > 60 THEN format('<%s bytes>', length(value))
            ELSE encode(value, 'escape') END;

CREATE FUNCTION wire.events(VARIADIC options text[] DEFAULT '{}') RETURNS TABLE (txn bigint, event text, columns text)
BEGIN ATOMIC
    SELECT c.txn, string_agg(c.name || '=' || wire.show(c.value) || coalesce(' (' || c.fault || ')', ''), ' '
                             ORDER BY c.place), c.columns
    FROM wire.cells(VARIADIC options) c GROUP BY c.event, c.txn, c.columns ORDER BY c.event;
END;

-- Text that does not compress.
CREATE FUNCTION wire.noise(size int) RETURNS text
RETURN (SELECT left(string_agg(md5(i::text), ''), size) FROM generate_series(0, size / 32) i);

-- lz4, unless the server was built without it.
SELECT enumvals[cardinality(enumvals)] AS lz4 FROM pg_settings WHERE name = 'default_toast_compression' \gset

CREATE PROCEDURE wire.finish() LANGUAGE sql AS $$ SELECT pg_drop_replication_slot('regress_outbox') $$;

DO $$ BEGIN PERFORM pg_create_logical_replication_slot('regress_outbox', 'outbox_decoder'); END $$;
\pset format unaligned
\pset fieldsep ' | '
\pset footer off
\set ECHO all
