\getenv suite PG_ABS_SRCDIR
\cd :suite
\i sql/include/setup.sql

CREATE TYPE mood AS ENUM ('calm');
CREATE TYPE pair AS (a int, b int);
CREATE DOMAIN label AS varchar(10);
CREATE DOMAIN short_label AS label;
CREATE DOMAIN numbers AS int[];

-- Domains resolve to their base type. Types without a bound on their text are announced, but not sent.
CREATE TABLE outbox_events (
    label short_label, mood mood, raw bytea, twice int GENERATED ALWAYS AS (length(raw) * 2) STORED,
    list int[], listed numbers, pair pair, span numrange, spans int4multirange, words tsvector);
INSERT INTO outbox_events (label, mood, raw, list) VALUES ('x', 'calm', '\x00ff5c', '{1}');
ALTER TYPE mood RENAME VALUE 'calm' TO 'serene';
INSERT INTO outbox_events (mood) VALUES ('serene');
SELECT * FROM wire.events();
DROP TABLE outbox_events;

-- Each sample goes into an outbox of its own type, and must come out as the output function prints it.
CREATE TABLE samples (n serial, type text, literal text, printed text);
INSERT INTO samples (type, literal)
SELECT type, unnest(literals) FROM (VALUES
    ('smallint', ARRAY['0', '-32768', '32767']),
    ('integer', ARRAY['-1', '-2147483648', '2147483647']),
    ('bigint', ARRAY['10', '-9223372036854775808', '9223372036854775807']),
    ('uuid', ARRAY['00112233-4455-6677-8899-AABBCCDDEEFF']),
    ('timestamptz', ARRAY['2027-01-02 03:04:05.678901+05:45', '1999-12-31 23:59:59.5Z', '0001-01-01Z', 'infinity',
                          '-infinity', '4714-11-24 00:00Z BC', '294276-12-31 23:59:59.999999Z']),
    ('timestamp', ARRAY['2027-01-02 03:04:05.00001', '0044-03-15 BC', '-infinity']),
    ('date', ARRAY['2027-01-02']), ('time', ARRAY['24:00']), ('timetz', ARRAY['03:04+05:45']),
    ('interval', ARRAY['1 year -2 days 03:04:05.6']),
    ('float8', ARRAY['0.30000000000000004', 'NaN']), ('real', ARRAY['1.2345678']), ('point', ARRAY['(0.1,1e-300)']),
    ('numeric', ARRAY['-1.500', 'Infinity']), ('money', ARRAY['1234.5']), ('boolean', ARRAY['true']),
    ('text', ARRAY['', ' spaced ']), ('char(4)', ARRAY['ab']), ('name', ARRAY['a name']), ('"char"', ARRAY['x']),
    ('json', ARRAY['{"b":1,  "a":1e2}']), ('jsonb', ARRAY['{"b":1,  "a":1e2}']),
    ('xml', ARRAY['<?xml version="1.0"?><a/>']), ('bit(9)', ARRAY['101010101']), ('varbit', ARRAY['', '1']),
    ('inet', ARRAY['::1']), ('cidr', ARRAY['10.0.0.0/8']), ('macaddr', ARRAY['08002b010203']),
    ('oid', ARRAY['4294967295']), ('pg_lsn', ARRAY['A/B']), ('regtype', ARRAY['mood'])
) v (type, literals);

SET DateStyle = ISO;
SET TimeZone = UTC;
SET IntervalStyle = postgres;
SET extra_float_digits = 1;
SET lc_monetary = 'C';
DO $$
DECLARE
    sample samples;
BEGIN
    FOR sample IN SELECT * FROM samples ORDER BY n LOOP
        EXECUTE format('CREATE TABLE outbox_events AS SELECT %L::%s AS value', sample.literal, sample.type);
        SET LOCAL search_path = pg_catalog;
        UPDATE public.samples SET printed = (SELECT format('%s', value) FROM public.outbox_events) WHERE n = sample.n;
        RESET search_path;
        DROP TABLE outbox_events;
    END LOOP;
END $$;

-- The reader's settings make no difference, and are left as they were.
SET DateStyle = German;
SET TimeZone = 'Asia/Kathmandu';
SET IntervalStyle = iso_8601;
SET extra_float_digits = -3;
SET bytea_output = escape;
BEGIN;
SELECT type, wire.show(value) AS sent, value = convert_to(printed, 'UTF8') AS as_printed
FROM samples FULL JOIN wire.cells() ON event = n ORDER BY n;
SELECT '2027-01-02Z'::timestamptz, '1 day'::interval, pi(), 'mood'::regtype;
COMMIT;

CALL wire.finish();
