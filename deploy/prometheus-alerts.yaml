# Alerting rules to start from. Name this file under `rule_files`, and set the thresholds to suit your jobs.
groups:
  - name: twogear
    rules:
      - alert: TwogearServiceDown
        expr: twogear_service_up == 0
        for: 2m
        annotations: {summary: "{{ $labels.instance }} does not reach {{ $labels.service }}."}
      - alert: TwogearNoWorker
        expr: max by (agent) (twogear_workers) == 0
        for: 2m
        annotations: {summary: "No worker takes {{ $labels.agent }}'s jobs."}
      - alert: TwogearJobsFailing
        expr: sum by (agent) (increase(twogear_jobs_ended_total{status="failed"}[10m])) > 0
        annotations: {summary: "Jobs of {{ $labels.agent }} have failed. See `twogear jobs --status failed`."}
      - alert: TwogearUnknownOutcome
        expr: max by (agent) (twogear_inbox_items{kind="unknown_outcome"}) > 0
        annotations: {summary: "A write of {{ $labels.agent }} may or may not have happened. See `twogear inbox`."}
      - alert: TwogearInboxStale
        expr: max by (agent, kind) (twogear_inbox_oldest_seconds) > 4 * 3600
        annotations: {summary: "An item of the kind {{ $labels.kind }} has waited for over four hours."}
      - alert: TwogearJobsHeld
        expr: max by (agent, reason) (twogear_jobs_held) > 0
        for: 30m
        annotations: {summary: "Jobs of {{ $labels.agent }} are held ({{ $labels.reason }}). Run `twogear doctor`."}
      - alert: TwogearSystem1Alert
        expr: max by (agent, kind) (twogear_alerts) > 0
        annotations: {summary: "An alert about {{ $labels.agent }}'s System 1 stands. See `twogear learning`."}
