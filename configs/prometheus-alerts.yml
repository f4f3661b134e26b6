# Add this file to `rule_files` in prometheus.yml. The thresholds are starting points: set them for your traffic.
# Every process reports the same waiting requests, since they come from the database. Hence max, not sum.
groups:
  - name: waypost
    rules:
      - alert: WaypostUnknownOutcome
        expr: max(waypost_waiting_requests{kind="unknown_outcome"}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Nobody knows whether a write happened.
          description: Find it with `waypost inbox`, check the other system, then use `waypost resolve`.

      - alert: WaypostRunsFailing
        expr: |
          sum by (workflow) (increase(waypost_runs_total{status="failed"}[15m]))
            / sum by (workflow) (increase(waypost_runs_total{status=~"completed|failed"}[15m])) > 0.1
          and sum by (workflow) (increase(waypost_runs_total{status="failed"}[15m])) >= 3
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: More than a tenth of the runs of {{ $labels.workflow }} fail.
          description: Find them with `waypost runs`. After the fix, `waypost resume` continues each one.

      - alert: WaypostBreakerOpen
        expr: max(waypost_open_breakers) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A model or a tool keeps failing, and is not being called.
          description: The breaker events in the logs name it.

      - alert: WaypostModelErrors
        expr: sum by (kind) (increase(waypost_errors_total{source="model"}[10m])) > 20
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Model calls are being retried or sent to a fallback ({{ $labels.kind }}).
          description: The waypost.model log has the provider's messages.

      - alert: WaypostModelSlow
        expr: histogram_quantile(0.95, sum by (le, model) (rate(waypost_model_seconds_bucket[10m]))) > 30
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One call in twenty to {{ $labels.model }} takes more than 30 s.
          description: The time includes retries, so look at the model errors first.

      - alert: WaypostRunsStuck
        expr: max(waypost_waiting_requests{kind="stuck"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A run met a limit or a loop, and waits for a person.
          description: See `waypost inbox`.

      - alert: WaypostInboxBacklog
        expr: sum(max by (kind) (waypost_waiting_requests)) > 50
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: More than 50 requests have been waiting for an hour.
          description: See `waypost inbox`.

      - alert: WaypostSpendingHigh
        expr: sum(increase(waypost_cost_dollars_total[1h])) > 20
        labels: {severity: warning}
        annotations:
          summary: Models cost more than 20 dollars in the last hour.
          description: The dashboard shows the cost by workflow and model.
