-- Reading the users' own tables, and pruning them.

-- Pruning finds a dead letter's row by the event's id and time. An operator's edits must not mislead it.
ALTER TABLE public.outbox_dlq
    -- The event id as committed, or '' for NULL, once event_id has been edited.
    ADD original_event_id text,
    -- The row is older than event_created_at, which was then filled from its headers.
    ADD time_from_headers boolean NOT NULL DEFAULT true;
ALTER TABLE public.outbox_dlq ALTER time_from_headers SET DEFAULT false;

CREATE FUNCTION outbox.keep_original_event_id() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    NEW.original_event_id := coalesce(OLD.original_event_id, OLD.event_id, '');
    RETURN NEW;
END $$;

CREATE TRIGGER keep_original_event_id BEFORE UPDATE OF event_id ON public.outbox_dlq
FOR EACH ROW EXECUTE FUNCTION outbox.keep_original_event_id();

-- NULL unless the text starts with a date and is a valid time.
CREATE FUNCTION outbox.time_or_null(printed text) RETURNS timestamptz
LANGUAGE plpgsql STABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN CASE WHEN printed ~ '^\d{4,}-\d\d-\d\d' THEN printed::timestamptz END;
EXCEPTION WHEN data_exception THEN
    RETURN NULL;
END $$;

-- The column by which a slot's last leader told published rows; NULL unless the slot is polled.
CREATE FUNCTION outbox.mark_column(slot text) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT coalesce(s.columns[array_position(s.chosen_roles, 'published_at')], 'published_at')
    FROM outbox.slots s WHERE s.slot = $1 AND s.source = 'poll'
$$;

-- An UPDATE that moves a row to another partition is an insert in the WAL, so it would send the event again.
CREATE FUNCTION outbox.refuse_move() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE integrity_constraint_violation USING
        MESSAGE := format('a row of %s may not move to another partition, as its event would be sent again', TG_RELID::regclass),
        HINT := 'Leave the partition key as it is. To send a new event, insert a new row.';
END $$;

-- Only a managed table of the stock name and key gets the trigger. Writers queue behind its lock, so that is not awaited long.
DO $$
DECLARE
    patience text := pg_catalog.current_setting('lock_timeout');
BEGIN
    PERFORM FROM outbox.managed_tables m
    JOIN pg_catalog.pg_class c ON c.oid = m.outbox_table
    WHERE c.oid = pg_catalog.to_regclass('public.outbox_events')
      AND pg_catalog.pg_get_partkeydef(c.oid) = 'RANGE (created_at)'
      AND pg_catalog.has_table_privilege(c.oid, 'TRIGGER')
      AND EXISTS (SELECT FROM pg_catalog.pg_attribute
                  WHERE attrelid = c.oid AND attname = 'created_at' AND atttypid = 'pg_catalog.timestamptz'::regtype);
    IF FOUND THEN
        PERFORM pg_catalog.set_config('lock_timeout', '2s', true);
        CREATE TRIGGER outbox_refuse_move BEFORE UPDATE OF created_at ON public.outbox_events FOR EACH ROW
        WHEN ((OLD.created_at AT TIME ZONE 'UTC')::date <> (NEW.created_at AT TIME ZONE 'UTC')::date)
        EXECUTE FUNCTION outbox.refuse_move();
        PERFORM pg_catalog.set_config('lock_timeout', patience, true);
    END IF;
END $$;

INSERT INTO outbox.migrations (version) VALUES (9);
