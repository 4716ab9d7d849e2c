"""Sums up the events of one rank's trace, so that the events need not be kept."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from otel_train.diagnose.profiles.events import (
    ANNOTATION,
    KERNEL,
    NONE,
    OPERATOR,
    RUNTIME,
    Cover,
    Events,
    Indices,
    Mask,
    Times,
)
from otel_train.diagnose.profiles.gpu import Gpu, GpuTime, HostWork, Sync
from otel_train.diagnose.profiles.origins import Frame, Origin, Origins

_EMPTY_STEP = 0.05
"""After its last `step()`, the profiler opens a step that has less than this of a real one."""


@dataclass(frozen=True, slots=True)
class Cost:
    """An operator or a kernel, over the whole profile."""

    name: str
    calls: int
    seconds: float
    origin: Origin
    """Where the largest part of that time comes from."""
    origin_seconds: float


@dataclass(frozen=True, kw_only=True, slots=True)
class Profile:
    rank: int
    world_size: int
    host: str | None
    step_lengths_s: list[float]
    """Of the steps that the trace marks, on the host."""
    first_step: int
    seconds: float
    """How long the profiled work took."""
    gpu: GpuTime | None
    gpu_unrecorded: bool
    """The job seems to use a GPU, of which the trace has no events."""
    operators: list[Cost]
    kernels: list[Cost]
    syncs: list[Sync]
    host_work: dict[HostWork, float]
    """What the host did in the GPU's long gaps, in seconds."""
    functions: dict[Frame, float]
    """The training thread's seconds in each function, without the others that it calls."""
    compute_s: float
    loader_s: float
    """The training thread's time in a DataLoader."""
    loader_has_workers: bool
    waiting_s: float
    """The time in collectives, while nothing is computed."""
    collectives: int
    collective_s_by_step: list[float]

    @property
    def steps(self) -> int:
        return len(self.step_lengths_s)

    @property
    def step_s(self) -> float:
        """The mean step, or the whole profile if that marks no steps."""
        return self.per_step(self.seconds)

    def per_step(self, total: float) -> float:
        """Divide by the steps. A profile that marks none counts as one step."""
        return total / max(self.steps, 1)

    @property
    def total_s(self) -> float:
        """What shares are taken of."""
        return max(self.gpu.total_seconds if self.gpu else self.seconds, 1e-9)


def summarize(events: Events) -> Profile:
    origins, kinds, starts = Origins(events), events["kind"], events["start"]
    lengths = events["end"] - starts
    steps = np.flatnonzero(events.named(ANNOTATION, r"^ProfilerStep#\d{1,18}$"))
    if len(steps) > 1 and lengths[steps[-1]] < _EMPTY_STEP * np.median(lengths[steps[:-1]]):
        steps = steps[:-1]
    main = _training_thread(events, steps)
    loading = events.named(ANNOTATION, r"^enumerate\(DataLoader\)") & main
    loader, operators = Cover.of(events, loading), kinds == OPERATOR
    gpu = Gpu(events, origins, main, loader) if (kinds >= KERNEL).any() else None
    exchanges = events.named(ANNOTATION, "^gloo:")
    computing = operators & main & ~events.named(OPERATOR, "^c10d::|^_c10d_functional::wait")
    compute_s = Cover.of(events, computing).seconds
    waiting_s = max(0.0, Cover.of(events, computing | exchanges).seconds - compute_s)
    called = starts[exchanges]
    if gpu and gpu.collectives.any():
        exchanges, waiting_s = gpu.collectives, gpu.time.exposed_communication_seconds
        launches = gpu.launch[exchanges]
        called = np.where(launches == NONE, -np.inf, starts[launches])
    in_step = np.searchsorted(starts[steps], called, "right")
    begins, ends = starts[exchanges], events["end"][exchanges]
    by_step = (in_step == number + 1 for number in range(len(steps)))
    host_s = float(lengths[steps].sum()) / 1e6
    if not (len(steps) or gpu):
        timed = operators | (kinds == ANNOTATION) if operators.any() else main
        host_s = float(events["end"][timed].max() - starts[timed].min()) / 1e6
    on_gpu = events.named(ANNOTATION, "^nccl:").any() or (kinds == RUNTIME).any()
    return Profile(
        rank=events.rank,
        world_size=events.world_size,
        host=events.host,
        step_lengths_s=(lengths[steps] / 1e6).tolist(),
        first_step=int(events.name(steps[0]).partition("#")[2]) if len(steps) else 0,
        seconds=max(host_s, gpu.time.total_seconds if gpu else 0.0),
        gpu=gpu.time if gpu else None,
        gpu_unrecorded=gpu is None and bool(events.has_gpu or on_gpu),
        operators=_operators(events, origins, gpu),
        kernels=_kernels(events, origins, gpu) if gpu else [],
        syncs=gpu.syncs if gpu else [],
        host_work=gpu.host_work if gpu else {},
        functions=_functions(events, origins, main),
        compute_s=gpu.time.compute_seconds if gpu else compute_s,
        loader_s=loader.seconds,
        loader_has_workers=bool((loading & events.named(ANNOTATION, "MultiProcessing")).any()),
        waiting_s=waiting_s,
        collectives=int(exchanges.sum()),
        collective_s_by_step=[Cover(begins[own], ends[own]).seconds for own in by_step],
    )


def _training_thread(events: Events, steps: Indices) -> Mask:
    """Select the thread that marks the steps, or else the first to run an operator."""
    threads, host = events["thread"], events["kind"] < KERNEL
    candidates = (steps, np.flatnonzero(events["kind"] == OPERATOR), np.flatnonzero(host), [0])
    own: Mask = threads == threads[next(each[0] for each in candidates if len(each))]
    return own & host


def _own_times(events: Events, which: Indices, around: Indices) -> Times:
    """Return the time of these events, without that of the ones that they are `around`."""
    lengths, nested = (events["end"] - events["start"])[which], around != NONE
    inner = np.bincount(around[nested], lengths[nested], len(events.rows))
    own: Times = np.maximum(lengths - inner[which], 0)
    return own


def _operators(events: Events, origins: Origins, gpu: Gpu | None) -> list[Cost]:
    if gpu is None:
        which = np.flatnonzero(events["kind"] == OPERATOR)
        parents = origins.parent[which]
        times = _own_times(
            events, which, np.where(parents == NONE, NONE, origins.operator[parents])
        )
    else:
        work = np.flatnonzero(gpu.launch != NONE)
        work = work[origins.operator[gpu.launch[work]] != NONE]
        which, owner = np.unique(origins.operator[gpu.launch[work]], return_inverse=True)
        times = np.bincount(owner, (events["end"] - events["start"])[work]).astype(float)
    return _costs(events, origins, which, times, origins.origin[which])


def _kernels(events: Events, origins: Origins, gpu: Gpu) -> list[Cost]:
    which = np.flatnonzero(events["kind"] == KERNEL)
    sources = np.where(gpu.launch[which] == NONE, 0, origins.origin[gpu.launch[which]])
    return _costs(events, origins, which, (events["end"] - events["start"])[which], sources)


def _costs(
    events: Events, origins: Origins, which: Indices, times: Times, sources: Indices
) -> list[Cost]:
    """Add up the events by name. The costliest name comes first."""
    keys = events["name"][which].astype(np.int64) * len(origins.known) + sources
    pairs, pair, calls = np.unique(keys, return_inverse=True, return_counts=True)
    parts: dict[int, dict[Origin, float]] = defaultdict(dict)
    counts: Counter[int] = Counter()
    for key, seconds, count in zip(pairs, np.bincount(pair, times) / 1e6, calls, strict=True):
        name, source = divmod(int(key), len(origins.known))
        parts[name][origins.known[source]] = float(seconds)
        counts[name] += int(count)
    costs = [
        Cost(events.names[name], counts[name], sum(own.values()), *_largest(own))
        for name, own in parts.items()
    ]
    return sorted(costs, key=lambda each: (-each.seconds, each.name))


def _largest(seconds: dict[Origin, float]) -> tuple[Origin, float]:
    """Return the costliest kind of layer, or the one layer that has most of that kind's time."""
    alike: dict[Origin, list[Origin]] = defaultdict(list)
    for origin in seconds:
        alike[origin.of_any_layer()].append(origin)
    sums = {kind: sum(seconds[each] for each in layers) for kind, layers in alike.items()}
    kind = max(sums, key=sums.__getitem__)
    one = max(alike[kind], key=seconds.__getitem__)
    return (one, seconds[one]) if seconds[one] > sums[kind] / 2 else (kind, sums[kind])


def _functions(events: Events, origins: Origins, main: Mask) -> dict[Frame, float]:
    which = np.flatnonzero(main & (events["kind"] != ANNOTATION))
    found: dict[Frame, float] = defaultdict(float)
    times = np.bincount(origins.origin[which], _own_times(events, which, origins.parent[which]))
    for origin, microseconds in zip(origins.known, times.tolist(), strict=False):
        if origin.frame and microseconds:
            found[origin.frame] += microseconds / 1e6
    return found
