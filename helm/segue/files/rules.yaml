# A plain Prometheus rule file. The chart narrows `fleet!=""` to its own release.
groups:
  - name: segue
    rules:
      - alert: SegueNoRouter
        expr: absent(segue_nats_connected{fleet!="",component="router"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No router reports, so the HTTP API may be down and autoscaling has stopped.
          runbook_url: docs/monitoring.md#seguenorouter

      - alert: SegueNatsUnreachable
        expr: count by (namespace, fleet) (segue_nats_connected{fleet!=""} == 0)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} routers or workers cannot reach NATS."
          runbook_url: docs/monitoring.md#seguenatsunreachable

      - alert: SegueQueueUnreadable
        expr: >-
          count by (namespace, fleet) (segue_nats_connected{fleet!="",component="router"} == 1)
          unless count by (namespace, fleet) (segue_demand_requests{fleet!=""})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Routers reach NATS but cannot read the queue.
          runbook_url: docs/monitoring.md#seguequeueunreadable

      - alert: SegueNoWorkers
        expr: >-
          max by (namespace, fleet, model) (segue_demand_requests{fleet!=""}) > 0
          unless count by (namespace, fleet, model) (segue_slots{fleet!=""})
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} has requests and no worker."
          runbook_url: docs/monitoring.md#seguenoworkers

      - alert: SegueRequestsWaiting
        expr: max by (namespace, fleet, model, lane) (segue_oldest_waiting_seconds{fleet!="",lane!="low"}) > 60
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Requests for {{ $labels.model }} wait over a minute in the {{ $labels.lane }} lane."
          runbook_url: docs/monitoring.md#seguerequestswaiting

      - alert: SegueRequestsFailing
        expr: >-
          sum by (namespace, fleet) (rate(segue_requests_finished_total{fleet!="",
          reason=~"engine_error|too_many_crashes|not_resumable"}[5m]))
          / sum by (namespace, fleet) (rate(segue_requests_finished_total{fleet!=""}[5m])) > 0.01
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests end in an error of the fleet's own."
          runbook_url: docs/monitoring.md#seguerequestsfailing

      - alert: SeguePoisonedRequests
        expr: >-
          sum by (namespace, fleet)
          (increase(segue_requests_finished_total{fleet!="", reason="too_many_crashes"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A request was ended because three workers failed while they ran it.
          runbook_url: docs/monitoring.md#seguepoisonedrequests

      # The wait is longer than the window, so that one lost worker raises no alert.
      - alert: SegueWorkersCrashing
        expr: >-
          sum by (namespace, fleet, model)
          (increase(segue_handoffs_total{fleet!="",cause=~"crash|fatal|revoked"}[15m])) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "Workers for {{ $labels.model }} keep losing requests without a drain."
          runbook_url: docs/monitoring.md#segueworkerscrashing

      - alert: SegueSlowJournal
        expr: >-
          histogram_quantile(0.99, sum by (namespace, fleet, le)
          (rate(segue_journal_append_seconds_bucket{fleet!=""}[5m]))) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: NATS takes over 100 ms to store tokens, which delays every stream.
          runbook_url: docs/monitoring.md#segueslowjournal

      - alert: SegueCanaryFailing
        expr: >-
          sum by (namespace, fleet, model)
          (increase(segue_canaries_total{fleet!="",result="failed"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "An engine for {{ $labels.model }} failed its health check."
          runbook_url: docs/monitoring.md#seguecanaryfailing

      - alert: SegueKvTransfersFailing
        expr: >-
          sum by (namespace, fleet, model) (rate(segue_kv_transfers_total{fleet!="",result=~"failed|expired"}[5m]))
          / sum by (namespace, fleet, model) (rate(segue_kv_transfers_total{fleet!=""}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Workers for {{ $labels.model }} compute contexts again that they fail to fetch."
          runbook_url: docs/monitoring.md#seguekvtransfersfailing

      - alert: SegueTenantsFileInvalid
        expr: count by (namespace, fleet) (segue_tenants_file_valid{fleet!=""} == 0)
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The tenants file has a mistake, so routers still take the keys of the one before.
          runbook_url: docs/monitoring.md#seguetenantsfileinvalid
