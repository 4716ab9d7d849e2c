"""The everyday questions about a launch: throughput, loss, memory, and where its time goes."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from otel_train.base import schema
from otel_train.base.phases import PHASES, STEP_PHASES
from otel_train.diagnose import robust
from otel_train.diagnose.failures import progress
from otel_train.diagnose.robust import Floats
from otel_train.diagnose.table import code
from otel_train.diagnose.table.code import CodePlace
from otel_train.diagnose.table.timings import GPU_MEMORY, GPU_MEMORY_FREE, Timings
from otel_train.sensors.nvml import peak_tflops
from otel_train.store.reader.launch import Launch
from otel_train.store.reader.spans import number
from otel_train.views.figures.step_setup import step_setup


@dataclass(frozen=True, slots=True)
class Throughput:
    """The whole job's rates during its steps. Ranks that share a batch count once."""

    samples_per_second: float | None = None
    tokens_per_second: float | None = None
    mfu: float | None = None


@dataclass(frozen=True, slots=True)
class Loss:
    first: float
    last: float


@dataclass(frozen=True, slots=True)
class Memory:
    """The most that one rank was seen to use."""

    host_bytes: float | None = None
    workers_bytes: float | None = None
    gpu_bytes: float | None = None


class Overview:
    def __init__(self, launch: Launch) -> None:
        self._table = table = launch.table
        self.throughput, self.memory = Throughput(), Memory()
        self.code: dict[str, list[CodePlace]] = {}
        """Each phase's places, with their means over the ranks."""
        self.setup = step_setup(table)
        self.untimed = False
        """Whether it ran on a device that we cannot time."""
        self.spans: dict[str, float] = {}
        """Mean seconds per step in the user's own spans, the longest first."""
        self.on_gpu = any(schema.GPU_UUID in each for each in launch.resources)
        ranks = table.ranks.numbers.tolist()
        self.loss = _loss(table.code.of(ranks))
        self.remarks = {r for kept in table.code.of(ranks) for each in kept for r in each.remarks}
        if table.steps > table.warm_up.columns:
            timings = table.whole()
            self.throughput, self.memory = throughput(launch, timings), memory(launch, timings)
            self.code = _code(table.code, timings)
            self.spans = _spans(table.code.of(ranks))
            self.untimed = timings.known(schema.UNTIMED_DEVICE)

    def code_on(self, rank: int | None) -> dict[str, list[CodePlace]]:
        """Return one rank's places, or the means if it has no samples."""
        timings = self._table.whole()
        rows = np.flatnonzero(timings.ranks.numbers == rank)
        known = self.code and rows.size and timings.of_rows(rows).recorded(STEP_PHASES)
        return (known and _code(self._table.code, timings.of_rows(rows))) or self.code


def throughput(launch: Launch, timings: Timings) -> Throughput:
    """Return the whole job's counts in these steps of the launch, over their wall time.

    A replica whose input ends early counts like the others. If a rank has no steps at all, its
    replica is unknown, and so are the job's rates.
    """
    seconds, resources, table = timings.mean_step_s(), _resources(launch), launch.table
    replicas = [str(each.get(schema.REPLICA, each.get(schema.RANK))) for each in resources]
    states = [launch.progress[rank].state for rank in timings.ranks.numbers.tolist()]
    lost = np.isnan(timings[schema.OTHER]).all(axis=1) & (np.array(states) != progress.FINISHED)

    def per_second(column: str) -> float | None:
        by_replica: dict[str, float] = {}
        for replica, mean in zip(replicas, robust.row_means(timings[column]).tolist(), strict=True):
            if not math.isnan(mean):
                by_replica.setdefault(replica, mean)
        if not (by_replica and seconds > 0):
            return None
        missing = np.flatnonzero(lost & ~np.isnan(table.last_reading(column)[table.recorded]))
        count = len(by_replica.keys() | {replicas[row] for row in missing})
        return sum(by_replica.values()) * count / len(by_replica) / seconds

    tokens, first = per_second(schema.TOKENS), resources[0]
    peak = first.get(schema.PEAK_TFLOPS) or peak_tflops(str(first.get(schema.GPU_NAME, "")))
    flops = number(first.get(schema.FLOPS_PER_TOKEN)) * (tokens or math.nan) / len(resources)
    mfu = flops / (number(peak) * 1e12) if number(peak) > 0 else math.nan
    rates = (
        (per_second(schema.SAMPLES), tokens)
        if len(resources) >= launch.world_size
        else (None, None)
    )
    return Throughput(*rates, mfu if math.isfinite(mfu) else None)


def rank_throughputs(timings: Timings, column: str) -> Floats:
    """Return the same for each rank and step alone. `column` is that of the tokens or samples."""
    seconds = timings.total(STEP_PHASES)
    return timings[column] / np.where(seconds > 0, seconds, np.nan)


def memory(launch: Launch, timings: Timings) -> Memory:
    totals = np.array([[number(each.get(schema.GPU_MEMORY_TOTAL))] for each in _resources(launch)])
    on_gpu = timings[schema.GPU_MEMORY_PEAK]
    if not timings.known(schema.GPU_MEMORY_PEAK):
        # Older runs stored the memory above the peak instead.
        on_gpu = np.fmax(totals - timings[GPU_MEMORY_FREE], timings[GPU_MEMORY])
    tables = timings[schema.HOST_MEMORY], timings[schema.HOST_WORKERS_MEMORY], on_gpu
    most = [float(np.fmax.reduce(table, axis=None)) for table in tables]
    return Memory(*(each if 0 < each < math.inf else None for each in most))


def _resources(launch: Launch) -> list[dict[str, object]]:
    return [launch.resources[row] for row in launch.table.recorded]


def _loss(ranks: list[code.KeptNotes]) -> Loss | None:
    known = [[loss for notes in kept for loss in notes.losses] for kept in ranks]
    ends = [(losses[0], losses[-1]) for losses in known if losses]
    return Loss(*map(statistics.mean, zip(*ends, strict=True))) if ends else None


def _scaled_costs(samples: code.Code, timings: Timings) -> dict[str, code.Costs]:
    """Return each phase's places. The samples give their shares, and the table the total time."""
    costs, scaled = samples.by_phase(timings.ranks.numbers.tolist(), timings.stretch()), {}
    for phase in PHASES:
        if sampled_s := sum(costs.get(phase, {}).values()):
            exact = timings.recorded((phase,)) and not timings.known(GPU_MEMORY)
            scale = robust.mean(timings[phase]) / sampled_s if exact else 1.0
            scaled[phase] = {place: seconds * scale for place, seconds in costs[phase].items()}
    return scaled


def _code(samples: code.Code, timings: Timings) -> dict[str, list[CodePlace]]:
    costs = _scaled_costs(samples, timings)
    found = {phase: code.costliest(each, sum(each.values())) for phase, each in costs.items()}
    return {phase: places for phase, places in found.items() if places}


def _spans(ranks: list[code.KeptNotes]) -> dict[str, float]:
    seconds: dict[str, float] = defaultdict(float)
    steps = 0
    for notes in (notes for kept in ranks for notes in kept):
        steps += notes.timed_steps
        for name, spent_s in notes.spans.items():
            seconds[name] += spent_s
    longest = sorted(seconds, key=lambda name: -seconds[name])[: code.MOST_PLACES * 2]
    return {name: seconds[name] / steps for name in longest if steps > 0}
