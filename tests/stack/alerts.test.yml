# Cases for `promtool test rules`. A value every 30 s; "0+30x120" counts up by 30 for an hour.
rule_files:
  - ../../collector/prometheus/alerts.yml
evaluation_interval: 30s

tests:
  - name: a run that lives without making steps has stalled; one that trains or has ended has not
    interval: 30s
    input_series:
      - {series: 'train_step{job="gpt", train_run_id="stuck"}', values: 0+30x10 300x110}
      - {series: 'train_running{job="gpt", train_run_id="stuck"}', values: 1x120}
      - {series: 'train_step{job="gpt", train_run_id="fine"}', values: 0+30x120}
      - {series: 'train_running{job="gpt", train_run_id="fine"}', values: 1x120}
      - {series: 'train_step{job="gpt", train_run_id="ended"}', values: 0+30x10 300x110}
      - {series: 'train_running{job="gpt", train_run_id="ended"}', values: 1x10 0x110}
      # Ten minutes of validation.
      - {series: 'train_step{job="gpt", train_run_id="paused"}', values: 0+30x10 300x19 330+30x90}
      - {series: 'train_running{job="gpt", train_run_id="paused"}', values: 1x120}
    alert_rule_test:
      - {alertname: RunStalled, eval_time: 15m, exp_alerts: []}
      - alertname: RunStalled
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: critical, job: gpt, train_run_id: stuck}
            exp_annotations: {summary: Run stuck is alive but has stopped making steps.}

  - name: a killed run has vanished, unless another launch took it over
    interval: 30s
    input_series:
      - {series: 'train_running{job="gpt", train_run_id="killed"}', values: 1x10}
      - {series: 'train_step{job="gpt", train_run_id="killed"}', values: 0+30x10}
      - {series: 'train_running{job="gpt", train_run_id="ended"}', values: 1x9 0}
      - {series: 'train_running{job="gpt", train_run_id="requeued", instance="a"}', values: 1x10}
      - {series: 'train_running{job="gpt", train_run_id="requeued", instance="b"}', values: _x14 1x4 0}
    alert_rule_test:
      - {alertname: RunVanished, eval_time: 9m, exp_alerts: []}
      - {alertname: RunStalled, eval_time: 25m, exp_alerts: []}
      - alertname: RunVanished
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: critical, job: gpt, train_run_id: killed}
            exp_annotations: {summary: Run killed stopped reporting in the middle of training.}
      - {alertname: RunVanished, eval_time: 40m, exp_alerts: []}

  - name: a hang is one alert for the run, while it lasts
    interval: 30s
    input_series:
      - {series: 'train_hung{job="gpt", train_run_id="r", train_rank="0"}', values: 0x3 1x9 0x9}
      - {series: 'train_hung{job="gpt", train_run_id="r", train_rank="1"}', values: 0x3 1x9 0x9}
    alert_rule_test:
      - {alertname: RunHung, eval_time: 1m, exp_alerts: []}
      - alertname: RunHung
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, job: gpt, train_run_id: r}
            exp_annotations: {summary: The watchdog of run r reports a hang.}
      - {alertname: RunHung, eval_time: 9m, exp_alerts: []}

  - name: the culprit of a hang is named while it lasts
    interval: 30s
    input_series:
      - series: 'train_hang_culprit{job="gpt", train_run_id="r", train_rank="0", train_culprit_rank="3", train_culprit_host="n3", train_culprit_kind="stuck"}'
        values: _x3 1x9
    alert_rule_test:
      - alertname: RankStuck
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, job: gpt, train_run_id: r, train_culprit_rank: "3", train_culprit_host: n3, train_culprit_kind: stuck}
            exp_annotations: {summary: Rank 3 on n3 holds run r up (stuck).}
      - {alertname: RankStuck, eval_time: 9m, exp_alerts: []}

  - name: a dead rank is named, but not one that was stopped, that waited for it, or a whole job
    interval: 30s
    input_series:
      - {series: 'train_running{job="gpt", train_run_id="r", instance="a-0", train_rank="0", host_name="n0"}', values: 1x5 0}
      - {series: 'train_running{job="gpt", train_run_id="r", instance="a-1", train_rank="1", host_name="n1"}', values: 1x4}
      - {series: 'train_running{job="gpt", train_run_id="r", instance="a-2", train_rank="2", host_name="n2"}', values: 1x8}
      - {series: 'train_hung{job="gpt", train_run_id="r", instance="a-2", train_rank="2", host_name="n2"}', values: 0x6 1x1}
      - {series: 'train_running{job="gpt", train_run_id="requeued", instance="b-0", train_rank="0", host_name="n0"}', values: 1x4}
      - {series: 'train_running{job="gpt", train_run_id="requeued", instance="b-1", train_rank="1", host_name="n1"}', values: 1x5}
      - {series: 'train_running{job="gpt", train_run_id="requeued", instance="c-0", train_rank="0", host_name="n0"}', values: _x8 1x90}
    alert_rule_test:
      - {alertname: RankSilent, eval_time: 2m, exp_alerts: []}
      - {alertname: RankSilent, eval_time: 4m, exp_alerts: &dead [{
          exp_labels: {severity: critical, job: gpt, train_run_id: r, train_rank: "1", host_name: n1},
          exp_annotations: {summary: "Rank 1 on n1 has stopped reporting, without shutting down."}}]}
      - {alertname: RankSilent, eval_time: 10m, exp_alerts: *dead}
      - {alertname: RankSilent, eval_time: 40m, exp_alerts: []}

  # Steps take 1 s. Ranks 0 and 1 work for 0.6 s and wait for rank 2. Rank 3 is a heavier stage.
  - name: the slow rank is named, not those that wait for it, nor another pipeline stage
    interval: 30s
    input_series:
      - series: 'train_phase_time_seconds_total{job="gpt", train_run_id="r", train_pipeline_stage="0", train_rank="0", host_name="n0", train_phase="forward"}'
        values: 0+18x40
      - series: 'train_phase_time_seconds_total{job="gpt", train_run_id="r", train_pipeline_stage="0", train_rank="0", host_name="n0", train_phase="gradient_sync"}'
        values: 0+12x40
      - series: 'train_iteration_duration_seconds_count{job="gpt", train_run_id="r", train_pipeline_stage="0", train_rank="0", host_name="n0"}'
        values: 0+30x40
      - series: 'train_iteration_duration_seconds_sum{job="gpt", train_run_id="r", train_pipeline_stage="0", train_rank="0", host_name="n0"}'
        values: 0+30x40
      - series: 'train_phase_time_seconds_total{job="gpt", train_run_id="r", train_pipeline_stage="0", train_rank="1", host_name="n1", train_phase="forward"}'
        values: 0+18x40
      - series: 'train_phase_time_seconds_total{job="gpt", train_run_id="r", train_pipeline_stage="0", train_rank="1", host_name="n1", train_phase="gradient_sync"}'
        values: 0+12x40
      - series: 'train_iteration_duration_seconds_count{job="gpt", train_run_id="r", train_pipeline_stage="0", train_rank="1", host_name="n1"}'
        values: 0+30x40
      - series: 'train_iteration_duration_seconds_sum{job="gpt", train_run_id="r", train_pipeline_stage="0", train_rank="1", host_name="n1"}'
        values: 0+30x40
      - series: 'train_phase_time_seconds_total{job="gpt", train_run_id="r", train_pipeline_stage="0", train_rank="2", host_name="n2", train_phase="forward"}'
        values: 0+18x40
      - series: 'train_phase_time_seconds_total{job="gpt", train_run_id="r", train_pipeline_stage="0", train_rank="2", host_name="n2", train_phase="dataloading"}'
        values: 0+12x40
      - series: 'train_iteration_duration_seconds_count{job="gpt", train_run_id="r", train_pipeline_stage="0", train_rank="2", host_name="n2"}'
        values: 0+30x40
      - series: 'train_iteration_duration_seconds_sum{job="gpt", train_run_id="r", train_pipeline_stage="0", train_rank="2", host_name="n2"}'
        values: 0+30x40
      - series: 'train_phase_time_seconds_total{job="gpt", train_run_id="r", train_pipeline_stage="1", train_rank="3", host_name="n3", train_phase="forward"}'
        values: 0+30x40
      - series: 'train_iteration_duration_seconds_count{job="gpt", train_run_id="r", train_pipeline_stage="1", train_rank="3", host_name="n3"}'
        values: 0+30x40
      - series: 'train_iteration_duration_seconds_sum{job="gpt", train_run_id="r", train_pipeline_stage="1", train_rank="3", host_name="n3"}'
        values: 0+30x40
    alert_rule_test:
      - {alertname: RankSlow, eval_time: 5m, exp_alerts: []}
      - alertname: RankSlow
        eval_time: 15m
        exp_alerts:
          - exp_labels:
              {severity: warning, job: gpt, train_run_id: r, train_pipeline_stage: "0",
               train_rank: "2", host_name: n2}
            exp_annotations:
              summary: Rank 2 on n2 works 40% of a step longer than the median rank of its stage.

  - name: a rank is not named for a phase with unseen waits, in which it may be the one that waits
    interval: 30s
    input_series:
      - series: 'train_phase_time_seconds_total{job="gpt", train_run_id="r", train_pipeline_stage="0", train_rank="0", host_name="n0", train_phase="forward"}'
        values: 0+12x40
      - series: 'train_phase_time_seconds_total{job="gpt", train_run_id="r", train_pipeline_stage="0", train_rank="0", host_name="n0", train_phase="dataloading"}'
        values: 0x40
      - series: 'train_iteration_duration_seconds_count{job="gpt", train_run_id="r", train_pipeline_stage="0", train_rank="0", host_name="n0"}'
        values: 0+30x40
      - series: 'train_iteration_duration_seconds_sum{job="gpt", train_run_id="r", train_pipeline_stage="0", train_rank="0", host_name="n0"}'
        values: 0+30x40
      - series: 'train_phase_time_seconds_total{job="gpt", train_run_id="r", train_pipeline_stage="0", train_rank="2", host_name="n2", train_phase="forward"}'
        values: 0+12x40
      - series: 'train_phase_time_seconds_total{job="gpt", train_run_id="r", train_pipeline_stage="0", train_rank="2", host_name="n2", train_phase="dataloading"}'
        values: 0x40
      - series: 'train_iteration_duration_seconds_count{job="gpt", train_run_id="r", train_pipeline_stage="0", train_rank="2", host_name="n2"}'
        values: 0+30x40
      - series: 'train_iteration_duration_seconds_sum{job="gpt", train_run_id="r", train_pipeline_stage="0", train_rank="2", host_name="n2"}'
        values: 0+30x40
      - series: 'train_phase_time_seconds_total{job="gpt", train_run_id="r", train_pipeline_stage="0", train_rank="3", host_name="n3", train_phase="forward"}'
        values: 0+30x40
      - series: 'train_phase_time_seconds_total{job="gpt", train_run_id="r", train_pipeline_stage="0", train_rank="3", host_name="n3", train_phase="dataloading"}'
        values: 0x40
      - series: 'train_iteration_duration_seconds_count{job="gpt", train_run_id="r", train_pipeline_stage="0", train_rank="3", host_name="n3"}'
        values: 0+30x40
      - series: 'train_iteration_duration_seconds_sum{job="gpt", train_run_id="r", train_pipeline_stage="0", train_rank="3", host_name="n3"}'
        values: 0+30x40
      - series: 'train_phase_hidden_waits{job="gpt", train_run_id="r", train_rank="0", train_phase="forward"}'
        values: 1x40
    alert_rule_test:
      - {alertname: RankSlow, eval_time: 15m, exp_alerts: []}

  - name: a power brake is a fault, and the software power cap is none
    interval: 30s
    input_series:
      - series: 'train_gpu_throttled{job="gpt", train_run_id="r", train_rank="0", host_name="n0", hw_id="GPU-0", train_gpu_throttle_reason="power"}'
        values: 1x30
      - series: 'train_gpu_throttled{job="gpt", train_run_id="r", train_rank="0", host_name="n0", hw_id="GPU-0", train_gpu_throttle_reason="power_brake"}'
        values: 0x30
      - series: 'train_gpu_throttled{job="gpt", train_run_id="r", train_rank="1", host_name="n0", hw_id="GPU-1", train_gpu_throttle_reason="power_brake"}'
        values: 1x30
    alert_rule_test:
      - alertname: GpuThrottled
        eval_time: 6m
        exp_alerts:
          - exp_labels:
              {severity: warning, job: gpt, train_run_id: r, train_rank: "1", host_name: n0,
               hw_id: GPU-1, train_gpu_throttle_reason: power_brake}
            exp_annotations:
              summary: The GPU of rank 1 on n0 has lowered its clocks (power_brake).

  - name: a finding that lasts is a warning, and a loss that is not finite is critical at once
    interval: 30s
    input_series:
      - {series: 'train_finding{job="gpt", train_run_id="r", train_finding_kind="slowdown"}', values: 1x30}
      - {series: 'train_finding{job="gpt", train_run_id="r", train_finding_kind="gc_pause"}', values: 1x9 0x20}
      - {series: 'train_finding{job="gpt", train_run_id="r", train_finding_kind="nonfinite_loss"}', values: 0x19 1x10}
    alert_rule_test:
      - {alertname: LossNotFinite, eval_time: 9m, exp_alerts: []}
      - alertname: LossNotFinite
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job: gpt, train_run_id: r}
            exp_annotations: {summary: The loss of run r is NaN or infinite.}
      - alertname: RunHasFinding
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, job: gpt, train_run_id: r, train_finding_kind: slowdown}
            exp_annotations: {summary: Run r has the finding slowdown.}

  - name: a GPU that stays hot is named; a warm one and a short spike are not
    interval: 30s
    input_series:
      - series: 'hw_temperature_celsius{job="gpt", train_run_id="r", train_rank="0", host_name="n0", hw_type="gpu", hw_id="GPU-0"}'
        values: 91x30
      - series: 'hw_temperature_celsius{job="gpt", train_run_id="r", train_rank="1", host_name="n0", hw_type="gpu", hw_id="GPU-1"}'
        values: 78x30
      - series: 'hw_temperature_celsius{job="gpt", train_run_id="r", train_rank="2", host_name="n0", hw_type="gpu", hw_id="GPU-2"}'
        values: 70x9 95x3 70x16
    alert_rule_test:
      - alertname: GpuHot
        eval_time: 6m
        exp_alerts:
          - exp_labels:
              {severity: warning, job: gpt, train_run_id: r, train_rank: "0", host_name: n0,
               hw_id: GPU-0}
            exp_annotations: {summary: The GPU of rank 0 on n0 is at 91 °C.}
