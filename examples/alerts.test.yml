# promtool test rules examples/alerts.test.yml
rule_files: [alerts.yml]

tests:
  - name: a run is stale or failed for long enough
    interval: 1m
    input_series:
      - series: runsync_run_state{command="ls",store="team",run="a",state="stale"}
        values: 1x30
      - series: runsync_run_state{command="ls",store="team",run="resumed",state="stale"}
        values: 1x4 0x25
      - series: runsync_run_state{command="ls",store="team",run="b",state="failed"}
        values: 1x30
      - series: runsync_run_state{command="ls",store="team",run="done",state="finished"}
        values: 1x30
    alert_rule_test:
      - alertname: RunsyncRunStale
        eval_time: 10m
      - alertname: RunsyncRunStale
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: critical, command: ls, store: team, run: a, state: stale }
            exp_annotations:
              summary: a in team is unfinished, and is not being saved
      - alertname: RunsyncJobFailed
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, command: ls, store: team, run: b, state: failed }
            exp_annotations:
              summary: The job of b in team failed

  - name: what two commands see gives one alert
    interval: 1m
    input_series:
      - series: runsync_run_damaged{command="ls",store="team",run="a"}
        values: 1x70
      - series: runsync_run_damaged{command="scrub",store="team",run="a"}
        values: 1x70
      - series: runsync_run_damaged{command="scrub",store="team",run="b"}
        values: 0x70
      - series: runsync_run_resumable{command="ls",store="team",run="a"}
        values: 0x70
      - series: runsync_run_resumable{command="backup",store="team",run="a"}
        values: 0x70
      - series: runsync_run_resumable{command="backup",store="team",run="b"}
        values: 0x15 1x55
    alert_rule_test:
      - alertname: RunsyncRunDamaged
        eval_time: 1m
        exp_alerts:
          - exp_labels: { severity: critical, store: team, run: a }
            exp_annotations:
              summary: a in team is damaged
      - alertname: RunsyncRunNotResumable
        eval_time: 65m
        exp_alerts:
          - exp_labels: { severity: warning, store: team, run: a }
            exp_annotations:
              summary: The newest snapshot of a in team is not resumable

  - name: one run fails, or the whole command
    interval: 1m
    input_series:
      - series: runsync_run_exit_code{command="backup",store="team",run="a"}
        values: 3x30
      - series: runsync_run_exit_code{command="backup",store="team",run="b"}
        values: 1x30
      - series: runsync_run_exit_code{command="backup",store="team",run="c"}
        values: 1x30
      - series: runsync_run_resumable{command="backup",store="team",run="c"}
        values: 0x30
      - series: runsync_command_exit_code{command="backup",store="team"}
        values: 1x30
      - series: runsync_command_runs{command="backup",store="team"}
        values: 3x30
      - series: runsync_command_exit_code{command="ls",store="team"}
        values: 4x30
      - series: runsync_command_runs{command="ls",store="team"}
        values: 0x30
    alert_rule_test:
      - alertname: RunsyncRunError
        eval_time: 25m
        exp_alerts:
          - exp_labels: { severity: critical, command: backup, store: team, run: a }
            exp_annotations:
              summary: runsync backup fails for a in team
          - exp_labels: { severity: critical, command: backup, store: team, run: b }
            exp_annotations:
              summary: runsync backup fails for b in team
      - alertname: RunsyncCommandFailed
        eval_time: 25m
        exp_alerts:
          - exp_labels: { severity: critical, command: ls, store: team }
            exp_annotations:
              summary: runsync ls fails for all of team

  - name: the schedule stops, and then the file goes
    interval: 1m
    input_series:
      - series: runsync_command_end_timestamp_seconds{command="backup",store="team"}
        values: 0x70
      - series: runsync_command_end_timestamp_seconds{command="scrub",store="team"}
        values: 0x70
    alert_rule_test:
      - alertname: RunsyncCommandOverdue
        eval_time: 50m
      - alertname: RunsyncCommandOverdue
        eval_time: 65m
        exp_alerts:
          - exp_labels: { severity: critical, command: backup, store: team }
            exp_annotations:
              summary: runsync backup has stopped running for team
      - alertname: RunsyncMetricsMissing
        eval_time: 65m
      - alertname: RunsyncMetricsMissing
        eval_time: 2h
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: Prometheus has no metrics from runsync
