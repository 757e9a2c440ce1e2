-- Schema outbox: how far each slot has shipped, and which tables upkeep may touch.

CREATE SCHEMA IF NOT EXISTS outbox;

CREATE TABLE outbox.migrations (
    version    integer     PRIMARY KEY,
    applied_at timestamptz NOT NULL DEFAULT now()
);

CREATE FUNCTION outbox.system_id() RETURNS bigint
LANGUAGE sql STABLE AS 'SELECT system_identifier FROM pg_catalog.pg_control_system()';

CREATE TABLE outbox.slots (
    slot          text        PRIMARY KEY,
    source        text        NOT NULL CHECK (source IN ('decoder', 'pgoutput', 'poll')),
    outbox_table  regclass    NOT NULL,
    table_name    text        NOT NULL,
    -- The fingerprint from outbox.coverage that the stream has run under; NULL once it was seen broken.
    coverage      text,
    -- The table's columns when the last leader began, and for each the role that --column gave it, or ''. By these the
    -- next leader notices a rename or a missing option.
    columns       text[]      NOT NULL DEFAULT '{}',
    chosen_roles  text[]      NOT NULL DEFAULT '{}',
    -- Raised by each new leader, and checked by each of its writes.
    epoch         bigint      NOT NULL DEFAULT 0,
    -- Every transaction that committed up to here is settled. Stored before it is confirmed to the slot.
    position      pg_lsn      NOT NULL DEFAULT '0/0',
    -- Every transaction below this id is settled. Read it through outbox.watermark.
    watermark     xid8,
    -- The table must be scanned from the watermark before streaming goes on.
    recovering    boolean     NOT NULL DEFAULT false,
    -- No event that commits after this has a dead letter.
    screen_until  pg_lsn      NOT NULL DEFAULT '0/0',
    -- The commit time of the oldest undelivered event, while delivery is behind.
    waiting_since timestamptz,
    -- Who wrote this version of the row. A restored copy disagrees with its own xmin or its cluster.
    system_id     bigint      NOT NULL DEFAULT outbox.system_id(),
    written_by    xid8        NOT NULL DEFAULT pg_current_xact_id(),
    -- Two samples of the end of WAL, at least five minutes apart, for its recent rate.
    older_wal     pg_lsn      NOT NULL DEFAULT pg_current_wal_lsn(),
    older_wal_at  timestamptz NOT NULL DEFAULT now(),
    newer_wal     pg_lsn      NOT NULL DEFAULT pg_current_wal_lsn(),
    newer_wal_at  timestamptz NOT NULL DEFAULT now()
);

-- Transaction ids and WAL positions mean nothing after a dump and restore, so an update must not adopt them.
CREATE FUNCTION outbox.stamp_slot() RETURNS trigger
LANGUAGE plpgsql AS $$
BEGIN
    NEW.system_id := outbox.system_id();
    NEW.written_by := pg_current_xact_id();
    IF OLD.system_id <> NEW.system_id OR NOT OLD.xmin = OLD.written_by::xid THEN
        NEW.watermark := NULL;
    END IF;
    IF OLD.system_id <> NEW.system_id THEN
        NEW.recovering := NEW.source <> 'poll';
        NEW.older_wal := pg_current_wal_lsn();
        NEW.older_wal_at := now();
        NEW.newer_wal := NEW.older_wal;
        NEW.newer_wal_at := now();
    ELSIF OLD.newer_wal_at < now() - interval '5 minutes' THEN
        NEW.older_wal := OLD.newer_wal;
        NEW.older_wal_at := OLD.newer_wal_at;
        NEW.newer_wal := pg_current_wal_lsn();
        NEW.newer_wal_at := now();
    END IF;
    RETURN NEW;
END $$;

CREATE TRIGGER stamp BEFORE UPDATE ON outbox.slots FOR EACH ROW EXECUTE FUNCTION outbox.stamp_slot();

-- The slot's watermark, or NULL if it is from another database or too old to compare with a 32-bit xmin.
CREATE FUNCTION outbox.watermark(slot text) RETURNS xid
LANGUAGE sql STABLE AS $$
    SELECT s.watermark::xid
    FROM outbox.slots s
    WHERE s.slot = $1 AND s.system_id = outbox.system_id() AND s.xmin = s.written_by::xid
      AND pg_snapshot_xmax(pg_current_snapshot())::text::numeric - s.watermark::text::numeric BETWEEN 0 AND 2e9
$$;

-- Errs toward true. Ages count from the caller's own transaction, so a newer row's is negative.
CREATE FUNCTION outbox.may_be_unsettled(row_xmin xid, watermark xid) RETURNS boolean
LANGUAGE sql STABLE AS 'SELECT $2 IS NULL OR (age($1) <= age($2) AND age($1) > -100000000)';

-- Fails unless the caller still leads the slot, and keeps it leading until its transaction ends.
CREATE FUNCTION outbox.fence(slot text, epoch bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM outbox.slots s WHERE s.slot = $1 AND s.epoch = $2 FOR SHARE;
    IF NOT FOUND THEN
        RAISE 'this shipper no longer leads slot "%": it was taken over or dropped', $1 USING ERRCODE = 'OB001';
    END IF;
    RETURN true;
END $$;

-- Why the replication slot can no longer supply everything after the stored position; NULL if it can.
CREATE FUNCTION outbox.slot_loss(slot text) RETURNS text
LANGUAGE sql STABLE AS $$
    SELECT CASE
        WHEN s.system_id <> outbox.system_id() THEN 'the database was restored or upgraded into another cluster'
        WHEN r.slot_name IS NULL THEN 'it does not exist on this server'
        WHEN r.wal_status = 'lost' OR to_jsonb(r) ->> 'invalidation_reason' IS NOT NULL
            OR to_jsonb(r) ->> 'conflicting' = 'true' THEN 'the server invalidated it'
        WHEN r.plugin <> replace(s.source, 'decoder', 'outbox_decoder') THEN 'it was made for another source'
        WHEN s.recovering THEN 'a recovery has not finished'
        WHEN r.confirmed_flush_lsn > s.position AND NOT r.active THEN 'someone else recreated it or read from it'
    END
    FROM outbox.slots s LEFT JOIN pg_catalog.pg_replication_slots r ON r.slot_name = s.slot::name
    WHERE s.slot = $1 AND s.source <> 'poll' AND s.position <> '0/0'
$$;

-- A table and all its partitions. Unlike pg_partition_tree it takes no locks and lists those being detached.
CREATE FUNCTION outbox.members(outbox_table regclass) RETURNS TABLE (member regclass, detaching boolean)
LANGUAGE sql STABLE ROWS 40 AS $$
    WITH RECURSIVE tree (member, detaching) AS (
        SELECT $1::oid, false
        UNION ALL
        SELECT i.inhrelid, i.inhdetachpending FROM tree JOIN pg_catalog.pg_inherits i ON i.inhparent = tree.member
    )
    SELECT member::regclass, detaching FROM tree
$$;

-- Whether a source sees every insert on a table. If the fingerprint changes, it may have missed some.
CREATE FUNCTION outbox.coverage(table_name text, source text, slot text, OUT fingerprint text, OUT problem text)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    outbox_table regclass := to_regclass(table_name);
    unlogged     regclass;
BEGIN
    IF outbox_table IS NULL THEN
        problem := format('table %s no longer exists; give its new name with --table', table_name);
        RETURN;
    END IF;
    SELECT c.oid INTO unlogged
    FROM outbox.members(outbox_table) m JOIN pg_catalog.pg_class c ON c.oid = m.member
    WHERE c.relpersistence <> 'p' AND c.relkind = 'r' AND source <> 'poll';
    IF FOUND THEN
        problem := format('%1$s is unlogged, so its inserts never reach WAL; run: ALTER TABLE %1$s SET LOGGED', unlogged);
    ELSIF source <> 'pgoutput' THEN
        fingerprint := table_name;
    ELSE
        SELECT concat_ws(' ', table_name, p.oid, p.xmin, r.oid) INTO fingerprint
        FROM pg_catalog.pg_publication p JOIN pg_catalog.pg_publication_rel r ON r.prpubid = p.oid
        WHERE p.pubname = slot::name AND p.pubinsert AND p.pubviaroot
          AND r.prrelid = outbox_table AND r.prqual IS NULL AND r.prattrs IS NULL;
        IF NOT FOUND THEN
            problem := format('publication "%s" is missing or does not publish every insert on %s; '
                              'run outbox-shipper init to repair it', slot, table_name);
        END IF;
    END IF;
END $$;

-- For table scans: one value as text, without an error that would end the scan. The first character says what
-- follows: v, the text; x, the hex of bytes that have no UTF-8 form; o, nothing, as the text is over 16 MiB.
CREATE FUNCTION outbox.printed(value anyelement) RETURNS text
LANGUAGE plpgsql STABLE STRICT AS $$
DECLARE
    printed text;
BEGIN
    printed := format('%s', value);
    IF octet_length(printed) > 16777216 THEN
        RETURN 'o';
    END IF;
    IF getdatabaseencoding() <> 'UTF8' THEN
        PERFORM convert_to(printed, 'UTF8');
    END IF;
    RETURN 'v' || printed;
EXCEPTION
    WHEN program_limit_exceeded THEN
        RETURN 'o';
    WHEN untranslatable_character OR character_not_in_repertoire THEN
        RETURN 'x' || encode(convert_to(printed, getdatabaseencoding()), 'hex');
END $$;

-- Tables that init created or adopted.
CREATE TABLE outbox.managed_tables (
    outbox_table regclass PRIMARY KEY
);

-- Partitions between the decision to drop them and the drop, so that an interrupted pass can be finished.
CREATE TABLE outbox.retiring (
    partition    regclass PRIMARY KEY,
    outbox_table regclass NOT NULL,
    day          date     NOT NULL,
    -- Transactions from here on may have inserted during the detach. NULL once that has been looked into.
    late_from    xid8     DEFAULT pg_snapshot_xmin(pg_current_snapshot())
);

-- Call before detaching. A recovery reads such a partition by its own name, so shippers get the right to.
CREATE FUNCTION outbox.begin_retiring(outbox_table regclass, partition regclass, day date) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    shipper regrole;
BEGIN
    INSERT INTO outbox.retiring VALUES ($2, $1, $3) ON CONFLICT DO NOTHING;
    FOR shipper IN
        SELECT oid FROM pg_catalog.pg_roles
        WHERE has_table_privilege(oid, 'outbox.slots', 'UPDATE') AND has_table_privilege(oid, $1, 'SELECT')
          AND NOT has_table_privilege(oid, $2, 'SELECT')
    LOOP
        EXECUTE format('GRANT SELECT ON %s TO %s', $2, shipper);
    END LOOP;
END $$;

-- Under repeatable read a partition takes inserts while it is being detached, and pgoutput leaves them out. This sends
-- the slots that missed such a row into recovery, and returns them. It also forgets partitions that are gone or back.
CREATE FUNCTION outbox.review_retiring(outbox_table regclass) RETURNS SETOF text
LANGUAGE plpgsql AS $$
DECLARE
    closed   outbox.retiring;
    has_late boolean;
BEGIN
    FOR closed IN
        SELECT r.* FROM outbox.retiring r JOIN pg_catalog.pg_class c ON c.oid = r.partition
        WHERE r.outbox_table = $1 AND r.late_from IS NOT NULL
          AND NOT EXISTS (SELECT FROM pg_catalog.pg_inherits WHERE inhrelid = c.oid AND inhdetachpending)
          AND EXISTS (SELECT FROM outbox.slots s WHERE s.outbox_table = $1 AND s.source = 'pgoutput')
    LOOP
        EXECUTE format('SELECT EXISTS (SELECT FROM %s WHERE outbox.may_be_unsettled(xmin, $1))', closed.partition)
        INTO has_late USING closed.late_from::xid;
        RETURN QUERY
            UPDATE outbox.slots s
            SET recovering = true, epoch = s.epoch + 1,
                watermark = CASE WHEN s.watermark > closed.late_from THEN closed.late_from ELSE s.watermark END
            WHERE has_late AND s.outbox_table = $1 AND s.source = 'pgoutput'
            RETURNING s.slot;
        UPDATE outbox.retiring SET late_from = NULL WHERE partition = closed.partition;
    END LOOP;
    DELETE FROM outbox.retiring r
    WHERE r.outbox_table = $1 AND NOT EXISTS (
        SELECT FROM pg_catalog.pg_class c LEFT JOIN pg_catalog.pg_inherits i ON i.inhrelid = c.oid
        WHERE c.oid = r.partition AND coalesce(i.inhdetachpending, true));
END $$;

-- The partitions of a table that is partitioned by time; none for any other. `day` is set if one spans exactly a
-- UTC day. A default partition spans all time.
CREATE FUNCTION outbox.partitions(outbox_table regclass) RETURNS TABLE (partition regclass, span tstzrange, day date)
LANGUAGE sql STABLE SET TimeZone = 'UTC' SET DateStyle = 'ISO' AS $$
    WITH bounds AS MATERIALIZED (
        SELECT c.oid, pg_get_expr(c.relpartbound, 0) AS bound
        FROM pg_catalog.pg_partitioned_table p
        JOIN pg_catalog.pg_attribute a ON a.attrelid = p.partrelid AND a.attnum = p.partattrs[0]
        JOIN pg_catalog.pg_inherits i ON i.inhparent = p.partrelid
        JOIN pg_catalog.pg_class c ON c.oid = i.inhrelid
        WHERE p.partrelid = $1 AND p.partstrat = 'r' AND p.partnatts = 1
          AND a.atttypid IN ('timestamptz'::regtype, 'timestamp'::regtype, 'date'::regtype)
    )
    SELECT oid::regclass, tstzrange(starts, ends),
           CASE WHEN starts = date_trunc('day', starts) AND ends = starts + interval '1 day' THEN starts::date END
    FROM bounds,
         CAST(substring(bound FROM 'FROM \(''([^'']+)''') AS timestamptz) AS starts,
         CAST(substring(bound FROM 'TO \(''([^'']+)''') AS timestamptz) AS ends
$$;

-- When inserts will start to fail for want of a partition: NULL if never, now if they already do.
CREATE FUNCTION outbox.partitions_end(outbox_table regclass) RETURNS timestamptz
LANGUAGE sql STABLE AS $$
    SELECT upper(coalesce((SELECT covered FROM unnest(spans) covered WHERE covered @> now()), tstzrange(NULL, now())))
    FROM (SELECT range_agg(span) FROM outbox.partitions($1)) AS aggregated (spans)
    WHERE spans IS NOT NULL
$$;

CREATE FUNCTION outbox.attach_partition(outbox_table regclass, partition regclass, day date) RETURNS void
LANGUAGE plpgsql SET TimeZone = 'UTC' SET DateStyle = 'ISO' AS $$
BEGIN
    EXECUTE format('ALTER TABLE %s ATTACH PARTITION %s FOR VALUES FROM (%L) TO (%L)', $1, $2, day, day + 1);
END $$;

-- Makes a partition for each day that has none, and returns how many it made. It creates and then attaches, since
-- CREATE TABLE ... PARTITION OF would lock writers out.
CREATE FUNCTION outbox.create_partitions(outbox_table regclass, first_day date, last_day date) RETURNS integer
LANGUAGE plpgsql SET TimeZone = 'UTC' AS $$
DECLARE
    parent  pg_catalog.pg_class;
    missing date;
    child   text;
    made    integer := 0;
BEGIN
    PERFORM pg_advisory_xact_lock(1869968483, outbox_table::oid::integer);
    SELECT * INTO STRICT parent FROM pg_catalog.pg_class WHERE oid = outbox_table;
    FOR missing IN
        SELECT d FROM generate_series(first_day::timestamptz, last_day, '1 day') d
        WHERE NOT EXISTS (SELECT FROM outbox.partitions(outbox_table) WHERE span && tstzrange(d, d + interval '1 day'))
    LOOP
        child := parent.relname;
        WHILE octet_length(child) > 51 LOOP
            child := left(child, -1);
        END LOOP;
        child := format('%s.%I', parent.relnamespace::regnamespace, child || to_char(missing, '"_y"YYYY"m"MM"d"DD'));
        EXECUTE format('CREATE TABLE %s (LIKE %s INCLUDING DEFAULTS INCLUDING CONSTRAINTS INCLUDING GENERATED '
                       'INCLUDING STORAGE INCLUDING COMPRESSION)', child, outbox_table);
        EXECUTE format('ALTER TABLE %s OWNER TO %s', child, parent.relowner::regrole);
        PERFORM outbox.attach_partition(outbox_table, child::regclass, missing);
        made := made + 1;
    END LOOP;
    RETURN made;
END $$;

INSERT INTO outbox.migrations (version) VALUES (1);
