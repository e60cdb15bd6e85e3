groups:
  - name: pgmemtrace
    rules:
      - alert: PostgresOomKill
        expr: increase(pgmemtrace_deaths_total{cause="oom_kill"}[15m]) > 0
        labels: { severity: critical }
        annotations:
          summary: The OOM killer took a PostgreSQL process
          description: Run `pgmemtrace report /var/lib/pgmemtrace/{{ $labels.cluster }} --from '30m ago'` on {{ $labels.instance }}.
      # A runaway is over between two scrapes, so this counts what pgmemtrace saw in between.
      - alert: PostgresKillInSight
        expr: increase(pgmemtrace_kills_in_sight_total[5m]) > 0
        labels: { severity: critical }
        annotations:
          summary: Memory came close to an OOM kill
          description: The log of pgmemtrace on {{ $labels.instance }} names the session and the cause.
      - alert: PostgresGuardIntervened
        expr: sum without (action) (increase(pgmemtrace_interventions_total[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: The guard stopped a statement or a session
          description: The log of pgmemtrace on {{ $labels.instance }} says which, and why.
      - alert: PostgresNearMemoryLimit
        expr: pgmemtrace_headroom_bytes / pgmemtrace_limit_bytes < 0.1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: Less than a tenth of the memory is left, page cache aside
      - alert: PostgresMemoryRunningOut
        expr: predict_linear(pgmemtrace_headroom_bytes[30m], 7200) < 0 and pgmemtrace_headroom_bytes / pgmemtrace_limit_bytes < 0.3
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: At its present growth, the memory runs out within two hours
      - alert: PostgresMemoryLeak
        expr: pgmemtrace_finding_bytes{id="slow-leak"} > on (instance, cluster) 0.05 * pgmemtrace_limit_bytes
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Backends keep growing between statements
      - alert: PgmemtraceLosesEvents
        expr: increase(pgmemtrace_lost_events_total[15m]) > 0
        labels: { severity: info }
        annotations:
          summary: The recording is missing events
