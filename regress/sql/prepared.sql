\getenv suite PG_ABS_SRCDIR
\cd :suite
\i sql/include/setup.sql

CREATE TABLE outbox_events (n int) PARTITION BY LIST (n);
CREATE TABLE small PARTITION OF outbox_events FOR VALUES IN (1, 2, 3);

BEGIN;
INSERT INTO outbox_events VALUES (2);
PREPARE TRANSACTION 'regress_kept';
BEGIN;
INSERT INTO outbox_events VALUES (3);
PREPARE TRANSACTION 'regress_undone';
INSERT INTO outbox_events VALUES (1);
SELECT * FROM wire.events();

-- The event comes at COMMIT PREPARED, although the slot has passed its insert.
ROLLBACK PREPARED 'regress_undone';
COMMIT PREPARED 'regress_kept';
SELECT * FROM wire.events();

BEGIN;
CREATE TABLE large PARTITION OF outbox_events FOR VALUES IN (4, 5);
INSERT INTO outbox_events VALUES (4);
PREPARE TRANSACTION 'regress_ddl';
COMMIT PREPARED 'regress_ddl';
INSERT INTO outbox_events VALUES (5);
SELECT * FROM wire.events();

CALL wire.finish();
