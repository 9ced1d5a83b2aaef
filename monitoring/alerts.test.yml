# Each case lists every alert that fires, so it also shows that the others stay silent.
rule_files: [alerts.yml]

tests:
  - name: a busy, healthy pool raises nothing
    interval: 1m
    input_series:
      - series: 'poolwarden_waiting{job="web",pool="shop"}'
        values: 0 3 0 5 0 0x40
      - series: 'poolwarden_connections{job="web",pool="shop",state="idle"}'
        values: 4 0 2 0 1 3x40
      - series: 'poolwarden_connections_max{job="web",pool="shop"}'
        values: 10x45
      - series: 'poolwarden_hold_seconds_sum{job="web",pool="shop",lane="default"}'
        values: 0+420x45
      - series: 'poolwarden_timeouts_total{job="web",pool="shop",lane="default",cause="leak"}'
        values: 7x45
      - series: 'poolwarden_leaks_total{job="web",pool="shop"}'
        values: 2x45
      - series: 'poolwarden_connect_failures_total{job="web",pool="shop"}'
        values: 0 0 3x43
      - series: 'poolwarden_connections_closed_total{job="web",pool="shop",reason="lost"}'
        values: 0 0 10x43
      - series: 'poolwarden_connections_closed_total{job="web",pool="shop",reason="lifetime"}'
        values: 0+1x45
      - series: 'poolwarden_wait_seconds_bucket{job="web",pool="shop",lane="default",le="0.25"}'
        values: 0+999x45
      - series: 'poolwarden_wait_seconds_bucket{job="web",pool="shop",lane="default",le="+Inf"}'
        values: 0+1000x45
    promql_expr_test:
      - expr: &firing count by (alertname, pool, lane, cause) (ALERTS{alertstate="firing"})
        eval_time: 3m
        exp_samples: []
      - expr: *firing
        eval_time: 5m
        exp_samples: []
      - expr: *firing
        eval_time: 40m
        exp_samples: []

  - name: the first timeout names its cause
    interval: 1m
    input_series:
      - series: 'poolwarden_timeouts_total{job="web",pool="shop",lane="default",cause="held_idle"}'
        values: 0 0 0 1x15
      - series: 'poolwarden_timeouts_total{job="web",pool="shop",lane="default",cause="leak"}'
        values: 0x18
    promql_expr_test:
      - expr: *firing
        eval_time: 2m
        exp_samples: []
      - expr: *firing
        eval_time: 3m
        exp_samples:
          - {labels: '{alertname="PoolTimeouts",pool="shop",cause="held_idle"}', value: 1}
      - expr: *firing
        eval_time: 12m
        exp_samples: []

  - name: waiters and nothing idle
    interval: 1m
    input_series:
      - series: 'poolwarden_waiting{job="web",pool="shop"}'
        values: 0 9 9 9 0
      - series: 'poolwarden_connections{job="web",pool="shop",state="idle"}'
        values: 2 0 0 0 2
      - series: 'poolwarden_detaches_total{job="web",pool="shop"}'
        values: 5x4
    promql_expr_test:
      - expr: *firing
        eval_time: 1m
        exp_samples: []
      - expr: *firing
        eval_time: 2m
        exp_samples:
          - {labels: '{alertname="PoolExhausted",pool="shop"}', value: 1}
      - expr: *firing
        eval_time: 4m
        exp_samples: []

  - name: two lanes together keep nine of ten in use
    interval: 1m
    input_series:
      - series: 'poolwarden_connections_max{job="web",pool="shop"}'
        values: 10x20
      - series: 'poolwarden_hold_seconds_sum{job="web",pool="shop",lane="api"}'
        values: 0+270x20
      - series: 'poolwarden_hold_seconds_sum{job="web",pool="shop",lane="batch"}'
        values: 0+270x20
    promql_expr_test:
      - expr: *firing
        eval_time: 9m
        exp_samples: []
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="PoolNearlyFull",pool="shop"}', value: 1}

  - name: a full pool that multiplexes raises nothing
    interval: 1m
    input_series:
      - series: 'poolwarden_waiting{job="web",pool="shop"}'
        values: 2x20
      - series: 'poolwarden_connections{job="web",pool="shop",state="idle"}'
        values: 0x20
      - series: 'poolwarden_connections_max{job="web",pool="shop"}'
        values: 10x20
      - series: 'poolwarden_hold_seconds_sum{job="web",pool="shop",lane="default"}'
        values: 0+590x20
      - series: 'poolwarden_detaches_total{job="web",pool="shop"}'
        values: 0+900x20
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples: []

  - name: one reattachment in ten waits long
    interval: 1m
    input_series:
      - series: 'poolwarden_reattach_wait_seconds_bucket{job="web",pool="shop",lane="default",le="0.25"}'
        values: 0+90x20
      - series: 'poolwarden_reattach_wait_seconds_bucket{job="web",pool="shop",lane="default",le="1.0"}'
        values: 0+100x20
      - series: 'poolwarden_reattach_wait_seconds_bucket{job="web",pool="shop",lane="default",le="+Inf"}'
        values: 0+100x20
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="PoolSlowReattach",pool="shop",lane="default"}', value: 1}

  - name: one checkout in ten waits long
    interval: 1m
    input_series:
      - series: 'poolwarden_wait_seconds_bucket{job="web",pool="shop",lane="default",le="0.25"}'
        values: 0+90x20
      - series: 'poolwarden_wait_seconds_bucket{job="web",pool="shop",lane="default",le="1.0"}'
        values: 0+100x20
      - series: 'poolwarden_wait_seconds_bucket{job="web",pool="shop",lane="default",le="+Inf"}'
        values: 0+100x20
    promql_expr_test:
      - expr: *firing
        eval_time: 9m
        exp_samples: []
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="PoolSlowCheckouts",pool="shop",lane="default"}', value: 1}

  - name: one leak
    interval: 1m
    input_series:
      - series: 'poolwarden_leaks_total{job="web",pool="shop"}'
        values: 0 0 1x25
    promql_expr_test:
      - expr: *firing
        eval_time: 1m
        exp_samples: []
      - expr: *firing
        eval_time: 3m
        exp_samples:
          - {labels: '{alertname="PoolLeak",pool="shop"}', value: 1}
      - expr: *firing
        eval_time: 20m
        exp_samples: []

  - name: connecting keeps failing
    interval: 1m
    input_series:
      - series: 'poolwarden_connect_failures_total{job="web",pool="shop"}'
        values: 0+30x10
    promql_expr_test:
      - expr: *firing
        eval_time: 2m
        exp_samples: []
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="PoolCannotConnect",pool="shop"}', value: 1}

  - name: connections are cut again and again
    interval: 1m
    input_series:
      - series: 'poolwarden_connections_closed_total{job="web",pool="shop",reason="lost"}'
        values: 0+1x40
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples: []
      - expr: *firing
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="PoolLosingConnections",pool="shop"}', value: 1}

  - name: the process is stalled
    interval: 1m
    input_series:
      - series: 'poolwarden_lag_seconds_bucket{job="web",pool="shop",le="0.1"}'
        values: 0+60x20
      - series: 'poolwarden_lag_seconds_bucket{job="web",pool="shop",le="0.5"}'
        values: 0+120x20
      - series: 'poolwarden_lag_seconds_bucket{job="web",pool="shop",le="+Inf"}'
        values: 0+120x20
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples: []
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="PoolProcessStalled",pool="shop"}', value: 1}
