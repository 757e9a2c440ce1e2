-- What a dead letter keeps of the event and of its record.

ALTER TABLE public.outbox_dlq
    -- The event's created_at as committed, which operators have no reason to edit.
    ADD event_created_at text;

INSERT INTO outbox.migrations (version) VALUES (7);
