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
      - alert: TwogearWriteRepeated
        expr: max by (agent, kind) (delta(twogear_alerts{kind=~"write_.*"}[1h])) > 0
        annotations: {summary: "A write of {{ $labels.agent }} succeeded twice, or after it was given up. Run `twogear doctor`."}
      - alert: TwogearRestored
        expr: max(twogear_restored) > 0
        annotations: {summary: "The database was restored from a backup, and everything is halted. Run `twogear doctor`."}
      - alert: TwogearInternalError
        expr: max by (agent) (twogear_jobs_held{reason="internal_error"}) > 0
        for: 2m
        annotations: {summary: "A fault holds jobs of {{ $labels.agent }}. See the workers' log."}
      - alert: TwogearPlannerUnavailable
        expr: max by (agent) (twogear_jobs_held{reason="planner_unavailable"}) > 0
        for: 5m
        annotations: {summary: "Jobs of {{ $labels.agent }} wait for its LLM. Run `twogear doctor`."}
      - alert: TwogearTicksSkipped
        expr: sum by (agent, schedule) (increase(twogear_skipped_ticks_total[1h])) > 0
        annotations: {summary: "The schedule {{ $labels.schedule }} has skipped a tick. See the workers' log."}
      - alert: TwogearJobsHeld
        expr: max by (agent, reason) (twogear_jobs_held{reason!~"timer|event|children"}) > 0
        for: 30m
        annotations: {summary: "Jobs of {{ $labels.agent }} are held ({{ $labels.reason }}). Run `twogear doctor`."}
      - alert: TwogearSystem1Alert
        expr: max by (agent, kind) (twogear_alerts{kind!~"write_.*"}) > 0
        annotations: {summary: "An alert about {{ $labels.agent }}'s System 1 stands. See `twogear learning`."}
