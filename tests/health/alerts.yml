# For `promtool test rules`: each alert fires for the series at fault, and for no other.
rule_files: [../../packaging/monitoring/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'oxccl_slow_rank_cost_ratio{pid="1"}', values: 0.2x20}
      - {series: 'oxccl_slow_rank_cost_ratio{pid="2"}', values: 0 0.2 0x18}
      - {series: 'oxccl_slow_link_cost_ratio{pid="3"}', values: 0.3x20}
      - {series: 'oxccl_rank_waiting_seconds{pid="4"}', values: 0+60x20}
      - {series: 'oxccl_rank_waiting_seconds{pid="2"}', values: 30x20}
      - {series: 'oxccl_rank_failed{pid="5"}', values: 1x20}
      - {series: 'oxccl_rank_failed{pid="2"}', values: 0x20}
      - {series: 'oxccl_port_failovers_total{pid="6"}', values: 0x12 1x8}
      - {series: 'oxccl_port_failovers_total{pid="2"}', values: 4x20}
      - {series: 'oxccl_silent_processes{pid="7"}', values: 1x20}
    promql_expr_test:
      - expr: count by (alertname, pid) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="OxcclSlowRank", pid="1"}', value: 1}
          - {labels: '{alertname="OxcclSlowLink", pid="3"}', value: 1}
          - {labels: '{alertname="OxcclRankStuck", pid="4"}', value: 1}
          - {labels: '{alertname="OxcclRankFailed", pid="5"}', value: 1}
          - {labels: '{alertname="OxcclFailover", pid="6"}', value: 1}
          - {labels: '{alertname="OxcclProcessSilent", pid="7"}', value: 1}
