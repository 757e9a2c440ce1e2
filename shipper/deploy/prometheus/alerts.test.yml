# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a healthy leader and its standby raise nothing
    interval: 1m
    input_series:
      - &leader {series: 'outbox_leader{slot="s", instance="a"}', values: 1x120}
      - {series: 'outbox_leader{slot="s", instance="b"}', values: 0x120}
      - {series: 'outbox_dead_letters{slot="s", instance="a", state="failed"}', values: 0x120}
      - {series: 'outbox_stream_stalled{slot="s", instance="a"}', values: 0x120}
      - {series: 'outbox_slot_wal_held_bytes{slot="s", instance="a"}', values: 70x120}
      - {series: 'outbox_slot_wal_headroom_bytes{slot="s", instance="a"}', values: 30x120}
      - {series: 'outbox_slot_lost{slot="s", instance="a"}', values: 0x120}
      - {series: 'outbox_slot_recoveries_total{slot="s", instance="a"}', values: 0x120}
      - {series: 'outbox_delivery_latency_seconds_bucket{slot="s", instance="a", le="0.5"}', values: 0+995x120}
      - {series: 'outbox_delivery_latency_seconds_count{slot="s", instance="a"}', values: 0+1000x120}
      - {series: 'outbox_partitions_ahead{slot="s", instance="a"}', values: 7x120}
      - {series: 'outbox_upkeep_failing{slot="s", instance="a"}', values: 1x60 0x59}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[2h])', eval_time: 2h, exp_samples: []}

  - name: the P1 fires at once, lasts through a restart, and clears when a new leader reports none
    interval: 1m
    input_series:
      - {series: 'outbox_dead_letters{slot="s", instance="a", state="failed"}', values: 0 1 1 stale}
      - {series: 'outbox_dead_letters{slot="s", instance="a", state="held"}', values: 0 2 2 stale}
      - {series: 'outbox_dead_letters{slot="s", instance="b", state="failed"}', values: _x20 1 0}
      - {series: 'outbox_dead_letters{slot="s", instance="b", state="held"}', values: _x20 2 0}
    alert_rule_test:
      - {alertname: OutboxDeadLetter, eval_time: 0m}
      - alertname: OutboxDeadLetter
        eval_time: 1m
        exp_alerts: &dead-letter
          - exp_labels: {slot: s, severity: critical, priority: P1}
            exp_annotations:
              summary: Slot s has 3 unresolved dead letters
              runbook_url: docs/runbook.md#outboxdeadletter
      - {alertname: OutboxDeadLetter, eval_time: 15m, exp_alerts: *dead-letter}
      - {alertname: OutboxDeadLetter, eval_time: 20m, exp_alerts: *dead-letter}
      - {alertname: OutboxDeadLetter, eval_time: 21m}

  - name: a takeover is no alert, but standbys alone are, and so are vanished shippers beside another outbox's
    interval: 1m
    input_series:
      - {series: 'outbox_leader{slot="s", instance="a"}', values: 1 stale}
      - {series: 'outbox_leader{slot="s", instance="b"}', values: 0 0 1 1 0 0 1 stale}
      - {series: 'outbox_leader{slot="other", instance="c"}', values: 1x20}
    alert_rule_test:
      - {alertname: OutboxNoActiveShipper, eval_time: 1m}
      - {alertname: OutboxNoActiveShipper, eval_time: 2m}
      - alertname: OutboxNoActiveShipper
        eval_time: 5m
        exp_alerts: &no-shipper
          - exp_labels: {slot: s, severity: critical, priority: P2}
            exp_annotations:
              summary: No shipper is leading slot s
              runbook_url: docs/runbook.md#outboxnoactiveshipper
      - {alertname: OutboxNoActiveShipper, eval_time: 6m}
      - {alertname: OutboxNoActiveShipper, eval_time: 20m, exp_alerts: *no-shipper}

  - name: a shipper that was never scraped
    interval: 1m
    alert_rule_test:
      - alertname: OutboxNoActiveShipper
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, priority: P2}
            exp_annotations:
              summary: No shipper is leading
              runbook_url: docs/runbook.md#outboxnoactiveshipper

  - name: a Kafka outage stalls the stream, fills the slot and loses it
    interval: 1m
    input_series:
      - *leader
      - {series: 'outbox_stream_stalled{slot="s", instance="a"}', values: 0 1x10}
      - {series: 'outbox_slot_wal_held_bytes{slot="s", instance="a"}', values: 0+10x10}
      - {series: 'outbox_slot_wal_headroom_bytes{slot="s", instance="a"}', values: 100-10x10}
      - {series: 'outbox_slot_lost{slot="s", instance="a"}', values: 0x10 1}
    alert_rule_test:
      - {alertname: OutboxStreamStalled, eval_time: 1m}
      - alertname: OutboxStreamStalled
        eval_time: 2m
        exp_alerts:
          - exp_labels: {slot: s, severity: critical, priority: P2}
            exp_annotations:
              summary: Events of slot s are not reaching Kafka
              runbook_url: docs/runbook.md#outboxstreamstalled
      - {alertname: OutboxWalNearLimit, eval_time: 8m}
      - alertname: OutboxWalNearLimit
        eval_time: 9m
        exp_alerts:
          - exp_labels: {slot: s, severity: critical, priority: P2}
            exp_annotations:
              summary: Slot s holds 90% of the WAL that it may
              runbook_url: docs/runbook.md#outboxwalnearlimit
      - {alertname: OutboxSlotLost, eval_time: 10m}
      - alertname: OutboxSlotLost
        eval_time: 11m
        exp_alerts: &slot-lost
          - exp_labels: {slot: s, severity: critical, priority: P2}
            exp_annotations:
              summary: Slot s was lost, and its events are recovered from the table
              runbook_url: docs/runbook.md#outboxslotlost

  - name: a recovery that is over between two scrapes
    interval: 1m
    input_series:
      - {series: 'outbox_slot_lost{slot="s", instance="a"}', values: 0x60}
      - {series: 'outbox_slot_recoveries_total{slot="s", instance="a"}', values: 0x4 1x55}
    alert_rule_test:
      - {alertname: OutboxSlotLost, eval_time: 5m, exp_alerts: *slot-lost}
      - {alertname: OutboxSlotLost, eval_time: 40m}

  - name: a recovery that is over before the first scrape
    interval: 1m
    input_series:
      - {series: 'outbox_slot_recoveries_total{slot="s", instance="a"}', values: 1x60}
    alert_rule_test:
      - {alertname: OutboxSlotLost, eval_time: 0m, exp_alerts: *slot-lost}
      - {alertname: OutboxSlotLost, eval_time: 40m}

  - name: slow delivery, on a busy outbox and not on a quiet one
    interval: 1m
    input_series:
      - {series: 'outbox_delivery_latency_seconds_bucket{slot="s", le="0.5"}', values: 0+985x20}
      - {series: 'outbox_delivery_latency_seconds_count{slot="s"}', values: 0+1000x20}
      - {series: 'outbox_delivery_latency_seconds_bucket{slot="quiet", le="0.5"}', values: 0x20}
      - {series: 'outbox_delivery_latency_seconds_count{slot="quiet"}', values: 5x20}
    alert_rule_test:
      - {alertname: OutboxLatencyHigh, eval_time: 9m}
      - alertname: OutboxLatencyHigh
        eval_time: 15m
        exp_alerts:
          - exp_labels: {slot: s, severity: warning, priority: P3}
            exp_annotations:
              summary: The p99 from commit to Kafka is over 500 ms on slot s
              runbook_url: docs/runbook.md#outboxlatencyhigh

  - name: failing upkeep lets the partitions run out
    interval: 1m
    input_series:
      - {series: 'outbox_upkeep_failing{slot="s"}', values: 1x100}
      - {series: 'outbox_partitions_ahead{slot="s"}', values: 6x100}
    alert_rule_test:
      - alertname: OutboxPartitionsLow
        eval_time: 10m
        exp_alerts:
          - exp_labels: {slot: s, severity: warning, priority: P2}
            exp_annotations:
              summary: The outbox of slot s has partitions for 6 more days
              runbook_url: docs/runbook.md#outboxpartitionslow
      - alertname: OutboxUpkeepFailing
        eval_time: 90m
        exp_alerts:
          - exp_labels: {slot: s, severity: warning, priority: P3}
            exp_annotations:
              summary: Upkeep of the outbox of slot s keeps failing
              runbook_url: docs/runbook.md#outboxupkeepfailing

  - name: a possible loss gives its span, outlasts the shipper, and clears when acknowledged
    interval: 1m
    input_series:
      - {series: 'outbox_possible_loss{slot="s"}', values: 0 1 1 stale _x20 0}
      - {series: 'outbox_possible_loss_time_seconds{slot="s", edge="from"}', values: _ 1800000000 1800000000 stale}
      - {series: 'outbox_possible_loss_time_seconds{slot="s", edge="until"}', values: _ 1800000600 1800000600 stale}
    alert_rule_test:
      - {alertname: OutboxPossibleLoss, eval_time: 0m}
      - alertname: OutboxPossibleLoss
        eval_time: 1m
        exp_alerts: &possible-loss
          - exp_labels: {slot: s, severity: critical, priority: P1}
            exp_annotations:
              summary: >-
                Slot s may have lost events that were committed
                from 2027-01-15 08:00:00 +0000 UTC until 2027-01-15 08:10:00 +0000 UTC
              runbook_url: docs/runbook.md#outboxpossibleloss
      - {alertname: OutboxPossibleLoss, eval_time: 20m, exp_alerts: *possible-loss}
      - {alertname: OutboxPossibleLoss, eval_time: 25m}
