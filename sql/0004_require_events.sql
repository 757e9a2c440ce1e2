-- outbox.require_events: a row is never committed without its event, nor an event without its row.
--
-- A transaction keeps two lists, of the rows that it changed and of the events that it wrote, and compares them once,
-- at commit. The lists live in transaction-local settings, which roll back with savepoints, are invisible to other
-- sessions, write no WAL and need no privilege.
--
-- The trigger functions run as the writer, who may lack USAGE on this schema, so their bodies name nothing in it.

-- Adds an entry to the list 'rows' or 'events'. It is the WHEN condition of the constraint triggers, which is evaluated
-- as the row is written, and is true for a transaction's first entry alone: one check is queued, whatever the size.
--
-- A setting can only be replaced whole, so appending to a single one would take quadratic time. A list is therefore a
-- stack of settings, each eight times the size of the one before; a full one is carried into the next.
CREATE FUNCTION outbox.note_write(list text, "table" regclass, aggregate_type text, aggregate_id text) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    is_first boolean :=
        concat(current_setting('outbox.noted_rows_0', true), current_setting('outbox.noted_events_0', true)) = '';
    carried text := ',' || json_build_array("table"::oid, aggregate_type, aggregate_id)::text;
    level integer := 0;
    setting text;
    noted text;
BEGIN
    LOOP
        setting := concat('outbox.noted_', list, '_', level);
        noted := current_setting(setting, true);
        EXIT WHEN noted IS NULL OR octet_length(noted) < 1024::bigint << (3 * level);
        PERFORM set_config(setting, carried, true);
        carried := noted;
        level := level + 1;
    END LOOP;
    -- An assignment, unlike PERFORM, does not start the executor.
    noted := set_config(setting, concat(noted, carried), true);
    RETURN is_first;
END
$$;

-- Empties both lists, and fails if an aggregate is in only one of them.
CREATE FUNCTION outbox.check_writes() RETURNS trigger
LANGUAGE plpgsql AS $$
DECLARE
    changed_rows text;
    written_events text;
    level integer := 0;
    cleared text;
    unmatched record;
BEGIN
    LOOP
        changed_rows := concat(current_setting(concat('outbox.noted_rows_', level), true), changed_rows);
        written_events := concat(current_setting(concat('outbox.noted_events_', level), true), written_events);
        cleared := set_config(concat('outbox.noted_rows_', level), '', true)
            || set_config(concat('outbox.noted_events_', level), '', true);
        level := level + 1;
        EXIT WHEN concat(current_setting(concat('outbox.noted_rows_', level), true),
                         current_setting(concat('outbox.noted_events_', level), true)) = '';
    END LOOP;

    -- The usual transaction writes one event per row, in the same order, and needs no query.
    IF changed_rows = written_events OR current_setting('outbox.require_events', true) = 'off' THEN
        RETURN NULL;
    END IF;

    SELECT bool_and(list.of_rows) AS lacks_event, min((entry ->> 0)::oid)::regclass AS bound_table,
           entry ->> 1 AS aggregate_type, entry ->> 2 AS aggregate_id
    INTO unmatched
    FROM (VALUES (true, changed_rows), (false, written_events)) AS list (of_rows, entries),
         json_array_elements(('[' || substr(list.entries, 2) || ']')::json) AS entry
    GROUP BY 3, 4
    HAVING bool_and(list.of_rows) = bool_or(list.of_rows)
    LIMIT 1;

    IF NOT FOUND THEN
        RETURN NULL;
    ELSIF unmatched.lacks_event THEN
        RAISE integrity_constraint_violation USING
            MESSAGE = format('row %L of table %s was changed without an event',
                             unmatched.aggregate_id, unmatched.bound_table),
            HINT = format('Insert an event with aggregate type %L and aggregate id %L in the same transaction.',
                          unmatched.aggregate_type, unmatched.aggregate_id);
    END IF;
    RAISE integrity_constraint_violation USING
        MESSAGE = format('an event was written for row %L of table %s without a change to that row',
                         unmatched.aggregate_id, unmatched.bound_table),
        HINT = format('An event with aggregate type %L needs its row inserted, updated or deleted in the same '
                      'transaction.', unmatched.aggregate_type);
END
$$;

-- TRUNCATE fires no row trigger, so it would remove rows unseen.
CREATE FUNCTION outbox.refuse_truncate() RETURNS trigger
LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('outbox.require_events', true) = 'off' THEN
        RETURN NULL;
    END IF;
    RAISE integrity_constraint_violation USING
        MESSAGE = format('table %s cannot be truncated, as its changes require events', TG_RELID::regclass),
        HINT = 'Use DELETE and write the events, or SET LOCAL outbox.require_events = off.';
END
$$;

-- Writers run note_write, and whoever adds a partition copies the triggers, even where default privileges are revoked.
GRANT EXECUTE ON FUNCTION outbox.note_write, outbox.check_writes TO PUBLIC;

-- The first of the candidates that is a column of the table, or NULL.
CREATE FUNCTION outbox.first_column("table" regclass, VARIADIC candidates name[]) RETURNS name
LANGUAGE sql STABLE AS $$
    SELECT attname FROM pg_catalog.pg_attribute
    WHERE attrelid = "table" AND attname = ANY (candidates) AND attnum > 0 AND NOT attisdropped
    ORDER BY array_position(candidates, attname)
    LIMIT 1
$$;

CREATE FUNCTION outbox.required_column("table" regclass, VARIADIC candidates name[]) RETURNS name
LANGUAGE plpgsql STABLE AS $$
DECLARE
    found_column name := outbox.first_column("table", VARIADIC candidates);
BEGIN
    IF found_column IS NULL THEN
        RAISE undefined_column USING
            MESSAGE = format('table %s has no column "%s"', "table", array_to_string(candidates, '" or "'));
    END IF;
    RETURN found_column;
END
$$;

-- Creates a trigger on target that notes aggregate_id in a list when condition holds. Both are SQL expressions.
CREATE FUNCTION outbox.create_noting_trigger(
    trigger_name text, operations text, target regclass, condition text,
    list text, "table" regclass, aggregate_type text, aggregate_id text
) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    -- CASE, since AND does not promise an order of evaluation.
    EXECUTE format(
        'CREATE CONSTRAINT TRIGGER %I AFTER %s ON %s DEFERRABLE INITIALLY DEFERRED FOR EACH ROW '
        'WHEN (CASE WHEN %s THEN outbox.note_write(%L, %L::regclass, %L, %s::text) END) '
        'EXECUTE FUNCTION outbox.check_writes()',
        trigger_name, operations, target, condition, list, "table", aggregate_type, aggregate_id);
END
$$;

-- Undoes require_events. Returns whether the table was bound.
CREATE FUNCTION outbox.unrequire_events("table" regclass) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    bound record;
BEGIN
    -- The triggers are the only record of a binding, so it follows renames, dumps and restores. The one on the outbox
    -- depends on the table through its regclass constant. The table is locked first, as writers lock it.
    FOR bound IN
        SELECT tgname, tgrelid::regclass AS target
        FROM pg_catalog.pg_trigger t
        WHERE tgfoid IN ('outbox.check_writes'::regproc, 'outbox.refuse_truncate'::regproc)
          AND tgparentid = 0
          AND (tgrelid = "table") = starts_with(tgname, 'outbox_require_event_')
          AND EXISTS (SELECT FROM pg_catalog.pg_depend
                      WHERE classid = 'pg_catalog.pg_trigger'::regclass AND objid = t.oid
                        AND refclassid = 'pg_catalog.pg_class'::regclass AND refobjid = "table")
        ORDER BY tgrelid <> "table"
    LOOP
        EXECUTE format('DROP TRIGGER %I ON %s', bound.tgname, bound.target);
    END LOOP;
    RETURN FOUND;
END
$$;

-- Binds a table to the events of one aggregate type, in place of any earlier binding of that table.
CREATE FUNCTION outbox.require_events(
    "table" regclass, aggregate_type text, id_column name,
    outbox_table regclass DEFAULT NULL, aggregate_type_column name DEFAULT NULL, aggregate_id_column name DEFAULT NULL
) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    is_of_type text := 'true';
    number integer := 1;
BEGIN
    IF num_nulls("table", aggregate_type, id_column) > 0 THEN
        RAISE null_value_not_allowed USING MESSAGE = 'the table, the aggregate type and the id column must not be null';
    END IF;
    outbox_table := coalesce(outbox_table, to_regclass('public.outbox_events'));
    IF outbox_table IS NULL THEN
        RAISE undefined_table USING MESSAGE = 'table public.outbox_events does not exist',
            HINT = 'Name your outbox with the argument outbox_table.';
    ELSIF outbox_table = "table" THEN
        RAISE invalid_parameter_value USING MESSAGE = format('table %s is the outbox itself', "table");
    END IF;

    id_column := outbox.required_column("table", id_column);
    aggregate_id_column := CASE WHEN aggregate_id_column IS NULL
        THEN outbox.required_column(outbox_table, 'aggregate_id', 'aggregateid')
        ELSE outbox.required_column(outbox_table, aggregate_id_column) END;
    aggregate_type_column := CASE WHEN aggregate_type_column IS NULL
        THEN outbox.first_column(outbox_table, 'aggregate_type', 'aggregatetype')
        ELSE outbox.required_column(outbox_table, aggregate_type_column) END;
    -- An outbox with no such column holds events of a single type.
    IF aggregate_type_column IS NOT NULL THEN
        is_of_type := format('NEW.%I::text = %L', aggregate_type_column, aggregate_type);
    END IF;

    PERFORM outbox.unrequire_events("table");

    PERFORM outbox.create_noting_trigger('outbox_require_event_' || suffix, operations, "table", condition,
                                         'rows', "table", aggregate_type, format('%s.%I', version, id_column))
    FROM (VALUES ('on_write', 'INSERT OR UPDATE', 'NEW', 'true'),
                 ('on_delete', 'DELETE', 'OLD', 'true'),
                 ('on_new_id', 'UPDATE', 'OLD', format('OLD.%1$I::text IS DISTINCT FROM NEW.%1$I::text', id_column))
         ) AS triggers (suffix, operations, version, condition);
    EXECUTE format('CREATE TRIGGER outbox_require_event_on_truncate BEFORE TRUNCATE ON %s '
                   'EXECUTE FUNCTION outbox.refuse_truncate()', "table");

    WHILE EXISTS (SELECT FROM pg_catalog.pg_trigger
                  WHERE tgrelid = outbox_table AND tgname = 'outbox_require_change_' || number) LOOP
        number := number + 1;
    END LOOP;
    PERFORM outbox.create_noting_trigger('outbox_require_change_' || number, 'INSERT', outbox_table, is_of_type,
                                         'events', "table", aggregate_type, format('NEW.%I', aggregate_id_column));
END
$$;

INSERT INTO outbox.migrations (version) VALUES (4);
