\getenv suite PG_ABS_SRCDIR
\cd :suite
\i sql/include/setup.sql

CREATE TABLE outbox_events (n int, note text) PARTITION BY RANGE (n);
CREATE TABLE first PARTITION OF outbox_events FOR VALUES FROM (0) TO (10);
CREATE TABLE other.any_name PARTITION OF outbox_events FOR VALUES FROM (10) TO (20);
CREATE TABLE middle PARTITION OF outbox_events FOR VALUES FROM (20) TO (30) PARTITION BY RANGE (n);
CREATE TABLE deep PARTITION OF middle DEFAULT;

-- Every level counts, through the parent or not. Equal columns are announced once.
INSERT INTO outbox_events VALUES (1, 'parent'), (11, 'parent'), (21, 'parent');
INSERT INTO other.any_name VALUES (12, 'direct');
INSERT INTO deep VALUES (22, 'direct');
SELECT * FROM wire.events();

-- A table counts from when it is attached until it is detached, and has a column order of its own.
CREATE TABLE shuffled (gone int, note text, n int);
ALTER TABLE shuffled DROP gone;
BEGIN;
INSERT INTO shuffled VALUES ('before', 30);
ALTER TABLE outbox_events ATTACH PARTITION shuffled FOR VALUES FROM (30) TO (40);
INSERT INTO outbox_events VALUES (31, 'attached'), (32, 'attached'), (2, 'back');
ALTER TABLE outbox_events DETACH PARTITION shuffled;
INSERT INTO shuffled VALUES ('after', 33);
COMMIT;
INSERT INTO shuffled VALUES ('after', 34);
SELECT * FROM wire.events();

-- Detaching a level takes its leaves along.
INSERT INTO deep VALUES (23, 'in');
ALTER TABLE outbox_events DETACH PARTITION middle;
INSERT INTO deep VALUES (24, 'out');
ALTER TABLE outbox_events ATTACH PARTITION middle FOR VALUES FROM (20) TO (30);
INSERT INTO deep VALUES (25, 'in again');
SELECT * FROM wire.events();

-- Events outlive their partition, even within one transaction.
BEGIN;
CREATE TABLE brief PARTITION OF outbox_events FOR VALUES FROM (40) TO (50);
INSERT INTO outbox_events VALUES (41, 'brief');
DROP TABLE brief;
COMMIT;
INSERT INTO outbox_events VALUES (13, 'dropped');
ALTER TABLE outbox_events DETACH PARTITION other.any_name CONCURRENTLY;
DROP TABLE other.any_name;
SELECT * FROM wire.events();

-- PostgreSQL logs a move between partitions as an insert.
UPDATE outbox_events SET n = 26 WHERE n = 1;
SELECT * FROM wire.events();

-- The outbox may itself be a partition.
INSERT INTO outbox_events VALUES (3, 'sibling'), (27, 'member');
SELECT * FROM wire.events('table', 'public.middle');

CALL wire.finish();
