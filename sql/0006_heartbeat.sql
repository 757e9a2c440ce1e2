-- The leader's heartbeat, and what it stores.

ALTER TABLE outbox.slots
    -- The id of the Kafka cluster that has acknowledged this slot's events; NULL until one has.
    ADD kafka_cluster text,
    -- Every transaction that committed before this time is settled.
    ADD settled_at timestamptz,
    -- Why events are not flowing, as the leader last saw it.
    ADD trouble text,
    -- This makes the epoch part of a key. Raising it then waits for the lock that outbox.fence takes, and no other
    -- update of the row does, so a slow write of dead letters cannot hold up the heartbeat.
    ADD UNIQUE (slot, epoch);

CREATE OR REPLACE FUNCTION outbox.fence(slot text, epoch bigint) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM FROM outbox.slots s WHERE s.slot = $1 AND s.epoch = $2 FOR KEY SHARE;
    IF NOT FOUND THEN
        RAISE 'this shipper no longer leads slot "%": it was taken over or dropped', $1 USING ERRCODE = 'OB001';
    END IF;
    RETURN true;
END $$;

-- Tells the leader whether it may go on. With `store` it also saves its progress, but only while the source still sees
-- every insert; a NULL leaves the old value, except for the wait and the trouble. The snapshot that it returns is older
-- than wal_end, and the commit flushes WAL past that position.
CREATE FUNCTION outbox.heartbeat(
    slot_name text, leader_epoch bigint, outbox_name text, source_name text, store boolean, new_position pg_lsn,
    new_watermark xid8, new_settled_at timestamptz, cluster text, oldest_commit timestamptz, new_trouble text,
    OUT still_leading boolean, OUT coverage_gap text, OUT coverage_changed boolean, OUT snapshot_xmin xid8,
    OUT snapshot_xmax xid8, OUT wal_end pg_lsn, OUT sampled_at timestamptz, OUT standby_names text,
    OUT walsender_pid integer, OUT restart_lsn pg_lsn)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    seen record := outbox.coverage(outbox_name, source_name, slot_name);
BEGIN
    coverage_gap := seen.problem;
    SELECT s.epoch = leader_epoch, s.coverage <> seen.fingerprint INTO still_leading, coverage_changed
    FROM outbox.slots s WHERE s.slot = slot_name;
    IF coverage_gap IS NOT NULL THEN
        -- The source may have missed inserts, so the table is scanned once the gap is mended.
        UPDATE outbox.slots s SET coverage = NULL WHERE s.slot = slot_name AND s.epoch = leader_epoch;
    ELSIF store THEN
        UPDATE outbox.slots s
        SET position = coalesce(new_position, s.position), watermark = coalesce(new_watermark, s.watermark),
            settled_at = coalesce(new_settled_at, s.settled_at), kafka_cluster = coalesce(cluster, s.kafka_cluster),
            waiting_since = oldest_commit, trouble = new_trouble, outbox_table = to_regclass(outbox_name)
        WHERE s.slot = slot_name AND s.epoch = leader_epoch AND s.coverage = seen.fingerprint;
        still_leading := FOUND;
    END IF;
    sampled_at := now();
    SELECT pg_snapshot_xmin(snapshot), pg_snapshot_xmax(snapshot) INTO snapshot_xmin, snapshot_xmax
    FROM pg_current_snapshot() snapshot;
    wal_end := pg_current_wal_insert_lsn();
    standby_names := current_setting('synchronous_standby_names');
    SELECT r.active_pid, r.restart_lsn INTO walsender_pid, restart_lsn
    FROM pg_replication_slots r WHERE r.slot_name = heartbeat.slot_name::name;
END $$;

INSERT INTO outbox.migrations (version) VALUES (6);
