# Prometheus rules for the files that `--metrics` writes. They assume the schedule in docs/fleet.md.
groups:
  - name: runsync
    rules:
      - alert: RunsyncRunStale
        expr: runsync_run_state{state="stale"} == 1
        for: 15m # a job that has just resumed an old run is stale until its first checkpoint
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.run }} in {{ $labels.store }} is unfinished, and is not being saved"

      - alert: RunsyncJobFailed
        expr: runsync_run_state{state="failed"} == 1
        for: 15m # time for the platform to start it again
        labels: { severity: warning }
        annotations:
          summary: "The job of {{ $labels.run }} in {{ $labels.store }} failed"

      - alert: RunsyncRunDamaged
        expr: max by (store, run) (runsync_run_damaged) == 1
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.run }} in {{ $labels.store }} is damaged"

      - alert: RunsyncRunNotResumable
        expr: max by (store, run) (runsync_run_resumable == 0)
        for: 1h # a backup can catch an agent in the middle of a step
        labels: { severity: warning }
        annotations:
          summary: "The newest snapshot of {{ $labels.run }} in {{ $labels.store }} is not resumable"

      # Exit 1 for a run is left to the rules above, unless that run has no other metric.
      - alert: RunsyncRunError
        expr: >-
          runsync_run_exit_code > 1
          or (runsync_run_exit_code == 1 unless runsync_run_resumable unless runsync_run_damaged)
        for: 20m # two backups in a row
        labels: { severity: critical }
        annotations:
          summary: "runsync {{ $labels.command }} fails for {{ $labels.run }} in {{ $labels.store }}"

      - alert: RunsyncCommandFailed
        expr: runsync_command_exit_code > 0 and runsync_command_runs == 0
        for: 20m
        labels: { severity: critical }
        annotations:
          summary: "runsync {{ $labels.command }} fails for all of {{ $labels.store }}"

      # The file outlives a schedule that has stopped, or a command that was killed.
      - alert: RunsyncCommandOverdue
        expr: >-
          time() - runsync_command_end_timestamp_seconds{command!="scrub"} > 3600
          or time() - runsync_command_end_timestamp_seconds{command="scrub"} > 8 * 86400
        labels: { severity: critical }
        annotations:
          summary: "runsync {{ $labels.command }} has stopped running for {{ $labels.store }}"

      - alert: RunsyncMetricsMissing
        expr: absent(runsync_command_end_timestamp_seconds)
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "Prometheus has no metrics from runsync"
