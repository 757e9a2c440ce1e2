\getenv suite PG_ABS_SRCDIR
\cd :suite
\i sql/include/setup.sql

-- Before the table exists there is nothing to send, and no error.
CREATE TABLE orders (n int);
INSERT INTO orders VALUES (1);
SELECT count(*) FROM wire.frames();

CREATE TABLE outbox_events (n int PRIMARY KEY, note text);
CREATE TABLE outbox_events_backup (LIKE outbox_events);
CREATE TABLE other.outbox_events (LIKE outbox_events);
CREATE TABLE "Outbox_Events" (LIKE outbox_events);
CREATE TABLE ancestor (n int);
ALTER TABLE outbox_events INHERIT ancestor;

-- Only inserts on the outbox come out, in order.
BEGIN;
INSERT INTO orders VALUES (2);
INSERT INTO outbox_events VALUES (2, 'first'), (1, NULL);
INSERT INTO outbox_events_backup VALUES (-1);
INSERT INTO outbox_events VALUES (3, '');
COMMIT;
INSERT INTO outbox_events VALUES (4, 'next');
SELECT * FROM wire.events();

-- None of these makes even an empty frame.
INSERT INTO outbox_events_backup VALUES (-2);
INSERT INTO other.outbox_events VALUES (-3);
INSERT INTO "Outbox_Events" VALUES (-4);
INSERT INTO ancestor VALUES (-5);
UPDATE outbox_events SET note = 'changed';
DELETE FROM outbox_events WHERE n = 1;
TRUNCATE outbox_events;
SELECT count(*) FROM pg_logical_emit_message(true, 'outbox', 'transactional'),
                     pg_logical_emit_message(false, 'outbox', 'immediate') other;
BEGIN;
INSERT INTO outbox_events VALUES (-6);
ROLLBACK;
CREATE TEMPORARY TABLE outbox_events (n int);
INSERT INTO outbox_events VALUES (-7);
DROP TABLE pg_temp.outbox_events;
SELECT count(*) FROM wire.frames();

-- A row that is deleted at once is still an event, and so is one that arrives by logical replication.
BEGIN;
INSERT INTO outbox_events VALUES (5, 'deleted');
DELETE FROM outbox_events;
COMMIT;
DO $$ BEGIN
    PERFORM pg_replication_origin_create('regress_outbox'), pg_replication_origin_session_setup('regress_outbox');
END $$;
INSERT INTO outbox_events VALUES (6, 'replicated');
DO $$ BEGIN PERFORM pg_replication_origin_session_reset(), pg_replication_origin_drop('regress_outbox'); END $$;
SELECT * FROM wire.events();

CALL wire.finish();
