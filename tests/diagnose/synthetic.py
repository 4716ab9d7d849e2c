"""A simulated synchronous job: plant delays in its work, and the waits follow from them."""

from dataclasses import dataclass, field

import numpy as np

from otel_train import schema
from otel_train.diagnose.shapes import RankWindow
from otel_train.diagnose.timings import PHASES, Ranks, Timings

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
        nothing = {phase: np.zeros(self.shape) for phase in PHASES}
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
            seconds=self.seconds(),
            gc_s=self.gc_s,
            compile_s=np.zeros(self.shape),
            tokens=self.tokens,
            temperature_c=self.temperature_c,
            throttled=self.throttled,
        )

    def windows(self, size):
        """Yield what rank 0 would merge every `size` steps."""
        seconds = self.seconds()
        phases = (*schema.WORK_PHASES, *schema.WAIT_PHASES)
        for start in range(0, self.shape[1], size):
            part = np.array([seconds[phase][:, start : start + size] for phase in phases])
            sums, medians = part.sum(axis=2).T.tolist(), np.median(part, axis=2).T.tolist()
            yield [
                RankWindow(
                    rank=rank,
                    host=self.host(rank),
                    pipeline_stage=int(self.stages[rank]),
                    layout_known=self.layout_known,
                    first_step=start,
                    last_step=start + part.shape[2] - 1,
                    iterations=part.shape[2],
                    wall_s=sum(sums[rank]),
                    seconds=dict(zip(phases, sums[rank], strict=True)),
                    median_s=dict(zip(phases, medians[rank], strict=True)),
                    gc_s=float(self.gc_s[rank, start : start + size].sum()),
                    gpu_throttled=tuple(r for r, at in self.throttled.items() if at[rank, start]),
                )
                for rank in range(self.shape[0])
            ]
