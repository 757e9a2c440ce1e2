\getenv suite PG_ABS_SRCDIR
\cd :suite
\i sql/include/setup.sql

CREATE TABLE outbox_events (n int, note text);

-- Each row has the columns of its own time, also within a transaction.
INSERT INTO outbox_events VALUES (1, 'a');
BEGIN;
INSERT INTO outbox_events VALUES (2, 'b');
ALTER TABLE outbox_events ADD extra int DEFAULT 7;
INSERT INTO outbox_events VALUES (3, 'c');
ALTER TABLE outbox_events RENAME note TO remark;
INSERT INTO outbox_events VALUES (4, 'd');
ALTER TABLE outbox_events DROP remark;
INSERT INTO outbox_events VALUES (5);
ALTER TABLE outbox_events ALTER extra TYPE text;
INSERT INTO outbox_events VALUES (6, 'rewritten');
COMMIT;
SELECT * FROM wire.events();

-- Rewrites send nothing, and announce nothing.
INSERT INTO outbox_events VALUES (7);
VACUUM FULL outbox_events;
INSERT INTO outbox_events VALUES (8);
CREATE INDEX by_n ON outbox_events (n);
CLUSTER outbox_events USING by_n;
INSERT INTO outbox_events VALUES (9);
BEGIN;
TRUNCATE outbox_events;
INSERT INTO outbox_events VALUES (10);
COMMIT;
ALTER TABLE outbox_events SET UNLOGGED;
ALTER TABLE outbox_events SET LOGGED;
INSERT INTO outbox_events VALUES (11);
VACUUM FULL pg_class, pg_inherits, pg_namespace;
INSERT INTO outbox_events VALUES (12);
SELECT * FROM wire.events();

-- The name is followed: through a swap, a move, a renamed schema, and a drop.
CREATE TABLE successor (m int);
INSERT INTO successor VALUES (-1);
BEGIN;
INSERT INTO outbox_events VALUES (13);
ALTER TABLE outbox_events RENAME TO retired;
ALTER TABLE successor RENAME TO outbox_events;
INSERT INTO outbox_events VALUES (14);
INSERT INTO retired VALUES (-2);
COMMIT;
ALTER TABLE outbox_events SET SCHEMA other;
INSERT INTO other.outbox_events VALUES (-3);
BEGIN;
ALTER SCHEMA public RENAME TO aside;
ALTER SCHEMA other RENAME TO public;
INSERT INTO public.outbox_events VALUES (15);
COMMIT;
ALTER SCHEMA public RENAME TO other;
ALTER SCHEMA aside RENAME TO public;
INSERT INTO other.outbox_events VALUES (-4);
CREATE TABLE public.outbox_events AS SELECT 16 AS created;
DROP TABLE public.outbox_events;
SELECT * FROM wire.events();

CALL wire.finish();
