\getenv suite PG_ABS_SRCDIR
\cd :suite
\i sql/include/setup.sql

CREATE TABLE outbox_events (n int, note text);
CREATE TABLE orders (n int);

BEGIN;
COPY orders FROM stdin;
1
2
\.
COPY outbox_events FROM stdin;
1	one
2	\N
3	tab\there
\.
COMMIT;
SELECT * FROM wire.events();

-- The TOAST of a whole batch is logged before its rows.
ALTER TABLE outbox_events ADD filler text;
CREATE FUNCTION filler() RETURNS text STABLE RETURN wire.noise(9000);
ALTER TABLE outbox_events ALTER filler SET DEFAULT filler();
COPY outbox_events (n) FROM stdin;
4
5
\.
SELECT * FROM wire.events();

BEGIN;
TRUNCATE outbox_events;
COPY outbox_events FROM stdin (FREEZE);
6	frozen	x
\.
COMMIT;
SELECT * FROM wire.events();

-- Across partitions COPY may store rows out of order, but each arrives once.
DROP TABLE outbox_events;
CREATE TABLE outbox_events (n int) PARTITION BY LIST ((n % 2));
CREATE TABLE even PARTITION OF outbox_events FOR VALUES IN (0);
CREATE TABLE odd PARTITION OF outbox_events FOR VALUES IN (1);
COPY outbox_events FROM stdin;
7
8
9
\.
SELECT txn, event FROM wire.events() ORDER BY event;

CALL wire.finish();
