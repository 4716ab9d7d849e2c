"""The Ranks dashboard: which rank is slow, in which phase, and whether its GPU is to blame."""

from grafana_foundation_sdk.builders.dashboard import Dashboard, Row

from dashboards import queries
from dashboards.panels import frame, lines, rank_bars, rank_heat_map
from otel_train import schema

GPU_READINGS = [
    ("GPU temperature", "celsius", "hw_temperature_celsius"),
    ("GPU utilisation", "percentunit", "hw_gpu_utilization_ratio"),
    ("GPU power", "watt", "hw_power_watts"),
    ("GPU memory", "bytes", "hw_gpu_memory_usage_bytes"),
]


def build() -> Dashboard:
    board = frame("otel-train-ranks", "Ranks")
    board.with_panel(
        rank_bars(
            "Slowest ranks",
            "A rank's own work in a step, without its waits for others, over the time shown.",
            "s",
            queries.slowest_ranks(),
        )
    )
    board.with_panel(
        lines(
            "Cost of the straggler",
            "What the rank that the live diagnosis names adds to each step. Empty: none is named.",
            "s",
            {"per step": f"max({queries.latest('train_straggler_cost_seconds')})"},
        ).min(0)
    )

    board.with_row(Row("Time per step in each phase"))
    for phase in schema.STEP_PHASES:
        about = (
            "A wait for other ranks: the straggler is the rank that waits least."
            if phase in schema.WAIT_PHASES
            else "A rank's own work: the straggler is the rank that takes longest."
        )
        board.with_panel(rank_heat_map(phase, about, "s", queries.per_step((phase,))))

    board.with_row(Row("GPU health"))
    for title, unit, metric in GPU_READINGS:
        board.with_panel(rank_heat_map(title, "From NVML.", unit, queries.by_rank(metric)))
    throttled = f"sum by (train_gpu_throttle_reason) ({queries.latest('train_gpu_throttled')})"
    board.with_panel(
        lines(
            "Throttled GPUs",
            "How many GPUs have lowered their clocks, by reason.",
            "none",
            {"{{train_gpu_throttle_reason}}": throttled},
        ).min(0)
    )
    board.with_panel(
        rank_heat_map(
            "Throttled ranks",
            "1 while the rank's GPU has lowered its clocks, for any reason.",
            "none",
            queries.by_rank("train_gpu_throttled"),
        )
    )
    return board
