\getenv suite PG_ABS_SRCDIR
\cd :suite
\i sql/include/setup.sql

CREATE TABLE source (n int, payload jsonb, note text);
INSERT INTO source
SELECT row_number() OVER (), jsonb_build_object('text', body), body
FROM unnest('{3000,100000,800000}'::int[]) size, LATERAL (VALUES (repeat('a', size)), (wire.noise(size)),
                                                                (repeat(wire.noise(size / 10), 10))) bodies (body);

CREATE TABLE outbox_events (method text, n int, payload jsonb, note text) PARTITION BY LIST (method);
CREATE TABLE pglz PARTITION OF outbox_events FOR VALUES IN ('pglz', 'copied');
CREATE TABLE lz4 PARTITION OF outbox_events FOR VALUES IN ('lz4');
CREATE TABLE external PARTITION OF outbox_events FOR VALUES IN ('external');
ALTER TABLE lz4 ALTER payload SET COMPRESSION :lz4, ALTER note SET COMPRESSION :lz4;
ALTER TABLE external ALTER payload SET STORAGE EXTERNAL, ALTER note SET STORAGE EXTERNAL;

SET default_toast_compression = pglz;
INSERT INTO outbox_events
SELECT method, n, payload::text::jsonb, note || '' FROM source, unnest('{pglz,lz4,external}'::text[]) method;
-- These rows start as pointers into another table's TOAST.
INSERT INTO outbox_events SELECT 'copied', * FROM source;
SELECT method, bool_or(pg_column_compression(payload) = replace(method, 'lz4', :'lz4')) AS compressed_so
FROM outbox_events WHERE method IN ('pglz', 'lz4') GROUP BY 1 ORDER BY 1;

-- The stored values are gone before they are decoded.
UPDATE outbox_events SET n = -n;
UPDATE outbox_events SET note = note || 'changed' WHERE n = -5;
DELETE FROM outbox_events;
VACUUM outbox_events;
DROP TABLE lz4;

SET logical_decoding_work_mem = '64kB';
WITH events AS (SELECT jsonb_object_agg(name, convert_from(value, 'UTF8')) AS e FROM wire.cells() GROUP BY event)
SELECT e->>'method' AS method, count(*) AS events,
       count(*) FILTER (WHERE e->>'payload' = payload::text AND e->>'note' = note) AS intact
FROM events LEFT JOIN source ON n = (e->>'n')::int GROUP BY 1 ORDER BY 1;

-- Another table's TOAST between two events does not get in the way.
BEGIN;
INSERT INTO outbox_events VALUES ('external', 1, '1', wire.noise(5000));
INSERT INTO source VALUES (0, '0', wire.noise(6000));
UPDATE source SET note = wire.noise(7000) WHERE n = 0;
INSERT INTO outbox_events VALUES ('external', 2, '2', wire.noise(8000));
COMMIT;
SELECT txn, event FROM wire.events();

CALL wire.finish();
