# Prometheus alert rules for poolwarden. Check a change with: promtool test rules alerts.test.yml
groups:
  - name: poolwarden
    rules:
      - alert: PoolTimeouts
        expr: sum by (job, pool, cause) (increase(poolwarden_timeouts_total[5m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "Checkouts from {{ $labels.pool }} are failing: {{ $labels.cause }}"
          description: The application's log has the diagnosis, with the call site and the fix.

      - alert: PoolExhausted
        # A pool that multiplexes is full by design. The alerts on its waits and timeouts still apply.
        expr: |
          poolwarden_waiting > 0 and ignoring (state) poolwarden_connections{state="idle"} == 0
          unless rate(poolwarden_detaches_total[2m]) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pool }} has had waiters and nothing idle for a minute"
          description: The application's log has the diagnosis. Read it before you raise max_size.

      - alert: PoolNearlyFull
        # Time held a second is the average in use, which a sample of the gauge is not.
        expr: |
          sum without (lane) (rate(poolwarden_hold_seconds_sum[5m])) / poolwarden_connections_max > 0.8
          unless rate(poolwarden_detaches_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pool }} is over 80% in use on average"
          description: A small rise in load or in hold time will make checkouts wait.

      - alert: PoolSlowCheckouts
        expr: |
          histogram_quantile(0.99, sum by (job, pool, lane, le) (rate(poolwarden_wait_seconds_bucket[5m]))) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 1% of checkouts from {{ $labels.pool }}, lane {{ $labels.lane }}, wait 250 ms"
          description: Compare the hold time with that of a quiet day.

      - alert: PoolSlowReattach
        expr: |
          histogram_quantile(0.99, sum by (job, pool, lane, le) (rate(poolwarden_reattach_wait_seconds_bucket[5m]))) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 1% of detached checkouts of {{ $labels.pool }}, lane {{ $labels.lane }}, wait 250 ms to reattach"
          description: Pinned holders or slow statements occupy the pool. Run `poolwarden watch`.

      - alert: PoolProcessStalled
        expr: |
          histogram_quantile(0.95, rate(poolwarden_lag_seconds_bucket[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The process of {{ $labels.pool }} is often stalled for over 100 ms"
          description: Look for a blocking call on the event loop, a CPU-bound thread or a CPU limit.

      - alert: PoolLeak
        expr: sum by (job, pool) (increase(poolwarden_leaks_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "A connection of {{ $labels.pool }} was dropped, or held past leak_threshold"
          description: The application's log has the line that took it.

      - alert: PoolCannotConnect
        expr: sum by (job, pool) (rate(poolwarden_connect_failures_total[2m])) > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pool }} keeps failing to open connections"
          description: The server is down, full or refusing the login. Run `poolwarden doctor`.

      - alert: PoolLosingConnections
        expr: sum by (job, pool) (rate(poolwarden_connections_closed_total{reason="lost"}[10m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pool }} keeps losing connections"
          description: Look for a load balancer or firewall whose idle limit is below keepalive.
