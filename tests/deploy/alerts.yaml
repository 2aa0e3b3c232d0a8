# For `promtool test rules`. Each alert is quiet at first, and fires later.
rule_files: [rules.yaml]
tests:
  # A router reports for 10 minutes, and after that only another fleet's.
  - interval: 1m
    input_series:
      - series: segue_nats_connected{namespace="llm",fleet="segue",component="router",pod="a"}
        values: 1x10 stale
      - series: segue_nats_connected{namespace="llm",fleet="other",component="router",pod="a"}
        values: 1x30
    alert_rule_test:
      - {alertname: SegueNoRouter, eval_time: 15m}
    promql_expr_test:
      - expr: ALERTS{alertname="SegueNoRouter",alertstate="firing"}
        eval_time: 17m
        exp_samples:
          - value: 1
            labels: >-
              ALERTS{alertname="SegueNoRouter",alertstate="firing",severity="critical",
              namespace="llm",fleet="segue",component="router"}

  # A worker loses NATS for a minute, and later for good.
  - interval: 1m
    input_series:
      - series: segue_nats_connected{namespace="llm",fleet="segue",component="worker"}
        values: 1 0 1 1 1 0x10
    alert_rule_test:
      - {alertname: SegueNatsUnreachable, eval_time: 2m}
    promql_expr_test:
      - expr: ALERTS{alertname="SegueNatsUnreachable",alertstate="firing"}
        eval_time: 8m
        exp_samples:
          - value: 1
            labels: >-
              ALERTS{alertname="SegueNatsUnreachable",alertstate="firing",severity="critical",
              namespace="llm",fleet="segue"}

  # Demand stops being reported.
  - interval: 1m
    input_series:
      - series: segue_nats_connected{namespace="llm",fleet="segue",component="router",pod="a"}
        values: 1x20
      - series: segue_demand_requests{namespace="llm",fleet="segue",model="m"}
        values: 0x5 stale
    alert_rule_test:
      - {alertname: SegueQueueUnreadable, eval_time: 5m}
    promql_expr_test:
      - expr: ALERTS{alertname="SegueQueueUnreadable",alertstate="firing"}
        eval_time: 9m
        exp_samples:
          - value: 1
            labels: >-
              ALERTS{alertname="SegueQueueUnreadable",alertstate="firing",severity="critical",
              namespace="llm",fleet="segue"}

  # One model is idle at zero, one is served, and one never gets a worker.
  - interval: 1m
    input_series:
      - series: segue_demand_requests{namespace="llm",fleet="segue",model="m"}
        values: 1x30
      - series: segue_demand_requests{namespace="llm",fleet="segue",model="idle"}
        values: 0x30
      - series: segue_demand_requests{namespace="llm",fleet="segue",model="served"}
        values: 9x30
      - series: segue_slots{namespace="llm",fleet="segue",model="served"}
        values: 32x30
    alert_rule_test:
      - {alertname: SegueNoWorkers, eval_time: 14m}
    promql_expr_test:
      - expr: ALERTS{alertname="SegueNoWorkers",alertstate="firing"}
        eval_time: 16m
        exp_samples:
          - value: 1
            labels: >-
              ALERTS{alertname="SegueNoWorkers",alertstate="firing",severity="critical",
              namespace="llm",fleet="segue",model="m"}

  # Low-priority work may wait.
  - interval: 1m
    input_series:
      - series: segue_oldest_waiting_seconds{namespace="llm",fleet="segue",model="m",lane="normal"}
        values: 30x5 90x30
      - series: segue_oldest_waiting_seconds{namespace="llm",fleet="segue",model="m",lane="low"}
        values: 900x40
    alert_rule_test:
      - {alertname: SegueRequestsWaiting, eval_time: 20m}
    promql_expr_test:
      - expr: ALERTS{alertname="SegueRequestsWaiting",alertstate="firing"}
        eval_time: 22m
        exp_samples:
          - value: 1
            labels: >-
              ALERTS{alertname="SegueRequestsWaiting",alertstate="firing",severity="warning",
              namespace="llm",fleet="segue",model="m",lane="normal"}

  # Bad requests are no failure of the fleet's, but engine errors are.
  - interval: 1m
    input_series:
      - series: segue_requests_finished_total{namespace="llm",fleet="segue",reason="invalid_request"}
        values: 0+100x40
      - series: segue_requests_finished_total{namespace="llm",fleet="segue",reason="engine_error"}
        values: 0x15 5+5x25
    alert_rule_test:
      - {alertname: SegueRequestsFailing, eval_time: 20m}
    promql_expr_test:
      - expr: ALERTS{alertname="SegueRequestsFailing",alertstate="firing"}
        eval_time: 30m
        exp_samples:
          - value: 1
            labels: >-
              ALERTS{alertname="SegueRequestsFailing",alertstate="firing",severity="critical",
              namespace="llm",fleet="segue"}

  # One poisoned request.
  - interval: 1m
    input_series:
      - series: segue_requests_finished_total{reason="too_many_crashes",namespace="llm",fleet="segue"}
        values: 0x5 1x10
    alert_rule_test:
      - {alertname: SeguePoisonedRequests, eval_time: 5m}
    promql_expr_test:
      - expr: ALERTS{alertname="SeguePoisonedRequests",alertstate="firing"}
        eval_time: 7m
        exp_samples:
          - value: 1
            labels: >-
              ALERTS{alertname="SeguePoisonedRequests",alertstate="firing",severity="warning",
              namespace="llm",fleet="segue"}

  # Drains and one crash are routine, but crashes that go on are not.
  - interval: 1m
    input_series:
      - series: segue_handoffs_total{namespace="llm",fleet="segue",model="m",cause="drain"}
        values: 0+50x70
      - series: segue_handoffs_total{namespace="llm",fleet="segue",model="m",cause="crash"}
        values: 0 32x39 33+1x30
    alert_rule_test:
      - {alertname: SegueWorkersCrashing, eval_time: 14m}
      - {alertname: SegueWorkersCrashing, eval_time: 25m}
    promql_expr_test:
      - expr: ALERTS{alertname="SegueWorkersCrashing",alertstate="firing"}
        eval_time: 65m
        exp_samples:
          - value: 1
            labels: >-
              ALERTS{alertname="SegueWorkersCrashing",alertstate="firing",severity="warning",
              namespace="llm",fleet="segue",model="m"}

  # Appends become slow.
  - interval: 1m
    input_series:
      - series: segue_journal_append_seconds_bucket{namespace="llm",fleet="segue",le="0.1"}
        values: 0+100x15 1550+50x25
      - series: segue_journal_append_seconds_bucket{namespace="llm",fleet="segue",le="1.0"}
        values: 0+100x41
      - series: segue_journal_append_seconds_bucket{namespace="llm",fleet="segue",le="+Inf"}
        values: 0+100x41
    alert_rule_test:
      - {alertname: SegueSlowJournal, eval_time: 20m}
    promql_expr_test:
      - expr: ALERTS{alertname="SegueSlowJournal",alertstate="firing"}
        eval_time: 30m
        exp_samples:
          - value: 1
            labels: >-
              ALERTS{alertname="SegueSlowJournal",alertstate="firing",severity="warning",
              namespace="llm",fleet="segue"}

  # A canary fails.
  - interval: 1m
    input_series:
      - series: segue_canaries_total{namespace="llm",fleet="segue",model="m",result="ok"}
        values: 0+6x15
      - series: segue_canaries_total{namespace="llm",fleet="segue",model="m",result="failed"}
        values: 0x5 1x10
    alert_rule_test:
      - {alertname: SegueCanaryFailing, eval_time: 5m}
    promql_expr_test:
      - expr: ALERTS{alertname="SegueCanaryFailing",alertstate="firing"}
        eval_time: 7m
        exp_samples:
          - value: 1
            labels: >-
              ALERTS{alertname="SegueCanaryFailing",alertstate="firing",severity="warning",
              namespace="llm",fleet="segue",model="m"}

  # A few transfers fail, and later many.
  - interval: 1m
    input_series:
      - series: segue_kv_transfers_total{namespace="llm",fleet="segue",model="m",result="ok"}
        values: 0+100x40
      - series: segue_kv_transfers_total{namespace="llm",fleet="segue",model="m",result="failed"}
        values: 0+1x15 65+50x25
    alert_rule_test:
      - {alertname: SegueKvTransfersFailing, eval_time: 20m}
    promql_expr_test:
      - expr: ALERTS{alertname="SegueKvTransfersFailing",alertstate="firing"}
        eval_time: 30m
        exp_samples:
          - value: 1
            labels: >-
              ALERTS{alertname="SegueKvTransfersFailing",alertstate="firing",severity="warning",
              namespace="llm",fleet="segue",model="m"}

  # The tenants file has a mistake for a minute, and later for good.
  - interval: 1m
    input_series:
      - series: segue_tenants_file_valid{namespace="llm",fleet="segue"}
        values: 1 0 1 1 1 0x10
    alert_rule_test:
      - {alertname: SegueTenantsFileInvalid, eval_time: 2m}
    promql_expr_test:
      - expr: ALERTS{alertname="SegueTenantsFileInvalid",alertstate="firing"}
        eval_time: 8m
        exp_samples:
          - value: 1
            labels: >-
              ALERTS{alertname="SegueTenantsFileInvalid",alertstate="firing",severity="warning",
              namespace="llm",fleet="segue"}
