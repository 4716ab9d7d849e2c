"""A simulated synchronous job: plant delays in its work, and the waits follow from them."""

from dataclasses import dataclass, field

import numpy as np

from otel_train.base.phases import PAUSES, STEP_PHASES
from otel_train.diagnose import diagnosis
from otel_train.diagnose.table import rows
from otel_train.diagnose.table.table import StepTable
from otel_train.diagnose.table.timings import Ranks, Timings
from otel_train.views.live import RankRows

USUAL_S = {
    "dataloading": 0.005,
    "forward": 0.030,
    "backward": 0.055,
    "optimizer_step": 0.008,
    "other": 0.002,
}
BEFORE_SYNC = ("dataloading", "forward", "backward")
AFTER_SYNC = ("optimizer_step", "other")
RANKS_PER_HOST = 8


@dataclass(kw_only=True)
class Job:
    """Tables have a row for each rank and a column for each step."""

    work: dict[str, np.ndarray]
    communication_s: float = 0.004
    stages: np.ndarray
    layout_known: bool = False
    first_step: int = 0
    gc_s: np.ndarray
    """Part of forward."""
    tokens: np.ndarray
    temperature_c: np.ndarray
    throttled: dict[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def healthy(cls, ranks=4, steps=100, *, seed=0, noise=0.03, spikes=0.0, usual_s=USUAL_S):
        """`noise` is each phase's relative deviation, half of whose variance the phases of a step
        share. `spikes` is the chance that a step of a rank has one phase take 2 to 10 times as
        long."""
        rng = np.random.default_rng(seed)
        shape = (ranks, steps)
        shared = rng.standard_normal(shape)
        spiked = np.where(rng.random(shape) < spikes, rng.integers(len(usual_s), size=shape), -1)
        work = {}
        for index, (phase, seconds) in enumerate(usual_s.items()):
            factor = np.exp(noise * (shared + rng.standard_normal(shape)) / np.sqrt(2))
            work[phase] = seconds * factor * np.where(spiked == index, rng.uniform(2, 10, shape), 1)
        return cls(
            work=work,
            stages=np.zeros(ranks, dtype=int),
            gc_s=np.zeros(shape),
            tokens=np.full(shape, np.nan),
            temperature_c=np.full(shape, np.nan),
        )

    @property
    def shape(self):
        return self.gc_s.shape

    def host(self, rank):
        return f"node{rank // RANKS_PER_HOST}"

    def seconds(self):
        """Return every phase's table, with each rank waiting for the last to finish backward."""
        arrivals = sum(self.work[phase] for phase in BEFORE_SYNC)
        arrivals[:, 1:] += sum(self.work[phase] for phase in AFTER_SYNC)[:, :-1]
        waits = arrivals.max(axis=0) - arrivals + self.communication_s
        nothing = {phase: np.zeros(self.shape) for phase in STEP_PHASES}
        return nothing | {p: t.copy() for p, t in self.work.items()} | {"gradient_sync": waits}

    def step_s(self):
        """Return the length of each step."""
        return sum(self.seconds().values()).mean(axis=0)

    def timings(self):
        ranks, steps = self.shape
        numbers = self.first_step + np.arange(steps)
        return Timings(
            ranks=Ranks(
                numbers=np.arange(ranks),
                hosts=[self.host(rank) for rank in range(ranks)],
                stages=self.stages,
                layout_known=self.layout_known,
            ),
            first_steps=numbers,
            last_steps=numbers,
            tables=self.seconds()
            | {"gc": self.gc_s, "train.tokens": self.tokens, "gpu.temperature": self.temperature_c}
            | {rows.THROTTLED[reason]: at * 1.0 for reason, at in self.throttled.items()},
        )


def table_of(timings, columns=1 << 15, at_once=1000):
    """Return the table that these timings fill, given `at_once` steps at a time."""
    table = StepTable(timings.ranks, columns=columns, warm_up_steps=0)
    lengths = np.nansum(timings.total(STEP_PHASES + PAUSES), axis=1)
    table.starts_s, table.ends_s = 0 * lengths, lengths
    for start in range(0, timings.columns, at_once):
        part = timings.select(slice(start, start + at_once))
        places, at = np.nonzero(~np.isnan(part["other"]))
        values = [0 * at, part.first_steps[at], *(t[places, at] for t in part.tables.values())]
        table.add(places, np.array(values), list(part.tables))
    return table


def diagnose(timings, **options):
    return diagnosis.diagnose(table_of(timings, **options))


def windows(timings, size):
    """Yield what rank 0 would get from the ranks every `size` steps."""
    who, names = timings.ranks, [name for name in timings.tables if timings[name].any()]
    ends_ns = 10**18 + np.cumsum(timings.total(STEP_PHASES + PAUSES) * 1e9, axis=1)
    packers = [rows.RowPacker(10**18) for _ in who.hosts]
    for start in range(0, timings.columns, size):
        part, window = timings.select(slice(start, start + size)), []
        values = np.stack([part[name] for name in names], axis=2).tolist()
        for rank, packer in enumerate(packers):
            for step, row in zip(part.first_steps.tolist(), values[rank], strict=True):
                known = {name: v for name, v in zip(names, row, strict=True) if v == v}
                packer.rows.append((0, step, known))
            end_ns = int(ends_ns[rank, start + part.columns - 1])
            packed = packer.take({}, end_ns, end_ns)
            stage = int(who.stages[rank])
            window.append(RankRows(rank, who.hosts[rank], stage, who.layout_known, packed))
        yield window
