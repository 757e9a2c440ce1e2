-- The outbox itself. Leave this file out if you bring your own table; an existing outbox_events is left as it is.

DO $$
DECLARE
    today date := (now() AT TIME ZONE 'UTC')::date;
BEGIN
    IF to_regclass('public.outbox_events') IS NOT NULL THEN
        RETURN;
    END IF;
    CREATE TABLE public.outbox_events (
        event_id       uuid         NOT NULL DEFAULT gen_random_uuid(),
        aggregate_type varchar(64)  NOT NULL,
        aggregate_id   varchar(128) NOT NULL,
        event_type     varchar(128) NOT NULL,
        payload        jsonb        NOT NULL,
        traceparent    varchar(128) NOT NULL DEFAULT '',
        created_at     timestamptz  NOT NULL DEFAULT clock_timestamp(),
        PRIMARY KEY (created_at, event_id)
    ) PARTITION BY RANGE (created_at);
    INSERT INTO outbox.managed_tables VALUES ('public.outbox_events');
    PERFORM outbox.create_partitions('public.outbox_events', today - 7, today + 30);
END $$;

INSERT INTO outbox.migrations (version) VALUES (3);
