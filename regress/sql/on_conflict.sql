\getenv suite PG_ABS_SRCDIR
\cd :suite
\i sql/include/setup.sql

CREATE TABLE outbox_events (n int PRIMARY KEY, note text);
CREATE TABLE orders (LIKE outbox_events INCLUDING ALL);

-- Only a row that is really inserted is an event.
INSERT INTO outbox_events VALUES (1, 'new') ON CONFLICT DO NOTHING;
INSERT INTO outbox_events VALUES (1, 'skipped'), (2, 'new') ON CONFLICT DO NOTHING;
INSERT INTO outbox_events VALUES (2, 'updated'), (3, 'new') ON CONFLICT (n) DO UPDATE SET note = excluded.note;
MERGE INTO outbox_events e USING (VALUES (3), (4)) v (n) ON e.n = v.n
WHEN MATCHED THEN UPDATE SET note = 'updated'
WHEN NOT MATCHED THEN INSERT VALUES (v.n, 'merged');
SELECT * FROM wire.events();

BEGIN;
INSERT INTO orders VALUES (1, wire.noise(5000)) ON CONFLICT DO NOTHING;
INSERT INTO outbox_events VALUES (5, wire.noise(6000)), (5, wire.noise(7000)) ON CONFLICT DO NOTHING;
INSERT INTO orders VALUES (1, wire.noise(8000)) ON CONFLICT (n) DO UPDATE SET note = excluded.note;
INSERT INTO outbox_events VALUES (6, 'last') ON CONFLICT DO NOTHING;
COMMIT;
SELECT * FROM wire.events();

CALL wire.finish();
