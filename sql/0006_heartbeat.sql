-- What the leader stores as it delivers.

ALTER TABLE outbox.slots
    -- The id of the Kafka cluster that has acknowledged this slot's events; NULL until one has.
    ADD kafka_cluster text,
    -- Every transaction that committed before this time is settled.
    ADD settled_at timestamptz;

INSERT INTO outbox.migrations (version) VALUES (6);
