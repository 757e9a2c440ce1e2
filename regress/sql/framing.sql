\getenv suite PG_ABS_SRCDIR
\cd :suite
\i sql/include/setup.sql

CREATE TABLE outbox_events (note text);
CREATE VIEW frames AS
SELECT txn, wire.number(frame, 1) AS version, cardinality(wire.repeated(frame, 2)) AS rows, length(frame) AS bytes,
       wire.number(frame, 4) <> 0 AS last
FROM wire.frames();

-- A small transaction is one frame.
INSERT INTO outbox_events VALUES ('a');
INSERT INTO outbox_events SELECT 'b' FROM generate_series(1, 100);
SELECT * FROM frames;

-- A large one is cut after the row that reaches 64 kB.
INSERT INTO outbox_events SELECT repeat('c', 1000) FROM generate_series(1, 200);
SELECT * FROM frames;

-- So its last frame may have no rows.
INSERT INTO outbox_events VALUES ('d'), (repeat('e', 100000));
INSERT INTO outbox_events VALUES ('f');
SELECT * FROM frames;

-- The time and the position are those of the commit.
BEGIN;
INSERT INTO outbox_events VALUES ('g');
SELECT clock_timestamp() AS time_before, pg_current_wal_insert_lsn() AS lsn_before \gset
COMMIT;
SELECT clock_timestamp() AS time_after, pg_current_wal_insert_lsn() AS lsn_after \gset
SELECT 'epoch'::timestamptz + wire.number(frame, 3) * interval '1 us' BETWEEN :'time_before' AND :'time_after' AS time,
       wire.number(frame, 4) = lsn - '0/0' AND lsn > :'lsn_before' AND lsn <= :'lsn_after' AS position
FROM wire.frames();

-- Confirming end_lsn passes that transaction and no other. The new stream announces the columns again.
INSERT INTO outbox_events VALUES ('h');
INSERT INTO outbox_events VALUES ('i');
SELECT '0/0'::pg_lsn + min(wire.number(data, 4)) AS first_end
FROM pg_logical_slot_peek_binary_changes('regress_outbox', NULL, NULL) \gset
SELECT slot_name FROM pg_replication_slot_advance('regress_outbox', :'first_end');
SELECT * FROM wire.events();

CALL wire.finish();
