# Alert rules for Prometheus. They expect the scrape job to be called "consolidator".
groups:
  - name: consolidator
    rules:
      - alert: ConsolidatorRestoreFailed
        expr: increase(consolidator_restore_failures_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: A job may have been left paused. See `journalctl -u consolidator`.
      - alert: ConsolidatorPauseTooLong
        expr: >
          consolidator_group_longest_pause_seconds > ignoring (group) group_left consolidator_max_pause_seconds
          and delta(consolidator_group_longest_pause_seconds[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: A group was paused for longer than max_pause.
      - alert: ConsolidatorDown
        expr: up{job="consolidator"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The daemon does not answer, so jobs run under plain Linux.
      - alert: ConsolidatorNoGuardian
        expr: consolidator_guardian_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The guardian cannot start, so nothing is paused.
      - alert: ConsolidatorConfigRefused
        expr: consolidator_config_refused == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The old config is in force, and a restart may fail. Run `consolidator check-config`.
      - alert: ConsolidatorGroupUnpausable
        expr: avg_over_time(consolidator_group_unpausable[15m]) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A group cannot be paused. `consolidator status` says why.
      - alert: ConsolidatorSlowerThanLinux
        expr: consolidator_gain_ratio < 0.95
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Taking turns is slower than plain Linux, as only objective = "efficiency" allows.
      - alert: ConsolidatorOverheadHigh
        expr: sum without (role) (rate(consolidator_cpu_seconds_total[10m])) > 0.1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The daemon uses over a tenth of a CPU.

      - alert: ConsolidatorIsolationLost
        expr: consolidator_isolation_lost == 1
        labels: {severity: critical}
        annotations:
          summary: A secure group has run beside another tenant. `consolidator status` says why.

      - alert: ConsolidatorSuspect
        expr: consolidator_group_suspect == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.group }} is suspected of using a cache side channel."

      - alert: ConsolidatorLatencyUnread
        expr: consolidator_group_slo_stale == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The latency of {{ $labels.group }} cannot be read, so batch work is being held back."
