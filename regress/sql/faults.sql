\getenv suite PG_ABS_SRCDIR
\cd :suite
\i sql/include/setup.sql

SET default_toast_compression = :lz4;
\set limit 16777216
CREATE TABLE outbox_events (a text, b bytea, c jsonb, d varbit, n int);
CREATE VIEW sent AS SELECT event, name, length(value), fault FROM wire.cells() WHERE value IS NOT NULL;

-- 16 MiB passes and a byte more does not. The rest of the row is still sent.
INSERT INTO outbox_events (a, n) VALUES (repeat('a', :limit), 1), (repeat('a', :limit + 1), 2);
INSERT INTO outbox_events (b, n) VALUES (repeat('b', :limit + 1)::bytea, 3);
INSERT INTO outbox_events (d, n) VALUES (repeat('1', :limit + 1)::varbit, 4);
SELECT * FROM sent;

-- For jsonb it is the text that counts: its quotes, its escapes, and the digits of its numbers.
INSERT INTO outbox_events (c, n) VALUES
    (to_jsonb(repeat('c', :limit - 2)), 1), (to_jsonb(repeat('c', :limit - 1)), 2),
    (to_jsonb(repeat(chr(1), :limit / 6 + 1)), 3),
    (('[' || repeat('1e100000,', 20000) || '0]')::jsonb, 4);
SELECT * FROM sent;

-- A row holds 32 MiB. The value that would pass that is left out, and smaller ones after it are not.
INSERT INTO outbox_events (a, b, c, n)
VALUES (repeat('a', :limit), repeat('b', :limit - 3)::bytea, '1234', 123);
INSERT INTO outbox_events (a, n) VALUES ('next', 1);
SELECT * FROM sent;

-- A column that is not requested cannot be at fault.
INSERT INTO outbox_events (a, n) VALUES (repeat('a', :limit + 1), 1);
SELECT event FROM wire.events('columns', '"n"');

-- The widest table that there can be.
DROP TABLE outbox_events;
SELECT format('CREATE TABLE outbox_events (%s)', string_agg(format('c%s int', i), ',')) AS create_wide
FROM generate_series(1, 1600) i \gset
:create_wide;
INSERT INTO outbox_events (c1600) VALUES (1600);
SELECT count(*) AS sent, count(value) AS not_null, max(wire.show(value)) FILTER (WHERE name = 'c1600') AS last
FROM wire.cells();

CALL wire.finish();
