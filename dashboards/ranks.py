"""The Ranks dashboard: which rank is slow, in which phase, and whether its GPU is to blame."""

from grafana_foundation_sdk.builders.dashboard import Dashboard, Row

from dashboards import queries
from dashboards.panels import frame, lines, rank_bars, rank_heat_map
from otel_train.base.phases import STEP_PHASES, WAIT_PHASES

GPU_READINGS = [
    ("GPU temperature", "celsius", "hw_temperature_celsius"),
    ("GPU utilisation", "percentunit", "hw_gpu_utilization_ratio"),
    ("GPU power", "watt", "hw_power_watts"),
    ("GPU memory", "bytes", "hw_gpu_memory_usage_bytes"),
]

HOST_READINGS = [
    ("Host memory", "bytes", "train_host_memory_bytes", "What the rank's process holds."),
    (
        "Workers' memory",
        "bytes",
        "train_host_workers_memory_bytes",
        "The sum over its loader's workers, without the pages that they share.",
    ),
    ("Free memory", "bytes", "train_host_memory_free_bytes", "Under the nearest limit."),
    ("CPU use", "none", "train_host_cpu", "In cores, with its workers."),
    (
        "Waiting for a core",
        "percentunit",
        "train_host_cpu_wait_ratio",
        "The share of the time in which the training thread could run, and had no core.",
    ),
    (
        "Workers waiting for a core",
        "percentunit",
        "train_host_workers_wait_ratio",
        "The same for the average worker.",
    ),
    ("Busy threads", "none", "train_host_threads", "Of the rank and its workers."),
    ("Cores", "none", "train_host_cores", "Those that the rank may use, and may have to share."),
]


def build() -> Dashboard:
    board = frame("otel-train-ranks", "Ranks")
    board.with_panel(
        rank_bars(
            "Slowest ranks",
            "A rank's own work in a step, over the time shown. Its waits for others are left "
            "out, and so are phases with unseen waits.",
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
    hidden = f"count by (train_phase) ({queries.latest('train_phase_hidden_waits')})"
    board.with_panel(
        lines(
            "Phases with unseen waits",
            "How many ranks wait for others inside a phase where that cannot be timed, as in a "
            "compiled graph. A long time in such a phase is no sign of a slow rank. Empty: none.",
            "none",
            {"{{train_phase}}": hidden},
        ).min(0)
    )
    for phase in STEP_PHASES:
        about = (
            "A wait for other ranks: the straggler is the rank that waits least."
            if phase in WAIT_PHASES
            else "A rank's own work, unless the phase has unseen waits: the straggler is the "
            "rank that takes longest."
        )
        board.with_panel(rank_heat_map(phase, about, "s", queries.per_step((phase,))))

    board.with_row(Row("Hosts"))
    for title, unit, metric, about in HOST_READINGS:
        board.with_panel(rank_heat_map(title, about, unit, queries.by_rank(metric)))

    board.with_row(Row("GPU health"))
    for title, unit, metric in GPU_READINGS:
        board.with_panel(rank_heat_map(title, "From NVML.", unit, queries.by_rank(metric)))
    throttled = f"sum by (train_gpu_throttle_reason) ({queries.latest('train_gpu_throttled')})"
    board.with_panel(
        lines(
            "Throttled GPUs",
            "How many GPUs have lowered their clocks, by reason. `power` is the software power "
            "cap, which is normal under load.",
            "none",
            {"{{train_gpu_throttle_reason}}": throttled},
        ).min(0)
    )
    board.with_panel(
        rank_heat_map(
            "Throttled ranks",
            "1 while the rank's GPU has lowered its clocks because of a fault.",
            "none",
            queries.by_rank("train_gpu_throttled", 'train_gpu_throttle_reason!="power"'),
        )
    )
    return board
