# Prometheus alert rules. Each is judged for one router at a time.
groups:
  - name: twinpool
    rules:
      - alert: TwinpoolRouterDown
        # The second half picks out routers, whatever their job is called.
        expr: up == 0 and on (job, instance) max_over_time(twinpool_open_requests[1h])
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The router at {{ $labels.instance }} cannot be scraped."

      - alert: TwinpoolNoReadyRank
        expr: sum by (job, instance) (twinpool_rank_state{state="ready"}) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No rank of {{ $labels.instance }} can take a request."

      - alert: TwinpoolRankDead
        expr: twinpool_rank_state{state="dead"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} rank {{ $labels.dp_rank }} has not come back."

      - alert: TwinpoolRequestsFailing
        expr: |
          sum by (job, instance) (rate(twinpool_requests_total{outcome="failed"}[5m]))
            / sum by (job, instance) (rate(twinpool_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail. The log has their ids."

      - alert: TwinpoolRequestsRefused
        expr: |
          sum by (job, instance) (rate(twinpool_requests_total{outcome="refused"}[5m]))
            / sum by (job, instance) (rate(twinpool_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests get 429 or 503. Add workers."

      - alert: TwinpoolTargetMissed
        expr: |
          sum by (job, instance, target) (rate(twinpool_target_results_total{result="missed"}[5m]))
            / sum by (job, instance, target) (rate(twinpool_target_results_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests miss the {{ $labels.target }} target."

      - alert: TwinpoolKvNearlyFull
        expr: |
          sum without (state) (twinpool_rank_kv_pages{state="held"})
            / sum without (state) (twinpool_rank_kv_pages) > 0.95
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests hold nearly all KV pages of {{ $labels.worker }} rank {{ $labels.dp_rank }}."

      - alert: TwinpoolKeepsRecovering
        expr: increase(twinpool_recoveries_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Requests keep being interrupted. A worker or a link between two is unsteady."
