# For `promtool test rules`, on composed series.
rule_files: [../../packaging/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'consolidator_max_pause_seconds', values: '2x40'}
      - {series: 'consolidator_group_longest_pause_seconds{group="a"}', values: '1.8x4 2.5x35'}
      - {series: 'consolidator_group_longest_pause_seconds{group="b"}', values: '1x4 1.8x35'}
      - {series: 'consolidator_restore_failures_total', values: '0x4 1x35'}
    promql_expr_test:
      - {expr: 'count(ALERTS)', eval_time: 3m, exp_samples: []}
      - expr: 'count by (alertname, group) (ALERTS)'
        eval_time: 7m
        exp_samples:
          - {labels: '{alertname="ConsolidatorPauseTooLong", group="a"}', value: 1}
          - {labels: '{alertname="ConsolidatorRestoreFailed"}', value: 1}
      - {expr: 'count(ALERTS)', eval_time: 30m, exp_samples: []}
