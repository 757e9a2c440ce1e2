\getenv suite PG_ABS_SRCDIR
\cd :suite
\i sql/include/setup.sql

CREATE TABLE outbox_events (n int);

BEGIN;
INSERT INTO outbox_events VALUES (1);
SAVEPOINT a;
INSERT INTO outbox_events VALUES (2);
SAVEPOINT b;
ALTER TABLE outbox_events ADD undone int;
INSERT INTO outbox_events VALUES (-1);
ROLLBACK TO b;
INSERT INTO outbox_events VALUES (3);
RELEASE a;
INSERT INTO outbox_events VALUES (4);
COMMIT;
SELECT * FROM wire.events();

-- A transaction whose only event is undone has no frame.
BEGIN;
SAVEPOINT a;
INSERT INTO outbox_events VALUES (-2);
ROLLBACK TO a;
COMMIT;
SELECT count(*) FROM wire.frames();

-- A sibling subtransaction gives the table a new file.
BEGIN;
SAVEPOINT a;
TRUNCATE outbox_events;
RELEASE a;
SAVEPOINT b;
INSERT INTO outbox_events VALUES (5);
COMMIT;
SELECT * FROM wire.events();

-- The same when spilled to disk. On PostgreSQL 18 the full rollback calls for stream_abort_cb.
SET logical_decoding_work_mem = '64kB';
BEGIN;
INSERT INTO outbox_events SELECT generate_series(1, 600);
SAVEPOINT a;
INSERT INTO outbox_events SELECT generate_series(-2000, -1);
ROLLBACK TO a;
DO $$ BEGIN
    INSERT INTO outbox_events SELECT generate_series(-2000, -1);
    RAISE EXCEPTION 'undone';
EXCEPTION WHEN raise_exception THEN
    INSERT INTO outbox_events SELECT generate_series(601, 610);
END $$;
COMMIT;
BEGIN;
INSERT INTO outbox_events VALUES (-1);
SAVEPOINT a;
INSERT INTO outbox_events SELECT generate_series(-2000, -1);
ROLLBACK;
INSERT INTO outbox_events VALUES (611);
SELECT txn, count(*), bool_and(convert_from(value, 'UTF8')::int = event) AS in_order
FROM wire.cells() GROUP BY txn ORDER BY txn;

CALL wire.finish();
