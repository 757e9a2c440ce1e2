\getenv suite PG_ABS_SRCDIR
\cd :suite
\i sql/include/setup.sql

CREATE TABLE outbox_events (payload jsonb);
CREATE TABLE samples (n serial, payload jsonb);
INSERT INTO samples (payload) VALUES
    ('null'), ('true'), ('false'), ('0'), ('""'), ('[]'), ('{}'), ('[[]]'), ('[{}, [], {"": {}}]'), ('[1]'),
    ('{"long key": "a", "b": [null, true, false], "a": {"c": 1}}'),
    ('["odd", 1, "ev", [2], "x", {"k": 3}]'),
    ('[-0.0, 0.00010, 1e4, 10000.0001, -12.340, 1e-20, 0.5, 9999, 100000000]'),
    ('[1e63, 1e255, 1e256, 1e-63, 1e-64, 1e131071]'),
    ('"\" \\ \/ \b \f \n \r \t \u0001 \u001f \u007f \u00e9 \ud83d\ude00"'),
    ('{"\n\"": "12345678\"12345678\\12345678"}');
-- Every 32nd child stores an offset instead of a length.
INSERT INTO samples (payload) SELECT jsonb_object_agg(repeat('k', i), jsonb_build_array(i)) FROM generate_series(1, 70) i;
INSERT INTO samples (payload) SELECT jsonb_agg(chr(i) || 'padding to a word') FROM generate_series(1, 300) i;
INSERT INTO samples (payload) VALUES ((repeat('[{"a":', 1000) || '1' || repeat('}]', 1000))::jsonb);

INSERT INTO outbox_events SELECT payload FROM samples ORDER BY n;
SELECT wire.show(value) AS sent, value = convert_to(payload::text, 'UTF8') AS as_printed
FROM samples FULL JOIN wire.cells() ON event = n ORDER BY n;

-- A reader with less stack than the writer had can still print it.
INSERT INTO outbox_events VALUES ((repeat('[', 5000) || repeat(']', 5000))::jsonb);
SET max_stack_depth = '100kB';
SELECT event FROM wire.events();

CALL wire.finish();
