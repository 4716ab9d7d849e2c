"""Splits a GPU's time in a trace, and says what the host did while the GPU was idle."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from otel_train.diagnose.profiles.events import (
    COPY,
    KERNEL,
    NONE,
    OPERATOR,
    PYTHON,
    RUNTIME,
    Cover,
    Events,
    Indices,
    Mask,
    Times,
)
from otel_train.diagnose.profiles.origins import Frame, Origins

LONG_GAP_US = 1000
_MOST_GAPS = 1000
_COLLECTIVES = r"(?i)^(void )?(nccl|rccl|msccl)"
_SYNCS = r"(Stream|Device|Event|Ctx)Synchronize|^(cuda|hip)Memcpy(WithStream|DtoH|HtoD)?$"
_FP32 = (
    r"sgemm|scudnn|grad\w*_engine\w*<float, (float, )?\d|gemm_f32f32_f32f32|f32f32_f32f32_f32"
    r"|^Cijk_[A-Za-z]+_[A-Za-z]+_S_?B_|^igemm_\w+_fp32"
)
_REDUCED = (
    r"tf32|tensorop|nvjet|[hs](884|1688|16816)|(gemm|conv|xmma|cudnn).*(f16|fp16|half|e4m3)"
    r"|^Cijk_[A-Za-z]+_[A-Za-z]+_([HBF]|S_MX)"
)

HostWork = tuple[Frame | None, str | None]
"""A function, and what it had called."""


@dataclass(frozen=True, slots=True)
class Sync:
    """The host's waits for the GPU at one place."""

    name: str
    operator: str | None
    frame: Frame | None
    calls: int
    seconds: float
    idle_seconds: float
    """The idle time that followed, as far as the host could have got ahead without the wait."""


@dataclass(frozen=True, kw_only=True, slots=True)
class GpuTime:
    total_seconds: float
    compute_seconds: float
    exposed_communication_seconds: float
    exposed_copy_seconds: float
    idle_seconds: float
    hidden_seconds: float
    """Gaps in which a graph ran whose kernels the trace lacks. They are not idle time."""
    idle_causes: dict[str, float]
    """The idle seconds by cause: `loader`, `syncs`, `launches` for short gaps, `host` for long
    ones, and `queued` for long ones after the host had launched the next work."""
    median_kernel_seconds: float
    fp32_seconds: float
    reduced_seconds: float
    """These two are the matrix products and convolutions in fp32, and in TF32 or fewer bits."""
    devices: int
    has_tensor_cores: bool


class Gpu:
    """The GPU's side of a trace that has GPU events. `main` selects the training thread."""

    def __init__(self, events: Events, origins: Origins, main: Mask, loader: Cover) -> None:
        self._events, self._origins, self._main = events, origins, main
        self.work: Mask = events["kind"] >= KERNEL
        self.collectives = events.named(KERNEL, _COLLECTIVES)
        self.launch = _launches(events, self.work)
        """For each GPU event, the host's call that launched it, or NONE."""
        launched = self.launch != NONE
        bounds = launched if launched.any() else self.work
        self._first, self._last = events["start"][bounds].min(), events["end"][bounds].max()
        busy = self._cover(self.work)
        self._starts, self._ends = busy.ends[:-1], busy.starts[1:]
        hidden = self._hidden_gaps()
        gaps = np.where(hidden, 0, self._ends - self._starts)
        long = gaps >= LONG_GAP_US
        queued = np.where(long, self._queued().clip(0, gaps), 0)
        in_loader = loader.between(self._starts, self._starts + gaps - queued)
        self._left = np.maximum(gaps - queued - in_loader, 0)
        """What is still unexplained of each gap."""
        self.syncs = self._syncs()
        self.host_work = self._host_work(np.flatnonzero(long))
        """The seconds of long gaps, by what the host did in them."""
        causes = {
            "loader": float(in_loader.sum()) / 1e6,
            "syncs": sum(each.idle_seconds for each in self.syncs),
            "launches": float(self._left[~long].sum()) / 1e6,
            "host": float(self._left[long].sum()) / 1e6,
            "queued": float(queued.sum()) / 1e6,
        }
        self.time = self._time(busy, causes, float((self._ends - self._starts)[hidden].sum()) / 1e6)

    def _cover(self, which: Mask) -> Cover:
        starts, ends = (self._events[key][which] for key in ("start", "end"))
        return Cover(starts.clip(self._first, self._last), ends.clip(self._first, self._last))

    def _time(self, busy: Cover, causes: dict[str, float], hidden_s: float) -> GpuTime:
        events = self._events
        kernels = self.work & (events["kind"] != COPY)
        computing = kernels & ~self.collectives
        compute_s, kernels_s = self._cover(computing).seconds, self._cover(kernels).seconds
        lengths = (events["end"] - events["start"])[computing & (events["kind"] == KERNEL)]
        reduced = events.named(KERNEL, _REDUCED)
        return GpuTime(
            total_seconds=float(self._last - self._first) / 1e6,
            compute_seconds=compute_s,
            exposed_communication_seconds=max(0.0, kernels_s - compute_s),
            exposed_copy_seconds=max(0.0, busy.seconds - kernels_s),
            idle_seconds=sum(causes.values()),
            hidden_seconds=hidden_s,
            idle_causes=causes,
            median_kernel_seconds=float(np.median(lengths)) / 1e6 if len(lengths) else 0.0,
            fp32_seconds=self._cover(events.named(KERNEL, _FP32) & ~reduced).seconds,
            reduced_seconds=self._cover(reduced).seconds,
            devices=len(np.unique(events["thread"][self.work])),
            has_tensor_cores=events.tensor_cores,
        )

    def _queued(self) -> Times:
        """Return, for each gap, how long before its end the work that ends it was launched."""
        work = np.flatnonzero(self.work)
        launch = self.launch[work[np.searchsorted(self._events["start"][work], self._ends)]]
        # Work without a launch was queued before the profile began, unless no work has one.
        unknown = -np.inf if (self.launch != NONE).any() else np.inf
        launched: Times = np.where(launch == NONE, unknown, self._events["end"][launch])
        return self._ends - launched

    def _hidden_gaps(self) -> Mask:
        """Select the gaps in which a graph may have run that has no kernels in the trace: those
        before the first work that was launched after it."""
        events, hidden = self._events, np.zeros(len(self._starts), bool)
        graphs = np.setdiff1d(np.flatnonzero(events.named(RUNTIME, "GraphLaunch")), self.launch)
        later = np.flatnonzero(self.launch != NONE)
        later = later[np.argsort(self.launch[later], kind="stable")]
        for graph, following in zip(
            graphs, np.searchsorted(self.launch[later], graphs), strict=True
        ):
            until = events["start"][later[following]] if following < len(later) else np.inf
            first, stop = np.searchsorted(self._ends, [events["start"][graph], until], "right")
            hidden[first:stop] = True
        return hidden

    def _syncs(self) -> list[Sync]:
        """Sum up the waits by place, and take the idle time that they explain out of the gaps."""
        events, origins = self._events, self._origins
        launching = np.isin(events["thread"], events["thread"][self.launch[self.launch != NONE]])
        # The profiler itself waits for the GPU when it starts and when it stops.
        inside = (events["end"] > self._first) & (events["end"] < self._last)
        waiting = events.named(RUNTIME, _SYNCS) & launching & (inside | (origins.operator != NONE))
        waits = np.flatnonzero(waiting)
        # A copy to pageable memory does the waiting for the sync that follows it.
        copies = np.flatnonzero(events.named(RUNTIME, "MemcpyAsync") & (origins.operator != NONE))
        copied = dict(zip(origins.operator[copies].tolist(), _lengths(events, copies), strict=True))
        # The gap that a wait opens begins a little before the host wakes up.
        firsts = np.searchsorted(self._ends, events["end"][waits], "right").tolist()
        sums: dict[tuple[str, str | None, Frame | None], Times] = defaultdict(lambda: np.zeros(3))
        for at, (wait, waited) in enumerate(
            zip(waits.tolist(), _lengths(events, waits), strict=True)
        ):
            waited += copied.pop(int(origins.operator[wait]), 0.0)
            gaps = self._left[firsts[at] : firsts[at + 1] if at + 1 < len(firsts) else None]
            saved = np.diff(np.minimum(np.cumsum(gaps), waited), prepend=0)
            gaps -= np.minimum(saved, gaps)
            key = events.name(wait), self._outermost_operator(wait), origins.of(wait).frame
            sums[key] += 1, waited / 1e6, saved.sum() / 1e6
        found = [Sync(*key, int(n), float(s), float(idle)) for key, (n, s, idle) in sums.items()]
        return sorted(found, key=lambda each: (-each.idle_seconds, -each.seconds))

    def _outermost_operator(self, event: int) -> str | None:
        """Return `aten::item`, say, and not the `aten::_local_scalar_dense` inside it."""
        name, parents, kinds = None, self._origins.parent, self._events["kind"]
        event = self._origins.operator[event]
        while event != NONE and kinds[event] == OPERATOR:
            if name is None or self._events.name(event).startswith("aten::"):
                name = self._events.name(event)
            event = parents[event]
        return name

    def _host_work(self, gaps: Indices) -> dict[HostWork, float]:
        """Look at what the training thread does in the middle of each of the longest gaps."""
        events, origins = self._events, self._origins
        own, found = np.flatnonzero(self._main), defaultdict[HostWork, float](float)
        gaps = gaps[np.argsort(-self._left[gaps])[:_MOST_GAPS]]
        middles = self._ends[gaps] - self._left[gaps] / 2
        latest = np.searchsorted(events["start"][own], middles) - 1
        for gap, middle, at in zip(gaps, middles, latest, strict=True):
            event = own[at] if at >= 0 else NONE
            while event != NONE and events["end"][event] < middle:
                event = origins.parent[event]
            if event != NONE:
                name = self._outermost_operator(event) or events.name(event)
                says_little = name.startswith("ProfilerStep#") or (
                    events["kind"][event] == PYTHON and not name.startswith("<")
                )
                key = origins.of(event).frame, None if says_little else name
                found[key] += float(self._left[gap]) / 1e6
        return found


def _lengths(events: Events, which: Indices) -> list[float]:
    return list((events["end"][which] - events["start"][which]).tolist())


def _launches(events: Events, work: Mask) -> Indices:
    links, launch = events["link"], np.full(len(work), NONE, np.intp)
    calls = np.flatnonzero((events["kind"] == RUNTIME) & (links != NONE))
    if len(calls):
        calls = calls[np.argsort(links[calls], kind="stable")]
        nearest = calls[np.searchsorted(links[calls], links[work]).clip(max=len(calls) - 1)]
        launch[work] = np.where(links[nearest] == links[work], nearest, NONE)
    return launch
