# Prometheus alert rules for the series of `oxccl metrics`.
groups:
  - name: oxccl
    rules:
      - alert: OxcclSlowRank
        expr: oxccl_slow_rank_cost_ratio > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            Job rank {{ $labels.job_rank }} (pid {{ $labels.pid }} on {{ $labels.instance }}) comes
            late, which costs {{ $value | humanizePercentage }} of the time
      - alert: OxcclSlowLink
        expr: oxccl_slow_link_cost_ratio > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            The link from {{ $labels.port }} on {{ $labels.instance }} to {{ $labels.peer_port }} on
            {{ $labels.peer_host }} is slow, which costs {{ $value | humanizePercentage }} of the time
      - alert: OxcclRankStuck
        expr: oxccl_rank_waiting_seconds > 300
        labels: {severity: critical}
        annotations:
          summary: >-
            Job rank {{ $labels.job_rank }} on {{ $labels.instance }} has waited
            {{ $value | humanizeDuration }}; `oxccl status` there says for whom
      - alert: OxcclRankFailed
        expr: oxccl_rank_failed > 0
        labels: {severity: critical}
        annotations:
          summary: >-
            Job rank {{ $labels.job_rank }} on {{ $labels.instance }} has failed in communicator
            {{ $labels.communicator }}; its log names the cause
      - alert: OxcclProcessSilent
        expr: oxccl_silent_processes > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} processes on {{ $labels.instance }} do not answer"
      - alert: OxcclFailover
        expr: increase(oxccl_port_failovers_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            Traffic of {{ $labels.port }} on {{ $labels.instance }} has lost a rail; the log of pid
            {{ $labels.pid }} names the link
