"""What the view says about a followed run, in words. All of it comes from the run's report."""

import math
import time
from dataclasses import dataclass, field
from pathlib import Path

from otel_train.base.phases import STEP_PHASES
from otel_train.diagnose import findings, robust, wording
from otel_train.diagnose.failures import progress
from otel_train.diagnose.findings import Statement
from otel_train.diagnose.table.timings import NONFINITE, Timings
from otel_train.store.reader.collect import RankInput
from otel_train.views import verdict
from otel_train.views.figures import overview
from otel_train.views.grids import tables
from otel_train.views.summary import RunReport
from otel_train.views.watch.follower import Follower
from otel_train.views.watch.ranks import RankLine, rank_lines

WAITING, CHECKING, HUNG = "waiting", "checking", "hung"
"""States beside the report's: there is no run yet; a verdict must wait; it runs, and is stuck."""
OVERDUE_S, OVERDUE_STEPS = 10.0, 5
"""A step that has taken longer than both is pointed out, long before a watchdog calls it a hang."""
LATEST_STEPS = 50
"""The speed, the phases and the ranks' work are means of this many steps."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Status:
    """One view's content. Its texts are not yet safe for a terminal."""

    state: str
    title: str
    step: str = ""
    overdue: bool = False
    statements: list[Statement] = field(default_factory=list)
    judged: str = ""
    """Up to which step the statements reach, if that is not the last."""
    figures: dict[str, str] = field(default_factory=dict)
    ranks: list[RankLine] = field(default_factory=list)
    world_size: int = 1
    notes: list[str] = field(default_factory=list)
    now: dict[str, object] = field(default_factory=dict)
    """What `watch --json` adds to the report's fields. Programs depend on these."""
    gist: object = None
    """Differs when there is something new to tell, and not for a mere change of numbers."""


def status_of(follower: Follower, path: Path) -> Status:
    reader, summary = follower.reader, follower.summary
    if not reader.launches:
        title = f"No run in {path} yet."
        return Status(state=WAITING, title=title, notes=reader.source.notes, gist=WAITING)
    last_step, age_s = _last_step(reader.ranks)
    age = f"{age_s:.0f} s" if age_s < 120 else wording.duration(age_s)
    step = f"step {last_step:,}, {age} ago" if last_step >= 0 else "no step yet"
    waiting = [Statement(findings.INCONCLUSIVE, reader.waiting)] if reader.waiting else []
    if summary is None:
        title = f"Run {reader.run_id}"
        return Status(state=CHECKING, title=title, step=step, statements=waiting, gist=CHECKING)

    launch = summary.run.launches[-1]
    latest = launch.table.recent().select(slice(-LATEST_STEPS, None))
    step_s = latest.mean_step_s() if latest.columns else 0.0
    running, statements = summary.state == progress.RUNNING, verdict.statements(summary)
    state = CHECKING if waiting else HUNG if running and summary.open_hangs else summary.state
    if waiting:
        statements = waiting + [each for each in statements if each.status != findings.HEALTHY]
    judged_step = launch.table.last_step
    overdue = running and age_s > max(OVERDUE_S, OVERDUE_STEPS * step_s)
    return Status(
        state=state,
        title=_title(summary),
        step=step,
        overdue=overdue,
        statements=statements,
        judged=f"as of step {judged_step:,}" if 0 <= judged_step != last_step else "",
        figures=_figures(summary, latest) if step_s > 0 else {},
        ranks=rank_lines(summary, latest),
        world_size=launch.world_size,
        notes=summary.run.notes,
        now={
            "state": state,
            "step": last_step if last_step >= 0 else None,
            "seconds_since_step": age_s if last_step >= 0 else None,
            "step_seconds": step_s if step_s > 0 else None,
            "overdue": bool(overdue),
        },
        gist=(
            *(state, launch.id, [each.status for each in statements]),
            [each.kind for each in summary.diagnosis.findings],
            {each.rank for each in summary.diagnosis.stragglers},
            [each.rank for each in summary.culprits],
        ),
    )


def _last_step(ranks: list[RankInput]) -> tuple[int, float]:
    """Return the furthest step that has ended, or -1, and how many seconds ago that was."""
    rank, rows = max(((e, e.rows) for e in ranks if e.rows), key=lambda pair: pair[1].reached)
    if rows.reached[1] < 0:
        return -1, 0.0
    until_written_s = rows.since_step_s(rank.written_ns)
    since_written_s = time.time() - rank.written_ns / 1e9
    # If we saw it write, we know about when. If its clock says otherwise, that clock is not ours.
    quiet_s = time.monotonic() - rank.heard_s
    if quiet_s < math.inf and not quiet_s - 1 <= since_written_s <= quiet_s + progress.HEARTBEAT_S:
        since_written_s = quiet_s
    return int(rows.reached[1]), max(0.0, until_written_s + max(0.0, since_written_s))


def _title(summary: RunReport) -> str:
    run = summary.run
    parts = [wording.count(summary.world_size, "rank")]
    parts += [f"launch {len(run.launches)}"] if run.launches[1:] else []
    return ", ".join([*parts, f"run {run.id}", *filter(None, [run.name])])


def _figures(summary: RunReport, latest: Timings) -> dict[str, str]:
    step_s, rate = latest.mean_step_s(), overview.throughput(summary.run.launches[-1], latest)
    means = {phase: robust.mean(latest[phase]) for phase in STEP_PHASES}
    nonfinite = bool((latest[NONFINITE][:, -1] > 0).any())
    losses = ["NaN or infinite"] if nonfinite else []
    if loss := summary.overview.loss:
        losses += [f"{'last finite ' * nonfinite}{loss.last:.4g}, from {loss.first:.4g} at first"]
    parts = {
        "Speed": [f"{wording.duration(step_s)} a step", *tables.rates(rate)],
        "Phases": [
            f"{phase} {means[phase] / step_s:.0%}"
            for phase in sorted(means, key=lambda phase: -means[phase])
            if means[phase] >= tables.SMALLEST_SHARE * step_s
        ],
        "Loss": losses,
        "Peak memory": tables.sizes(summary.overview.memory),
    }
    return {label: ", ".join(words) for label, words in parts.items() if words}
