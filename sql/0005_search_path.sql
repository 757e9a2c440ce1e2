-- Keeps the functions of schema outbox from finding objects that others have made.
--
-- A function's body is resolved under its caller's search_path. Whoever can create a better match for one of its calls,
-- such as public.format(text, name, name), would run code with the caller's rights. So each function does one of these:
--
-- 1. It sets its own search_path. That is the default, but it costs time at each call and prevents inlining.
-- 2. It has an SQL-standard body, which is resolved when it is created. For what must be inlined.
-- 3. It qualifies every function, operator and type. For PL/pgSQL that runs once a row.
--
-- CREATE OR REPLACE drops a SET clause, so a later migration must repeat it.

ALTER FUNCTION outbox.system_id SET search_path = pg_catalog, pg_temp;
ALTER FUNCTION outbox.stamp_slot SET search_path = pg_catalog, pg_temp;
ALTER FUNCTION outbox.watermark SET search_path = pg_catalog, pg_temp;
ALTER FUNCTION outbox.fence SET search_path = pg_catalog, pg_temp;
ALTER FUNCTION outbox.slot_loss SET search_path = pg_catalog, pg_temp;
ALTER FUNCTION outbox.coverage SET search_path = pg_catalog, pg_temp;
ALTER FUNCTION outbox.begin_retiring SET search_path = pg_catalog, pg_temp;
ALTER FUNCTION outbox.review_retiring SET search_path = pg_catalog, pg_temp;
ALTER FUNCTION outbox.partitions SET search_path = pg_catalog, pg_temp;
ALTER FUNCTION outbox.partitions_end SET search_path = pg_catalog, pg_temp;
ALTER FUNCTION outbox.attach_partition SET search_path = pg_catalog, pg_temp;
ALTER FUNCTION outbox.create_partitions SET search_path = pg_catalog, pg_temp;
ALTER FUNCTION outbox.announce_dead_letters SET search_path = pg_catalog, pg_temp;
ALTER FUNCTION outbox.request_review SET search_path = pg_catalog, pg_temp;
ALTER FUNCTION outbox.lock_unresolved SET search_path = pg_catalog, pg_temp;
ALTER FUNCTION outbox.dlq_retry SET search_path = pg_catalog, pg_temp;
ALTER FUNCTION outbox.dlq_retry_all SET search_path = pg_catalog, pg_temp;
ALTER FUNCTION outbox.dlq_discard SET search_path = pg_catalog, pg_temp;
ALTER FUNCTION outbox.refuse_truncate SET search_path = pg_catalog, pg_temp;
ALTER FUNCTION outbox.first_column SET search_path = pg_catalog, pg_temp;
ALTER FUNCTION outbox.required_column SET search_path = pg_catalog, pg_temp;
ALTER FUNCTION outbox.create_noting_trigger SET search_path = pg_catalog, pg_temp;
ALTER FUNCTION outbox.unrequire_events SET search_path = pg_catalog, pg_temp;
ALTER FUNCTION outbox.require_events SET search_path = pg_catalog, pg_temp;

CREATE OR REPLACE FUNCTION outbox.may_be_unsettled(row_xmin xid, watermark xid) RETURNS boolean
LANGUAGE sql STABLE
RETURN $2 IS NULL OR (age($1) <= age($2) AND age($1) > -100000000);

CREATE OR REPLACE FUNCTION outbox.members(outbox_table regclass) RETURNS TABLE (member regclass, detaching boolean)
LANGUAGE sql STABLE ROWS 40
BEGIN ATOMIC
    WITH RECURSIVE tree (member, detaching) AS (
        SELECT $1::oid, false
        UNION ALL
        SELECT i.inhrelid, i.inhdetachpending FROM tree JOIN pg_catalog.pg_inherits i ON i.inhparent = tree.member
    )
    SELECT member::regclass, detaching FROM tree;
END;

CREATE OR REPLACE FUNCTION outbox.dlq_queue(slot text)
RETURNS TABLE (id bigint, aggregate_key bytea, state text, waits_for bigint)
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT d.id, d.aggregate_key, d.state,
           min(d.id) FILTER (WHERE d.state = 'failed') OVER (PARTITION BY d.aggregate_key ORDER BY d.id)
    FROM public.outbox_dlq d
    WHERE d.slot = $1 AND d.resolved_at IS NULL;
END;

-- The next three do what migrations 1 and 4 explain.

CREATE OR REPLACE FUNCTION outbox.printed(value anyelement) RETURNS text
LANGUAGE plpgsql STABLE STRICT AS $$
DECLARE
    printed pg_catalog.text;
BEGIN
    printed := pg_catalog.format('%s', value);
    IF pg_catalog.octet_length(printed) OPERATOR(pg_catalog.>) 16777216 THEN
        RETURN 'o';
    END IF;
    IF pg_catalog.getdatabaseencoding() OPERATOR(pg_catalog.<>) 'UTF8' THEN
        PERFORM pg_catalog.convert_to(printed, 'UTF8');
    END IF;
    RETURN 'v' OPERATOR(pg_catalog.||) printed;
EXCEPTION
    WHEN program_limit_exceeded THEN
        RETURN 'o';
    WHEN untranslatable_character OR character_not_in_repertoire THEN
        RETURN 'x' OPERATOR(pg_catalog.||)
            pg_catalog.encode(pg_catalog.convert_to(printed, pg_catalog.getdatabaseencoding()), 'hex');
END $$;

CREATE OR REPLACE FUNCTION outbox.note_write(list text, "table" regclass, aggregate_type text, aggregate_id text)
RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    is_first boolean := pg_catalog.concat(pg_catalog.current_setting('outbox.noted_rows_0', true),
                                          pg_catalog.current_setting('outbox.noted_events_0', true))
                        OPERATOR(pg_catalog.=) '';
    carried pg_catalog.text := ',' OPERATOR(pg_catalog.||)
        pg_catalog.json_build_array("table"::pg_catalog.oid, aggregate_type, aggregate_id)::pg_catalog.text;
    level integer := 0;
    setting pg_catalog.text;
    noted pg_catalog.text;
BEGIN
    LOOP
        setting := pg_catalog.concat('outbox.noted_', list, '_', level);
        noted := pg_catalog.current_setting(setting, true);
        EXIT WHEN noted IS NULL OR pg_catalog.octet_length(noted) OPERATOR(pg_catalog.<)
            (1024::bigint OPERATOR(pg_catalog.<<) (3 OPERATOR(pg_catalog.*) level));
        PERFORM pg_catalog.set_config(setting, carried, true);
        carried := noted;
        level := level OPERATOR(pg_catalog.+) 1;
    END LOOP;
    -- An assignment, unlike PERFORM, does not start the executor.
    noted := pg_catalog.set_config(setting, pg_catalog.concat(noted, carried), true);
    RETURN is_first;
END
$$;

CREATE OR REPLACE FUNCTION outbox.check_writes() RETURNS trigger
LANGUAGE plpgsql AS $$
DECLARE
    changed_rows pg_catalog.text;
    written_events pg_catalog.text;
    level integer := 0;
    cleared pg_catalog.text;
    unmatched pg_catalog.record;
BEGIN
    LOOP
        changed_rows := pg_catalog.concat(
            pg_catalog.current_setting(pg_catalog.concat('outbox.noted_rows_', level), true), changed_rows);
        written_events := pg_catalog.concat(
            pg_catalog.current_setting(pg_catalog.concat('outbox.noted_events_', level), true), written_events);
        cleared := pg_catalog.set_config(pg_catalog.concat('outbox.noted_rows_', level), '', true)
            OPERATOR(pg_catalog.||) pg_catalog.set_config(pg_catalog.concat('outbox.noted_events_', level), '', true);
        level := level OPERATOR(pg_catalog.+) 1;
        EXIT WHEN pg_catalog.concat(pg_catalog.current_setting(pg_catalog.concat('outbox.noted_rows_', level), true),
                                    pg_catalog.current_setting(pg_catalog.concat('outbox.noted_events_', level), true))
            OPERATOR(pg_catalog.=) '';
    END LOOP;

    -- The usual transaction writes one event per row, in the same order, and needs no query.
    IF changed_rows OPERATOR(pg_catalog.=) written_events
        OR pg_catalog.current_setting('outbox.require_events', true) OPERATOR(pg_catalog.=) 'off' THEN
        RETURN NULL;
    END IF;

    SELECT pg_catalog.bool_and(list.of_rows) AS lacks_event,
           pg_catalog.min((entry OPERATOR(pg_catalog.->>) 0)::pg_catalog.oid)::pg_catalog.regclass AS bound_table,
           entry OPERATOR(pg_catalog.->>) 1 AS aggregate_type, entry OPERATOR(pg_catalog.->>) 2 AS aggregate_id
    INTO unmatched
    FROM (VALUES (true, changed_rows), (false, written_events)) AS list (of_rows, entries),
         pg_catalog.json_array_elements(
             pg_catalog.concat('[', pg_catalog.substr(list.entries, 2), ']')::pg_catalog.json) AS entry
    GROUP BY 3, 4
    HAVING pg_catalog.bool_and(list.of_rows) OPERATOR(pg_catalog.=) pg_catalog.bool_or(list.of_rows)
    LIMIT 1;

    IF NOT FOUND THEN
        RETURN NULL;
    ELSIF unmatched.lacks_event THEN
        RAISE integrity_constraint_violation USING
            MESSAGE := pg_catalog.format('row %L of table %s was changed without an event',
                                         unmatched.aggregate_id, unmatched.bound_table),
            HINT := pg_catalog.format(
                'Insert an event with aggregate type %L and aggregate id %L in the same transaction.',
                unmatched.aggregate_type, unmatched.aggregate_id);
    END IF;
    RAISE integrity_constraint_violation USING
        MESSAGE := pg_catalog.format('an event was written for row %L of table %s without a change to that row',
                                     unmatched.aggregate_id, unmatched.bound_table),
        HINT := pg_catalog.format(
            'An event with aggregate type %L needs its row inserted, updated or deleted in the same transaction.',
            unmatched.aggregate_type);
END
$$;

INSERT INTO outbox.migrations (version) VALUES (5);
