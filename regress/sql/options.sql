\getenv suite PG_ABS_SRCDIR
\cd :suite
\i sql/include/setup.sql

CREATE TABLE outbox_events (n int, "Odd, ""name""" text, tags text[]);
CREATE TABLE other."Mixed.Case ""x""" (n int);
CREATE TABLE plain (n int);
CREATE PROCEDURE emit() BEGIN ATOMIC
    INSERT INTO outbox_events VALUES (1, 'odd', '{a}');
    INSERT INTO other."Mixed.Case ""x""" VALUES (2);
    INSERT INTO plain VALUES (3);
END;

CALL emit();
SELECT * FROM wire.events('version', '1', 'prefilter', 'on', 'cork', 'off');
CALL emit();
SELECT * FROM wire.events('table', 'other."Mixed.Case ""x"""');
CALL emit();
SELECT * FROM wire.events('table', 'PLAIN');
CALL emit();
SELECT count(*) FROM wire.frames('table', 'nowhere.nothing');

-- Values keep the table's order, and names that do not exist are ignored.
CALL emit();
SELECT * FROM wire.events('columns', '"Odd, ""name""","missing","n"');
CALL emit();
SELECT * FROM wire.events('columns', '"n","tags"');
CALL emit();
SELECT wire.describe(wire.repeated(r, 1)) AS columns, cardinality(wire.repeated(r, 2)) AS sent
FROM wire.frames('columns', ''), unnest(wire.repeated(frame, 2)) r;

\set VERBOSITY default
\set SHOW_CONTEXT never
SELECT * FROM wire.frames('colour', 'red');
SELECT * FROM wire.frames('version', '2');
SELECT * FROM wire.frames('table', '');
SELECT * FROM wire.frames('table', 'a.b.c');
SELECT * FROM wire.frames('table', '"open');
SELECT * FROM wire.frames('columns', '"n",');
SELECT * FROM wire.frames('prefilter', 'maybe');
SELECT * FROM wire.frames('cork', 'maybe');

-- A session goes on decoding after a refusal.
CALL emit();
SELECT txn, event FROM wire.events();

CALL wire.finish();
