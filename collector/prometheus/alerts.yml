groups:
  - name: otel_train
    rules:
      # One series for a run, whatever its ranks and launches. Samples carry the ranks' own
      # timestamps and are never marked stale, so a window decides who is still reporting.
      - record: run:train_running:max
        expr: max by (job, train_run_id) (last_over_time(train_running[1m]))

      - alert: RunStalled
        expr: |
          sum by (job, train_run_id) (changes(train_step[5m])) == 0
          and run:train_running:max == 1
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: Run {{ $labels.train_run_id }} is alive but has stopped making steps.

      - alert: RunVanished
        expr: |
          max by (job, train_run_id) (last_over_time(run:train_running:max[30m])) == 1
          unless run:train_running:max
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Run {{ $labels.train_run_id }} stopped reporting in the middle of training.

      - alert: RunHung
        expr: max by (job, train_run_id) (last_over_time(train_hung[1m])) == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: The watchdog of run {{ $labels.train_run_id }} reports a hang.

      - alert: RankStuck
        expr: |
          max by (job, train_run_id, train_culprit_rank, train_culprit_host, train_culprit_kind)
            (last_over_time(train_hang_culprit[1m])) == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: >-
            Rank {{ $labels.train_culprit_rank }} on {{ $labels.train_culprit_host }} holds run
            {{ $labels.train_run_id }} up ({{ $labels.train_culprit_kind }}).

      # 1 if a rank has stopped reporting in mid-training, else 0. One that was waiting in a hang
      # is killed in the end, and is not to blame. An instance is `<launch id>-<rank>`.
      - record: rank:train_silent
        expr: |
          max by (job, train_run_id, launch, train_rank, host_name) (label_replace(
            (
              last_over_time(train_running[30m]) == 1
              unless last_over_time(train_running[1m])
              unless last_over_time(train_hung[30m]) == 1
            )
            or 0 * last_over_time(train_running[30m]),
            "launch", "$1", "instance", "(.*)-[0-9]+"))

      # If all ranks of a launch went together, none is named: that is RunVanished.
      - alert: RankSilent
        expr: |
          max by (job, train_run_id, train_rank, host_name) (
            rank:train_silent == 1 and on (job, train_run_id, launch) rank:train_silent == 0)
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: >-
            Rank {{ $labels.train_rank }} on {{ $labels.host_name }} has stopped reporting, without
            shutting down.

      # Ranks that synchronise all have the same step time. Only their own work tells them apart.
      # A phase in which any rank waits unseen is left out, or the waiting ranks would be blamed.
      - record: rank:train_work_seconds:mean5m
        expr: |
          sum by (job, train_run_id, train_pipeline_stage, train_rank, host_name) (
            rate(train_phase_time_seconds_total{
              train_phase!~"gradient_sync|collective|validation_loop|checkpoint_save|checkpoint_load"}[5m])
            unless on (job, train_run_id, train_phase) last_over_time(train_phase_hidden_waits[5m]))
          /
          (sum by (job, train_run_id, train_pipeline_stage, train_rank, host_name) (rate(
            train_iteration_duration_seconds_count[5m])) > 0)

      - alert: RankSlow
        expr: |
          (
            rank:train_work_seconds:mean5m
            - on (job, train_run_id, train_pipeline_stage) group_left ()
            quantile by (job, train_run_id, train_pipeline_stage)
              (0.5, rank:train_work_seconds:mean5m)
          )
          / on (job, train_run_id) group_left ()
          (
            sum by (job, train_run_id) (rate(train_iteration_duration_seconds_sum[5m]))
            / sum by (job, train_run_id) (rate(train_iteration_duration_seconds_count[5m]))
          )
          > 0.1
          # When all hosts are too slow for their GPUs, only the last one's rank shows it.
          unless on (job, train_run_id) (
            last_over_time(train_finding{train_finding_kind="gpu_idle"}[5m]) == 1
            unless on (job, train_run_id) last_over_time(train_straggler_rank[5m]))
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            Rank {{ $labels.train_rank }} on {{ $labels.host_name }} works
            {{ $value | humanizePercentage }} of a step longer than the median rank of its stage.

      - alert: RunHasFinding
        expr: |
          max by (job, train_run_id, train_finding_kind)
            (last_over_time(train_finding{train_finding_kind!="nonfinite_loss"}[1m])) == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Run {{ $labels.train_run_id }} has the finding {{ $labels.train_finding_kind }}.

      - alert: LossNotFinite
        expr: |
          max by (job, train_run_id)
            (last_over_time(train_finding{train_finding_kind="nonfinite_loss"}[1m])) == 1
        labels:
          severity: critical
        annotations:
          summary: The loss of run {{ $labels.train_run_id }} is NaN or infinite.

      # The software power cap, `power`, is where a busy GPU is meant to run.
      - alert: GpuThrottled
        expr: |
          max by (job, train_run_id, train_rank, host_name, hw_id, train_gpu_throttle_reason)
            (avg_over_time(train_gpu_throttled{train_gpu_throttle_reason!="power"}[5m])) >= 0.2
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            The GPU of rank {{ $labels.train_rank }} on {{ $labels.host_name }} has lowered its
            clocks ({{ $labels.train_gpu_throttle_reason }}).

      - alert: GpuHot
        expr: |
          max by (job, train_run_id, train_rank, host_name, hw_id)
            (last_over_time(hw_temperature_celsius{hw_type="gpu"}[1m])) >= 85
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            The GPU of rank {{ $labels.train_rank }} on {{ $labels.host_name }} is at
            {{ $value }} °C.
