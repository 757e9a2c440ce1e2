# One outbox is one (job, namespace, slot), whichever replica leads. If two databases share all three, add a label that
# tells them apart to each "by" below. Point runbook_url at your copy of the manual.
groups:
  - name: outbox
    rules:
      # Only the leader reports dead letters. One series per outbox lets the alert keep the last count while no shipper
      # leads, and still clear as soon as a new leader reports none.
      - record: slot:outbox_dead_letters:sum
        expr: max by (job, namespace, slot) (sum without (state) (outbox_dead_letters))

      - record: slot:outbox_leader:max
        expr: max by (job, namespace, slot) (outbox_leader)

      - alert: OutboxDeadLetter
        expr: last_over_time(slot:outbox_dead_letters:sum[6h]) > 0
        labels: {severity: critical, priority: P1}
        annotations:
          summary: "Slot {{ $labels.slot }} has {{ $value }} unresolved dead letters"
          runbook_url: docs/runbook.md#outboxdeadletter

      - record: slot:outbox_possible_loss:max
        expr: max by (job, namespace, slot) (outbox_possible_loss)

      - record: slot:outbox_possible_loss_time_seconds:max
        expr: max by (job, namespace, slot, edge) (outbox_possible_loss_time_seconds)

      - alert: OutboxPossibleLoss
        expr: last_over_time(slot:outbox_possible_loss:max[6h]) > 0
        labels: {severity: critical, priority: P1}
        annotations:
          summary: >-
            Slot {{ $labels.slot }} may have lost events that were committed
            {{- range printf "last_over_time(slot:outbox_possible_loss_time_seconds:max{job=%q, namespace=%q, slot=%q}[6h]) > 0"
            $labels.job $labels.namespace $labels.slot | query | sortByLabel "edge" }}
            {{ .Labels.edge }} {{ .Value | humanizeTimestamp }}{{ end }}
          runbook_url: docs/runbook.md#outboxpossibleloss

      - alert: OutboxNoActiveShipper
        expr: |
          max_over_time(slot:outbox_leader:max[6h]) unless slot:outbox_leader:max == 1
          or absent_over_time(slot:outbox_leader:max[6h])
        for: 1m
        labels: {severity: critical, priority: P2}
        annotations:
          summary: "No shipper is leading{{ with $labels.slot }} slot {{ . }}{{ end }}"
          runbook_url: docs/runbook.md#outboxnoactiveshipper

      - alert: OutboxStreamStalled
        expr: max by (job, namespace, slot) (outbox_stream_stalled) == 1
        for: 1m
        labels: {severity: critical, priority: P2}
        annotations:
          summary: "Events of slot {{ $labels.slot }} are not reaching Kafka"
          runbook_url: docs/runbook.md#outboxstreamstalled

      - alert: OutboxWalNearLimit
        expr: |
          max by (job, namespace, slot) (
            outbox_slot_wal_held_bytes / (outbox_slot_wal_held_bytes + outbox_slot_wal_headroom_bytes)
          ) > 0.75
        for: 1m
        labels: {severity: critical, priority: P2}
        annotations:
          summary: "Slot {{ $labels.slot }} holds {{ $value | humanizePercentage }} of the WAL that it may"
          runbook_url: docs/runbook.md#outboxwalnearlimit

      # A recovery can be over between two scrapes, or before a new shipper's first, so the counter is watched too.
      - alert: OutboxSlotLost
        expr: |
          max by (job, namespace, slot) (outbox_slot_lost) == 1
          or max by (job, namespace, slot) (increase(outbox_slot_recoveries_total[30m])) > 0
          or max by (job, namespace, slot) (
            outbox_slot_recoveries_total unless last_over_time(outbox_slot_recoveries_total[6h] offset 30m)
          ) > 0
        labels: {severity: critical, priority: P2}
        annotations:
          summary: "Slot {{ $labels.slot }} was lost, and its events are recovered from the table"
          runbook_url: docs/runbook.md#outboxslotlost

      # The share of events in the 0.5 bucket is exact, where histogram_quantile would interpolate.
      - alert: OutboxLatencyHigh
        expr: |
          sum by (job, namespace, slot) (rate(outbox_delivery_latency_seconds_bucket{le="0.5"}[5m]))
          / sum by (job, namespace, slot) (rate(outbox_delivery_latency_seconds_count[5m])) < 0.99
        for: 10m
        labels: {severity: warning, priority: P3}
        annotations:
          summary: "The p99 from commit to Kafka is over 500 ms on slot {{ $labels.slot }}"
          runbook_url: docs/runbook.md#outboxlatencyhigh

      - alert: OutboxPartitionsLow
        expr: min by (job, namespace, slot) (outbox_partitions_ahead) < 7
        for: 10m
        labels: {severity: warning, priority: P2}
        annotations:
          summary: "The outbox of slot {{ $labels.slot }} has partitions for {{ $value }} more days"
          runbook_url: docs/runbook.md#outboxpartitionslow

      # A failed pass is repeated within five minutes, and weeks of partitions are in stock.
      - alert: OutboxUpkeepFailing
        expr: max by (job, namespace, slot) (outbox_upkeep_failing) == 1
        for: 90m
        labels: {severity: warning, priority: P3}
        annotations:
          summary: "Upkeep of the outbox of slot {{ $labels.slot }} keeps failing"
          runbook_url: docs/runbook.md#outboxupkeepfailing
