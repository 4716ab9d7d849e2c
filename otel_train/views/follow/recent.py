"""How the last launch is doing now: its step, and the means of its last few steps."""

import time
from dataclasses import replace

import numpy as np

from otel_train.base import schema
from otel_train.base.phases import PAUSES, STEP_PHASES, WAIT_PHASES, WORK_PHASES
from otel_train.diagnose import robust
from otel_train.diagnose.failures.progress import HEARTBEAT_S
from otel_train.diagnose.table import rows
from otel_train.diagnose.table.table import StepTable
from otel_train.diagnose.table.timings import HIDDEN_WAITS, NONFINITE, Floats
from otel_train.store.reader import spool
from otel_train.store.reader.follow.rank import FollowedRank
from otel_train.store.reader.follow.steps import Rows
from otel_train.store.reader.launch import Launch
from otel_train.views.overview import Overview, Throughput

_TIMES = [
    *(*STEP_PHASES, *PAUSES),
    *(rows.STARTUP, rows.IDLE, rows.OUTSIDE, rows.COMPILE_OUTSIDE),
]
_SHOWN = {*STEP_PHASES, *HIDDEN_WAITS.values(), schema.TOKENS, schema.SAMPLES, NONFINITE}


def last_step(ranks: list[FollowedRank]) -> tuple[int, float] | None:
    """Return the furthest step that has ended, and how many seconds ago that was."""
    first = max(ranks, key=lambda rank: rank.rows.reached, default=None)
    if first is None or first.rows.reached[1] < 0:
        return None
    since_step_s = float(spool.rests([first.rows], _TIMES)[2:].sum())
    since_step_s += (first.input.written_ns - first.rows.latest.end_ns) / 1e9
    since_written_s = time.time() - first.input.written_ns / 1e9
    if first.heard_s is not None:
        # We know about when it wrote. If its clock says otherwise, that clock is not ours.
        quiet_s = time.monotonic() - first.heard_s
        if not quiet_s - 1 <= since_written_s <= quiet_s + HEARTBEAT_S:
            since_written_s = quiet_s
    return int(first.rows.reached[1]), max(0.0, since_step_s + max(0.0, since_written_s))


class RecentSteps:
    """Means without the warm-up. The arrays have a value for each of `ranks`."""

    def __init__(self, launch: Launch, latest: Rows) -> None:
        rewinds, steps = latest.values[:2]
        warm_up = (rewinds == 0) & np.isin(steps, launch.table.warm_up.first_steps)
        table = StepTable(launch.table.ranks, columns=len(latest.distinct()) + 2, warm_up_steps=0)
        latest.only(_SHOWN).select(~warm_up).add_to(table)
        self.steps = table.steps
        self.ranks = table.ranks.of_rows(table.recorded)
        self.throughput = Throughput()
        self.phases: dict[str, Floats] = {}
        self.work: tuple[str, ...] = ()
        """The phases that hold no waits for other ranks."""
        self.nonfinite = False
        """Whether some rank's last loss was NaN or infinite."""
        if not table.steps:
            return
        timings = table.whole()
        self.throughput = Overview(replace(launch, table=table)).throughput
        phases = [name for name in STEP_PHASES if timings.recorded((name,))]
        self.phases = {name: robust.row_means(timings[name]) for name in phases}
        waits_known = timings.recorded(WAIT_PHASES) or len(self.ranks.numbers) == 1
        work = timings.visible(WORK_PHASES) if waits_known else timings.trusted_phases()
        self.work = tuple(name for name in work if name in self.phases)
        self.nonfinite = timings.known(NONFINITE) and bool(
            (table.last_nonfinite >= table.last_steps).any()
        )
