"""The Run dashboard: how the job as a whole is doing."""

from grafana_foundation_sdk.builders.dashboard import Dashboard, Row

from dashboards import queries
from dashboards.panels import by_phase, frame, lines, names, number, stacked
from dashboards.queries import latest
from otel_train.base.phases import PAUSES, STEP_PHASES, WAIT_PHASES


def build() -> Dashboard:
    headline = [
        number("Step", "Optimizer updates done.", "none", f"max({latest('train_step')})"),
        number("Step time", "Mean, without validation and checkpoints.", "s", queries.step_time()),
        number(
            "Goodput",
            "The share of the time that went into useful training.",
            "percentunit",
            f"max({latest('train_goodput_ratio')})",
        ),
        number(
            "Ranks training",
            "Ranks that are reporting from inside a training loop.",
            "none",
            f"sum({queries.by_rank('train_running')})",
            now=True,
        ),
        number(
            "Ranks hung",
            "Ranks whose watchdog reports a hang, including those that wait for the culprit.",
            "none",
            f"sum({queries.by_rank('train_hung')})",
            now=True,
        ),
        number(
            "Last straggler",
            "The rank last named as the straggler in the time shown. See the Ranks dashboard.",
            "none",
            f"max({latest('train_straggler_rank')})",
        ),
    ]
    headline += [
        names(
            "Stuck ranks",
            "The ranks that have held the job up in a hang, in the time shown.",
            "rank {{train_culprit_rank}} on {{train_culprit_host}} ({{train_culprit_kind}})",
            queries.culprits(),
        ),
        names(
            "Silent ranks",
            "Ranks that have stopped reporting in mid-training: dead, frozen or cut off.",
            "rank {{train_rank}} on {{host_name}}",
            queries.silent_ranks(),
        ),
    ]
    headline.append(
        lines(
            "Findings",
            "1 while the live diagnosis has that finding. Rank 0's log and `otel-train report` "
            "have the evidence and the advice. Empty: there has been none.",
            "none",
            {"{{train_finding_kind}}": f"max by (train_finding_kind) ({latest('train_finding')})"},
        )
        .min(0)
        .span(24)
    )
    speed = [
        by_phase(
            stacked(
                "Step time by phase",
                f"Mean over the ranks. {' and '.join(WAIT_PHASES)} are waits for others.",
                "s",
                {"{{train_phase}}": queries.step_time_by_phase()},
            ),
            STEP_PHASES,
        ),
        lines(
            "Step time percentiles",
            "Estimated from the buckets of a histogram.",
            "s",
            {f"p{share * 100:g}": queries.step_time_quantile(share) for share in (0.5, 0.95, 0.99)},
        ),
        lines(
            "Tokens per second",
            "By the wall clock. Ranks that share a batch count once. Needs ot.log(tokens=...).",
            "short",
            {"tokens": queries.throughput("train_tokens_total")},
        ),
        lines(
            "Samples per second",
            "By the wall clock. Ranks that share a batch count once.",
            "short",
            {"samples": queries.throughput("train_samples_total")},
        ),
        lines(
            "Loss",
            "The mean of the ranks' latest finite values. Needs ot.log(loss=...).",
            "none",
            {"{{train_mode}}": f"avg by (train_mode) ({latest('train_loss')})"},
        ).span(24),
    ]
    checkpoints = [
        lines(
            "Checkpoint time",
            "How long the last save blocked training, on the slowest rank.",
            "s",
            {"last save": f"max({latest('train_checkpoint_duration_seconds')})"},
        ),
        lines(
            "Checkpoint size",
            "The largest size that a rank reported for its last save.",
            "bytes",
            {"last save": f"max({latest('train_checkpoint_size_bytes')})"},
        ),
        lines(
            "Time outside steps",
            "The share of the wall clock, on the rank where it is largest.",
            "percentunit",
            {"{{train_phase}}": queries.share_of_time(PAUSES)},
        ),
    ]
    health = [
        lines(
            "Spans not delivered",
            "A backlog waits in the ranks' journals; dropped spans are gone.",
            "short",
            {
                "backlog": f"sum({latest('otel_train_spans_backlog')})",
                "dropped": f"sum({latest('otel_train_spans_dropped_total')})",
            },
        ),
        lines(
            "Collector queue",
            "How full the queue on disk is, for all runs. It grows when Jaeger cannot keep up.",
            "percentunit",
            {"{{exporter}}": "otelcol_exporter_queue_size / otelcol_exporter_queue_capacity"},
        ),
    ]

    board = frame("otel-train-run", "Run")
    for panel in headline:
        board.with_panel(panel)
    board.with_row(Row("Training"))
    for panel in speed:
        board.with_panel(panel)
    board.with_row(Row("Checkpoints and validation"))
    for panel in checkpoints:
        board.with_panel(panel.span(8))
    board.with_row(Row("Telemetry"))
    for panel in health:
        board.with_panel(panel)
    return board
