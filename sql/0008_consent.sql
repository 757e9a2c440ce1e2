-- What a slot has been told that it may do, and what it knows of rows that have left its table.

-- Names this copy of outbox.slots. A physical standby agrees with its primary; a restored dump and pg_upgrade do not.
CREATE FUNCTION outbox.home() RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT concat_ws('/', outbox.system_id(), oid, 'outbox.slots'::regclass::oid)
    FROM pg_database WHERE datname = current_database()
$$;

-- Slots that exist already keep what they have done so far, hence the two sets of defaults.
ALTER TABLE outbox.slots
    -- Upkeep may delete the published rows of a polled table.
    ADD prunes_published boolean NOT NULL DEFAULT true,
    -- The table may be read although it cannot give its rows' order.
    ADD allows_unordered_recovery boolean NOT NULL DEFAULT true,
    -- init was given --ship-existing, so being given it again is no mistake.
    ADD shipped_existing boolean NOT NULL DEFAULT false,
    -- The last leader's topic, key and headers. NULL before the first; {} if that one did not store them.
    ADD destination jsonb DEFAULT '{}',
    -- They bind even before a delivery: they come from --accept-changes, or the slot has shipped before.
    ADD destination_accepted boolean NOT NULL DEFAULT true,
    -- outbox.home() when the slot was registered, or when the question about a copy was answered.
    ADD home text NOT NULL DEFAULT outbox.home(),
    -- The last internal error of decoding, and how often it has come at that position.
    ADD decoding_error text,
    ADD decoding_error_at timestamptz,
    ADD decoding_error_position pg_lsn,
    ADD decoding_errors integer NOT NULL DEFAULT 0,
    -- The rest are explained at outbox.reviewed.
    ADD removal_sample jsonb,
    ADD pruned_rows bigint NOT NULL DEFAULT 0,
    ADD removed_at timestamptz,
    ADD doubt text,
    ADD doubted_at timestamptz,
    ADD gap_from timestamptz,
    ADD gap_until timestamptz,
    ADD loss_cause text,
    ADD loss_from timestamptz,
    ADD loss_until timestamptz,
    ADD acknowledged_at timestamptz,
    ADD replaced_at timestamptz,
    ADD replaced_in_epoch bigint,
    ADD may_replace boolean NOT NULL DEFAULT false;
ALTER TABLE outbox.slots
    ALTER prunes_published SET DEFAULT false,
    ALTER allows_unordered_recovery SET DEFAULT false,
    ALTER destination_accepted SET DEFAULT false,
    ALTER destination DROP DEFAULT;

-- A row if the replication slot can still be read.
CREATE FUNCTION outbox.valid_slot(slot text) RETURNS TABLE (confirmed pg_lsn, active boolean)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT r.confirmed_flush_lsn, r.active FROM pg_replication_slots r
    WHERE r.slot_name = $1::name AND r.database = current_database() AND r.confirmed_flush_lsn IS NOT NULL
      AND r.wal_status <> 'lost' AND to_jsonb(r) ->> 'invalidation_reason' IS NULL
      AND to_jsonb(r) ->> 'conflicting' IS DISTINCT FROM 'true'
$$;

-- A dump that was restored before this migration.
UPDATE outbox.slots s SET home = ''
WHERE s.system_id <> outbox.system_id()
   OR (NOT s.xmin = s.written_by::xid AND NOT EXISTS (SELECT FROM outbox.valid_slot(s.slot)));

-- Whether another session holds the slot's lock.
CREATE FUNCTION outbox.is_led(slot text) RETURNS boolean
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT EXISTS (SELECT FROM pg_locks l JOIN pg_database d ON d.oid = l.database
                   WHERE l.locktype = 'advisory' AND l.granted AND l.objsubid = 2 AND l.classid = 1869968482
                     AND l.objid = hashtext($1)::oid AND d.datname = current_database() AND l.pid <> pg_backend_pid())
$$;

-- Coverage is the claim that a source sees every insert on a table. `problem` says why it does not now. The
-- fingerprint changes whenever the claim may have been false for a time between two looks, and the table is then
-- scanned from the watermark. A publication follows partitions by itself, but must list each child by INHERITS. Only
-- the newest such entry is in the fingerprint, so that dropping an old child calls for no scan. An entry for a table
-- that is no child is in it too: the shipper ignores that table's rows, which it may have taken as a child.
CREATE OR REPLACE FUNCTION outbox.coverage(table_name text, source text, slot text, OUT fingerprint text, OUT problem text)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    outbox_table regclass := to_regclass(table_name);
    publication  oid;
    unpublished  regclass;
    newest_entry oid;
BEGIN
    IF outbox_table IS NULL THEN
        problem := format('table %s no longer exists; give its new name with --table', table_name);
        RETURN;
    END IF;
    SELECT CASE
        WHEN c.relpersistence = 'u'
            THEN format('%1$s is unlogged, so its inserts never reach WAL; run: ALTER TABLE %1$s SET LOGGED', m.member)
        WHEN c.relispartition
            THEN format('%1$s is a foreign table, so its inserts never reach WAL; run: ALTER TABLE %2$s DETACH '
                        'PARTITION %1$s', m.member, i.inhparent::regclass)
        WHEN c.relkind = 'f'
            THEN format('%1$s is a foreign table, so its inserts never reach WAL; run: ALTER TABLE %1$s NO INHERIT %2$s',
                        m.member, i.inhparent::regclass)
        ELSE format('%s is a temporary table, so its inserts never reach WAL; drop it, or end its session', m.member)
        END INTO problem
    FROM outbox.members(outbox_table) m JOIN pg_class c ON c.oid = m.member LEFT JOIN pg_inherits i ON i.inhrelid = c.oid
    WHERE (c.relkind = 'f' OR c.relkind = 'r' AND c.relpersistence <> 'p') AND source <> 'poll';
    IF FOUND THEN
        RETURN;
    END IF;
    IF source <> 'pgoutput' THEN
        fingerprint := table_name;
        RETURN;
    END IF;

    SELECT p.oid, concat_ws(' ', table_name, p.oid, p.xmin, r.oid) INTO publication, fingerprint
    FROM pg_publication p JOIN pg_publication_rel r ON r.prpubid = p.oid
    WHERE p.pubname = slot::name AND p.pubinsert AND p.pubviaroot
      AND r.prrelid = outbox_table AND r.prqual IS NULL AND r.prattrs IS NULL;
    IF NOT FOUND THEN
        problem := format('publication "%s" is missing or does not publish every insert on %s; '
                          'run outbox-shipper init to repair it', slot, table_name);
        RETURN;
    END IF;
    SELECT max(r.oid), max(c.oid) FILTER (WHERE r.oid IS NULL) INTO newest_entry, unpublished
    FROM outbox.members(outbox_table) m JOIN pg_class c ON c.oid = m.member
    LEFT JOIN pg_publication_rel r
        ON r.prrelid = c.oid AND r.prpubid = publication AND r.prqual IS NULL AND r.prattrs IS NULL
    WHERE c.oid <> outbox_table AND NOT c.relispartition;
    fingerprint := concat_ws(' ', fingerprint, newest_entry, (
        SELECT string_agg('-' || r.oid, ' ' ORDER BY r.oid) FROM pg_publication_rel r
        WHERE r.prpubid = publication AND r.prrelid NOT IN (SELECT member FROM outbox.members(outbox_table))));
    IF unpublished IS NOT NULL THEN
        fingerprint := NULL;
        problem := format('%s inherits from %s, but publication "%s" lacks it; unless the shipper can add it, run '
                          'outbox-shipper init as a role that owns both tables', unpublished, table_name, slot);
    END IF;
END $$;

-- Adds the children that a slot's publication lacks, with the rights of the role that ran init. It trusts no argument:
-- it adds only children of a table that is published already, and only where nothing but inserts are, since publishing
-- updates can make them fail.
CREATE FUNCTION outbox.publish_children(slot text) RETURNS SETOF regclass
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    child regclass;
BEGIN
    FOR child IN
        SELECT DISTINCT m.member
        FROM outbox.slots s
        JOIN pg_publication p ON p.pubname = s.slot::name
        JOIN pg_publication_rel r ON r.prpubid = p.oid AND r.prrelid = s.outbox_table
        CROSS JOIN outbox.members(s.outbox_table) m
        JOIN pg_class c ON c.oid = m.member
        WHERE s.slot = $1 AND s.source = 'pgoutput' AND has_table_privilege(session_user, 'outbox.slots', 'UPDATE')
          AND NOT (p.pubupdate OR p.pubdelete OR p.pubtruncate) AND r.prqual IS NULL AND r.prattrs IS NULL
          AND c.relkind = 'r' AND c.relpersistence = 'p' AND NOT c.relispartition
          AND NOT EXISTS (SELECT FROM pg_publication_rel WHERE prpubid = p.oid AND prrelid = c.oid)
    LOOP
        EXECUTE format('ALTER PUBLICATION %I ADD TABLE ONLY %s', $1, child);
        RETURN NEXT child;
    END LOOP;
END $$;

-- As the shipper expands --topic: in one pass, and a NULL leaves its placeholder standing.
CREATE FUNCTION outbox.expand_topic(template text, aggregate_type text, event_type text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN format(replace(replace($1, '{aggregate_type}', '%1$s'), '{event_type}', '%2$s'),
              coalesce($2, '{aggregate_type}'), coalesce($3, '{event_type}'));

-- Stores a slot's topic, key and headers, and returns how many unresolved dead letters have followed them. A row whose
-- topic is not the one that the old template gives it was set by an operator, and keeps it.
CREATE FUNCTION outbox.set_destination(slot text, destination jsonb) RETURNS bigint
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    former jsonb;
    moved  bigint := 0;
BEGIN
    SELECT s.destination INTO former FROM outbox.slots s WHERE s.slot = $1 FOR NO KEY UPDATE;
    UPDATE outbox.slots s SET destination = $2 WHERE s.slot = $1 AND s.destination IS DISTINCT FROM $2;
    IF former ->> 'topic' <> $2 ->> 'topic' THEN
        UPDATE public.outbox_dlq d SET topic = outbox.expand_topic($2 ->> 'topic', d.aggregate_type, d.event_type)
        WHERE d.slot = $1 AND d.resolved_at IS NULL
          AND d.topic = outbox.expand_topic(former ->> 'topic', d.aggregate_type, d.event_type);
        GET DIAGNOSTICS moved = ROW_COUNT;
    END IF;
    IF former ->> 'key' IS DISTINCT FROM $2 ->> 'key' THEN
        UPDATE public.outbox_dlq d SET key = NULL WHERE d.slot = $1 AND d.resolved_at IS NULL AND d.key IS NOT NULL;
    END IF;
    RETURN moved;
END $$;

-- What the catalog and the statistics show of the rows that have left a table. `statistics` changes when the counters
-- start afresh. `missing` counts rows that were inserted, not deleted, and are not there: a new file with more of those
-- is a TRUNCATE, and one without is a rewrite. Partitions that upkeep is retiring are left out.
CREATE FUNCTION outbox.sample_removals(outbox_table regclass) RETURNS jsonb
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT jsonb_build_object(
        'at', now(),
        'home', outbox.home(),
        'statistics', concat_ws('/', left(pg_walfile_name(pg_current_wal_lsn()), 8),
            (SELECT extract(epoch FROM stats_reset) FROM pg_stat_archiver),
            (SELECT extract(epoch FROM pg_stat_get_db_stat_reset_time(oid)) FROM pg_database
             WHERE datname = current_database())),
        'inserted', coalesce(sum(inserted) > 0, false),
        'members', coalesce(jsonb_object_agg(c.oid, jsonb_build_object(
            'file', c.relfilenode, 'deleted', deleted,
            'missing', inserted - deleted - pg_stat_get_live_tuples(c.oid))), '{}'))
    FROM outbox.members($1) m JOIN pg_class c ON c.oid = m.member,
         pg_stat_get_tuples_inserted(c.oid) inserted, pg_stat_get_tuples_deleted(c.oid) deleted
    WHERE c.relkind = 'r' AND c.oid NOT IN (SELECT partition FROM outbox.retiring)
$$;

-- Whether something other than upkeep is in the habit of removing rows. A monthly job counts.
CREATE FUNCTION outbox.removes_rows(s outbox.slots) RETURNS boolean
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT coalesce(s.removed_at > now() - interval '35 days', false)
$$;

-- The slot's row once a new sample has been compared with its last one.
CREATE FUNCTION outbox.with_removals(s outbox.slots) RETURNS outbox.slots
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    outbox_table regclass := coalesce(to_regclass(s.table_name), s.outbox_table);
    sample       jsonb := outbox.sample_removals(outbox_table);
    former       jsonb := coalesce(s.removal_sample, sample || '{"members": {}, "inserted": false}');
    members      jsonb := CASE WHEN former -> 'home' = sample -> 'home' THEN former -> 'members' ELSE '{}' END;
    managed      boolean := outbox_table IN (SELECT t.outbox_table FROM outbox.managed_tables t);
    forgotten    boolean := former -> 'statistics' <> sample -> 'statistics' OR former -> 'home' <> sample -> 'home'
                            OR NOT current_setting('track_counts')::boolean;
    deleted      bigint;
    truncated    boolean;
    removal      text;
BEGIN
    SELECT coalesce(sum(greatest((n.value -> 'deleted')::bigint
                                 - CASE WHEN forgotten THEN 0 ELSE coalesce((o -> 'deleted')::bigint, 0) END, 0)), 0),
           bool_or(n.value -> 'file' <> o -> 'file' AND (forgotten OR n.value -> 'missing' > o -> 'missing'))
    INTO deleted, truncated
    FROM jsonb_each(sample -> 'members') n, jsonb_extract_path(members, n.key) o;
    removal := CASE
        WHEN deleted > s.pruned_rows THEN format('rows were deleted from %s', s.table_name)
        WHEN truncated THEN format('%s or a part of it was truncated', s.table_name)
        WHEN NOT sample -> 'members' ?& ARRAY(SELECT jsonb_object_keys(members))
            THEN format('%s or a part of it was dropped or detached', s.table_name)
        END;
    IF removal IS NOT NULL THEN
        s.doubt := removal;
        s.doubted_at := now();
        s.removed_at := now();
    ELSIF forgotten AND (outbox.removes_rows(s) OR NOT (managed OR (former -> 'inserted')::boolean)) THEN
        s.doubt := format('the statistics that would show deletions from %s are lost', s.table_name);
        s.doubted_at := now();
    END IF;

    -- Inserts alone do not renew the sample, or each look would be a write.
    IF s.removal_sample IS NULL OR removal IS NOT NULL OR deleted > 0 OR forgotten
        OR NOT members ?& ARRAY(SELECT jsonb_object_keys(sample -> 'members'))
        OR (NOT managed AND sample -> 'inserted' > former -> 'inserted')
        OR (sample -> 'members' <> members AND (former ->> 'at')::timestamptz < now() - interval '5 minutes')
    THEN
        s.removal_sample := sample || jsonb_build_object('inserted', greatest(sample -> 'inserted', former -> 'inserted'));
        s.pruned_rows := CASE WHEN forgotten THEN 0 ELSE greatest(s.pruned_rows - deleted, 0) END;
    END IF;
    RETURN s;
END $$;

CREATE FUNCTION outbox.is_undecodable(s outbox.slots) RETURNS boolean
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT s.decoding_errors >= 3 AND s.decoding_error_position = s.position AND NOT s.recovering
$$;

-- Why the next leader must replace the replication slot and scan the table; NULL if it need not.
CREATE FUNCTION outbox.need_for_recovery(s outbox.slots) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT coalesce(outbox.slot_loss(s.slot), CASE
        WHEN s.source = 'poll' THEN NULL
        WHEN s.recovering THEN 'the rows that the table had are still to be sent'
        WHEN s.coverage IS DISTINCT FROM (outbox.coverage(s.table_name, s.source, s.slot)).fingerprint
            THEN 'its table was renamed, unlogged or unpublished for a time'
        WHEN outbox.is_undecodable(s) THEN 'PostgreSQL cannot decode it: ' || s.decoding_error
        END)
$$;

-- A recovery can send only the rows that the table still has. An event is lost if its row was removed, and it fell into
-- a gap: a span of time for which no replication slot has the WAL. Removals leave no trace but in the statistics, so:
--
--  * Each change there that upkeep does not account for sets `doubt` and `doubted_at`; and `removed_at`, unless it is
--    only the loss of the counters. That is a doubt too, except on a table that upkeep manages or that is known to
--    keep its rows.
--  * A gap opens at the time up to which everything was settled, and closes when there is a new slot. Counters arrive
--    up to 10 s late, so it is watched a little longer.
--  * A doubt that arose after a gap opened is a possible loss, which stands until it is acknowledged.
--
-- This returns the slot's row with all that brought up to date, and writes nothing.
CREATE FUNCTION outbox.reviewed(s outbox.slots) RETURNS outbox.slots
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    lateness CONSTANT interval := '15 seconds';
BEGIN
    IF s.source = 'poll' THEN
        RETURN s;
    END IF;
    s := outbox.with_removals(s);
    IF EXISTS (SELECT FROM outbox.valid_slot(s.slot) v WHERE v.confirmed <= s.position OR v.active OR s.recovering) THEN
        IF s.gap_from IS NOT NULL AND (NOT s.recovering OR s.replaced_at >= s.gap_from) THEN
            s.gap_until := coalesce(s.gap_until, now());
        END IF;
    ELSIF s.position <> '0/0' OR s.epoch > 0 THEN
        s.gap_from := coalesce(s.gap_from, greatest(s.settled_at, s.acknowledged_at), '-infinity');
        s.gap_until := NULL;
    END IF;
    IF s.doubted_at > s.gap_from AND s.doubted_at <= coalesce(s.gap_until + lateness, 'infinity') THEN
        s.loss_cause := s.doubt;
        s.loss_from := least(s.loss_from, s.gap_from);
        s.loss_until := greatest(s.loss_until, least(s.doubted_at, s.gap_until));
    END IF;
    IF s.gap_until < now() - lateness THEN
        s.gap_from := NULL;
        s.gap_until := NULL;
    END IF;
    IF s.may_replace AND outbox.need_for_recovery(s) IS NULL THEN
        s.may_replace := false;
    END IF;
    RETURN s;
END $$;

-- Stores what outbox.reviewed finds. Anyone may, leader or not: it is worked out under the row's lock.
CREATE FUNCTION outbox.review(slot text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    former outbox.slots;
    r      outbox.slots;
BEGIN
    SELECT * INTO former FROM outbox.slots s WHERE s.slot = $1;
    IF NOT FOUND OR outbox.reviewed(former) IS NOT DISTINCT FROM former THEN
        RETURN;
    END IF;
    SELECT * INTO former FROM outbox.slots s WHERE s.slot = $1 FOR NO KEY UPDATE;
    r := outbox.reviewed(former);
    UPDATE outbox.slots s
    SET removal_sample = r.removal_sample, pruned_rows = r.pruned_rows, removed_at = r.removed_at, doubt = r.doubt,
        doubted_at = r.doubted_at, gap_from = r.gap_from, gap_until = r.gap_until, loss_cause = r.loss_cause,
        loss_from = r.loss_from, loss_until = r.loss_until, may_replace = r.may_replace
    WHERE s.slot = $1;
END $$;

-- Upkeep removes only rows that every slot has settled. These two keep that from raising a doubt.
CREATE FUNCTION outbox.note_pruned(outbox_table regclass, pruned bigint) RETURNS bigint
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    UPDATE outbox.slots s SET pruned_rows = s.pruned_rows + $2 WHERE s.outbox_table = $1 AND s.source <> 'poll' AND $2 > 0;
    SELECT $2;
$$;

CREATE FUNCTION outbox.note_retiring() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF TG_RELID <> 'outbox.retiring'::regclass THEN
        RAISE 'outbox.note_retiring is for outbox.retiring alone';
    END IF;
    PERFORM outbox.review(s.slot) FROM outbox.slots s WHERE s.outbox_table = NEW.outbox_table;
    UPDATE outbox.slots s SET removal_sample = s.removal_sample #- ARRAY['members', NEW.partition::oid::text]
    WHERE s.outbox_table = NEW.outbox_table AND s.source <> 'poll';
    RETURN NEW;
END $$;

CREATE TRIGGER note BEFORE INSERT ON outbox.retiring FOR EACH ROW EXECUTE FUNCTION outbox.note_retiring();
REVOKE EXECUTE ON FUNCTION outbox.note_retiring FROM PUBLIC;

-- Why replacing the replication slot could destroy the only copy of an event; NULL if it could not. Takes a reviewed row.
CREATE FUNCTION outbox.risk_of_replacing(s outbox.slots) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT s.doubt FROM outbox.valid_slot(s.slot)
    WHERE NOT s.may_replace
      AND (s.doubted_at > coalesce(greatest(s.settled_at, s.acknowledged_at, s.replaced_at), '-infinity')
           OR outbox.is_undecodable(s) AND outbox.removes_rows(s))
$$;

-- What an operator must decide before the slot ships again; NULL if nothing. Takes a reviewed row.
CREATE FUNCTION outbox.question(s outbox.slots) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT CASE WHEN s.home <> outbox.home() THEN
        format('this database was restored from a dump or upgraded, so slot "%s" cannot tell which rows of %s were '
               'delivered; run outbox-shipper init --ship-existing to send them, or outbox-shipper init '
               '--skip-existing to send none', s.slot, s.table_name)
    WHEN s.replaced_in_epoch = s.epoch AND s.recovering AND outbox.is_led(s.slot) THEN
        NULL -- the recovery under way has its new slot
    ELSE
        'slot "' || s.slot || '" must be replaced (' || outbox.need_for_recovery(s) || '), but it may have the only '
        'copy of some events, as ' || outbox.risk_of_replacing(s) || '; to give those up and recover the rest from the '
        'table, run outbox-shipper init --acknowledge-loss'
    END
$$;

-- The leader calls this just before it drops the replication slot. Consent holds for one replacement. Without it
-- the gap reaches a little back, for removals that the statistics do not show yet.
CREATE FUNCTION outbox.begin_replacing(slot text, epoch bigint) RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    question text;
BEGIN
    PERFORM FROM outbox.slots s WHERE s.slot = $1 FOR NO KEY UPDATE;
    PERFORM outbox.fence($1, $2), outbox.review($1);
    SELECT outbox.question(s) INTO question FROM outbox.slots s WHERE s.slot = $1;
    UPDATE outbox.slots s
    SET gap_from = CASE WHEN s.may_replace THEN now() ELSE coalesce(s.gap_from, greatest(
            now() - interval '15 seconds', s.settled_at, s.acknowledged_at, s.replaced_at)) END,
        gap_until = NULL, replaced_at = now(), replaced_in_epoch = s.epoch, may_replace = false
    WHERE s.slot = $1 AND question IS NULL;
    RETURN question;
END $$;

-- Clears a report of possible loss, and consents to a replacement that waits for it. Says which of these there were.
CREATE FUNCTION outbox.acknowledge_loss(slot text, OUT reported boolean, OUT given_up boolean)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM outbox.review($1);
    SELECT s.loss_cause IS NOT NULL, s.home = outbox.home() AND outbox.question(s) IS NOT NULL INTO reported, given_up
    FROM outbox.slots s WHERE s.slot = $1 FOR NO KEY UPDATE;
    UPDATE outbox.slots s
    SET loss_cause = NULL, loss_from = NULL, loss_until = NULL, acknowledged_at = now(), gap_until = NULL,
        gap_from = CASE WHEN s.gap_from IS NOT NULL AND s.gap_until IS NULL THEN now() END,
        may_replace = s.may_replace OR given_up
    WHERE s.slot = $1 AND (reported OR given_up);
END $$;

-- When inserts will start to fail for want of a partition: NULL if never, now if they already do.
CREATE OR REPLACE FUNCTION outbox.partitions_end(outbox_table regclass) RETURNS timestamptz
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT upper(coalesce((SELECT covered FROM unnest(spans) covered WHERE covered @> now()), tstzrange(NULL, now())))
    FROM (SELECT range_agg(span) FROM outbox.partitions($1)) AS aggregated (spans)
    WHERE spans IS NOT NULL
       OR EXISTS (SELECT FROM pg_partitioned_table WHERE partrelid = $1)
          AND NOT EXISTS (SELECT FROM pg_inherits WHERE inhparent = $1)
$$;

-- The object that `status --json` prints.
CREATE FUNCTION outbox.health(slot text) RETURNS json
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET TimeZone = 'UTC' AS $$
    SELECT json_build_object(
        'slot', s.slot, 'source', s.source, 'table', s.table_name,
        'running', running,
        'trouble', coalesce((outbox.coverage(s.table_name, s.source, s.slot)).problem, outbox.question(s),
                            CASE WHEN running THEN s.trouble END),
        'slot_lost', outbox.slot_loss(s.slot), 'recovering', s.recovering,
        'decoding_error', CASE WHEN s.decoding_error_position = s.position THEN s.decoding_error END,
        'possible_loss', CASE WHEN s.loss_cause IS NOT NULL THEN json_build_object(
            'from', to_char(nullif(s.loss_from, '-infinity'), 'YYYY-MM-DD"T"HH24:MI:SS"Z"'),
            'until', to_char(s.loss_until + interval '1 second', 'YYYY-MM-DD"T"HH24:MI:SS"Z"'),
            'cause', s.loss_cause) END,
        'lag_bytes', CASE WHEN s.source <> 'poll' AND NOT s.recovering THEN greatest(wal.lsn - s.position, 0) END,
        'lag_seconds', CASE WHEN running AND NOT s.recovering AND (r.active OR s.source = 'poll')
                            THEN coalesce(round(extract(epoch FROM now() - s.waiting_since)), 0) END,
        'wal_held_bytes', wal.lsn - r.restart_lsn,
        'wal_headroom_bytes', r.safe_wal_size,
        'wal_bytes_per_second', round(wal.rate),
        'seconds_until_wal_limit', round(greatest(r.safe_wal_size, 0 * r.safe_wal_size) / nullif(wal.rate, 0)),
        'dead_letters', (SELECT json_build_object('failed', count(*) FILTER (WHERE d.state = 'failed'),
                                                  'held', count(*) FILTER (WHERE d.state = 'held'),
                                                  'retrying', count(*) FILTER (WHERE d.state = 'retrying'))
                         FROM public.outbox_dlq d WHERE d.slot = s.slot AND d.resolved_at IS NULL),
        'partition_days_ahead',
            floor(extract(epoch FROM outbox.partitions_end(to_regclass(s.table_name)) - now()) / 86400))
    FROM outbox.slots stored
    CROSS JOIN outbox.reviewed(stored) s
    CROSS JOIN outbox.is_led(s.slot) running
    LEFT JOIN pg_replication_slots r ON r.slot_name = s.slot::name AND s.source <> 'poll',
    LATERAL (SELECT lsn, greatest(lsn - s.older_wal, 0) / greatest(extract(epoch FROM now() - s.older_wal_at), 1) AS rate
             FROM pg_current_wal_lsn() lsn) wal
    WHERE stored.slot = $1
$$;

INSERT INTO outbox.migrations (version) VALUES (8);
