# Alert rules for pgdeadline. Name the scrape job "pgdeadline" and list this file under rule_files.
# The thresholds are starting points. After a change: promtool test rules alerts_test.yml
#
# Alerts about statements add up all replicas. Alerts about the proxy name the instance.
# What an operator has denied is left out of both sides of a share: it neither pages nor hides trouble.
groups:
  - name: pgdeadline-statements
    rules:
      # The second condition keeps one failure on a quiet tenant from waking anybody.
      - alert: PgdeadlineTenantFailing
        expr: |
          sum by (job, tenant) (rate(pgdeadline_statements_total{outcome=~"timeout|lock_timeout|expired|shed"}[5m]))
            / sum by (job, tenant) (rate(pgdeadline_statements_total{outcome!="denied"}[5m])) > 0.05
          and
          sum by (job, tenant) (increase(pgdeadline_statements_total{outcome=~"timeout|lock_timeout|expired|shed"}[5m])) >= 10
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $value | humanizePercentage }} of the statements of {{ $labels.tenant }} are stopped"
          description: Run pgdeadline top. If all routes fail, look at Postgres; if one does, at its last change.

      - alert: PgdeadlineRouteFailing
        expr: |
          sum by (job, tenant, route) (rate(pgdeadline_statements_total{outcome=~"timeout|lock_timeout|expired|shed"}[10m]))
            / sum by (job, tenant, route) (rate(pgdeadline_statements_total{outcome!="denied"}[10m])) > 0.01
          and
          sum by (job, tenant, route) (increase(pgdeadline_statements_total{outcome=~"timeout|lock_timeout|expired|shed"}[10m])) >= 10
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: '{{ $value | humanizePercentage }} of the statements of route "{{ $labels.route }}" of {{ $labels.tenant }} are stopped'
          description: The proxy's log names each statement and its cause. Fix the query, or raise its budget.

      - alert: PgdeadlineNearMisses
        expr: |
          1 - sum by (job, tenant, route) (rate(pgdeadline_budget_used_ratio_bucket{le="0.75"}[10m]))
            / sum by (job, tenant, route) (rate(pgdeadline_budget_used_ratio_count[10m])) > 0.05
          and
          sum by (job, tenant, route) (increase(pgdeadline_budget_used_ratio_count[10m])) >= 100
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: '{{ $value | humanizePercentage }} of the successes of route "{{ $labels.route }}" of {{ $labels.tenant }} use over 75% of their budget'
          description: A small slowdown will turn them into timeouts. Compare the budget with pgdeadline advise.

      - alert: PgdeadlineQueueing
        expr: |
          1 - sum by (job, tenant) (rate(pgdeadline_queue_wait_seconds_bucket{le="0.1"}[5m]))
            / sum by (job, tenant) (rate(pgdeadline_queue_wait_seconds_count[5m])) > 0.1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of the transactions of {{ $labels.tenant }} wait over 100 ms for a slot"
          description: Its slots are nearly always taken. If Postgres has CPU to spare, raise concurrency; else cut the load.

      # A restraint may last only seconds, so the counter tells. The second part is for one that
      # lasts, and the third for a new replica, which may have met it before its first scrape.
      # DDL that gives way is routine, and harms nobody.
      - alert: PgdeadlineProtecting
        expr: |
          sum by (job, mode, kind) (
            increase(pgdeadline_protect_restraints_total{kind!="ddl"}[10m]) > 0
            or pgdeadline_protect_restraints_active{kind!="ddl"} > 0
            or pgdeadline_protect_restraints_total{kind!="ddl"} > 0
              and on (job, instance) time() - process_start_time_seconds < 600
          )
        labels:
          severity: warning
        annotations:
          summary: "protect saw an incident of kind {{ $labels.kind }} (mode {{ $labels.mode }})"
          description: Run pgdeadline show protection for the query and the evidence, also after it has ended. The proxy's log has the same.

      - alert: PgdeadlineBadTags
        expr: sum by (job) (rate(pgdeadline_bad_tags_total[5m])) > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: An app keeps sending tags that cannot be read
          description: Those tags limit nothing. The app gets a WARNING that names the cause, often a missing unit.

  - name: pgdeadline-proxy
    rules:
      - alert: PgdeadlineDown
        expr: up{job="pgdeadline"} == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} does not answer"
          description: Apps that connect through it may have no database. Check the process and its log.

      - alert: PgdeadlineMissing
        expr: absent(up{job="pgdeadline"})
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Prometheus knows no pgdeadline
          description: Every replica is gone, or the scrape job is not named pgdeadline.

      # Counts the unreachable logins since a server last answered one, looking back an hour at most.
      # A rate would miss an app that tries seldom. The last part is for a replica that no server
      # has ever answered, whose logins may all have come before the first scrape.
      # It is silent while nobody logs in, and ends with the first login that a server answers.
      - alert: PgdeadlineUpstreamUnreachable
        expr: |
          sum by (job, instance) (
            pgdeadline_logins_total{outcome="unreachable"} - (
              last_over_time((
                pgdeadline_logins_total{outcome="unreachable"} and on (job, instance) (
                  pgdeadline_logins_total{outcome=~"ok|failed"}
                  unless pgdeadline_logins_total{outcome=~"ok|failed"}
                    == pgdeadline_logins_total{outcome=~"ok|failed"} offset 15s
                )
              )[1h:15s])
              or pgdeadline_logins_total{outcome="unreachable"} offset 1h
            )
          ) >= 2
          or
          sum by (job, instance) (pgdeadline_logins_total{outcome="unreachable"}) >= 2
            and sum by (job, instance) (pgdeadline_logins_total{outcome=~"ok|failed"}) == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} cannot reach its upstream"
          description: Its latest logins reached no server. pgdeadline top and the proxy's log say why. Check Postgres and the network.

      - alert: PgdeadlineGaveUp
        expr: increase(pgdeadline_give_ups_total[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} dropped connections whose work did not stop"
          description: The outcome of that work is unknown (08007). Look for it in pg_stat_activity, and check the network.

      - alert: PgdeadlineCancelsFailing
        expr: rate(pgdeadline_cancels_failed_total[5m]) / rate(pgdeadline_cancels_sent_total[5m]) > 0.1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of the cancels from {{ $labels.instance }} fail"
          description: Work may outlive its client. A cancel needs a new connection to the same server.

      - alert: PgdeadlineStopsLate
        expr: histogram_quantile(0.9, rate(pgdeadline_overrun_seconds_bucket[5m])) > 0.25
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Work behind {{ $labels.instance }} stops over 250 ms past its deadline"
          description: Postgres or the proxy is short of CPU, or a function does not check for interrupts.

      - alert: PgdeadlineOverloaded
        expr: histogram_quantile(0.99, rate(pgdeadline_event_loop_lag_seconds_bucket[5m])) > 0.05
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The event loop of {{ $labels.instance }} lags by over 50 ms"
          description: Every statement waits that long too. Give the proxy more CPU, or add replicas.

      - alert: PgdeadlinePoliciesStale
        expr: pgdeadline_policies_stale > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} cannot load its policies"
          description: The last good set is in force, but a restart would fail. Run pgdeadline check.

      - alert: PgdeadlineFewFilesLeft
        expr: process_open_fds{job="pgdeadline"} / process_max_fds{job="pgdeadline"} > 0.8
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} uses {{ $value | humanizePercentage }} of its file descriptors"
          description: Each client takes two, and each cancel one. Raise the hard limit, or find the app that leaks connections.
