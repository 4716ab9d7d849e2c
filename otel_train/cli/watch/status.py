"""What the view says about a followed run, in words."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from otel_train.cli.watch.ranks import RankLine, rank_lines
from otel_train.diagnose import findings, wording
from otel_train.diagnose.failures import progress
from otel_train.diagnose.findings import Statement
from otel_train.views import verdict
from otel_train.views.follow import recent
from otel_train.views.follow.recent import RecentSteps
from otel_train.views.follow.run import Follower
from otel_train.views.summary import RunReport

WAITING, CHECKING, HUNG = "waiting", "checking", "hung"
"""States beside the report's: there is no run yet; a verdict must wait; it runs, and is stuck."""
OVERDUE_S, OVERDUE_STEPS = 10.0, 5
"""A step that has taken longer than both is pointed out, long before a watchdog calls it a hang."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Status:
    """Its texts are not yet safe for a terminal."""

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
    gist: object = None
    """Differs when there is something new to tell, and not for a mere change of numbers."""


def status_of(follower: Follower, path: Path) -> Status:
    if follower.last is None:
        title = f"No run in {path} yet."
        return Status(state=WAITING, title=title, notes=[*follower.notes], gist=WAITING)
    summary, last = follower.summary, recent.last_step(follower.ranks)
    step = f"step {last[0]:,}, {_age(last[1])} ago" if last else "no step yet"
    waiting = [Statement(findings.INCONCLUSIVE, follower.waiting)] if follower.waiting else []
    if summary is None:
        title = f"Run {follower.run_id}"
        return Status(state=CHECKING, title=title, step=step, statements=waiting, gist=CHECKING)

    launch = summary.run.launches[-1]
    steps = RecentSteps(launch, follower.last.latest)
    step_s = sum(float(np.mean(means)) for means in steps.phases.values())
    running, statements = summary.state == progress.RUNNING, verdict.statements(summary)
    state = CHECKING if waiting else HUNG if running and follower.hangs else summary.state
    if waiting:
        statements = waiting + [each for each in statements if each.status != findings.HEALTHY]
    judged_step = launch.table.last_step
    stale = last is not None and 0 <= judged_step != last[0]
    return Status(
        state=state,
        title=_title(summary),
        step=step,
        overdue=running and last is not None and last[1] > max(OVERDUE_S, OVERDUE_STEPS * step_s),
        statements=statements,
        judged=f"as of step {judged_step:,}" if stale else "",
        figures=_figures(summary, steps, step_s),
        ranks=rank_lines(summary, steps, follower.hangs),
        world_size=launch.world_size,
        notes=list(dict.fromkeys([*summary.run.notes, *follower.notes])),
        gist=(
            *(state, launch.id, [each.status for each in statements]),
            [each.kind for each in summary.diagnosis.findings],
            {each.rank for each in summary.diagnosis.stragglers},
            [each.rank for each in summary.culprits],
        ),
    )


def _age(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else wording.duration(seconds)


def _title(summary: RunReport) -> str:
    run = summary.run
    parts = [wording.count(summary.world_size, "rank")]
    parts += [f"launch {len(run.launches)}"] if run.launches[1:] else []
    return ", ".join([*parts, f"run {run.id}", *filter(None, [run.name])])


def _figures(summary: RunReport, steps: RecentSteps, step_s: float) -> dict[str, str]:
    rate, loss, memory = steps.throughput, summary.overview.loss, summary.overview.memory
    speed = [
        step_s and f"{wording.duration(step_s)} a step",
        rate.tokens_per_second and f"{wording.number(rate.tokens_per_second)} tokens/s",
        rate.samples_per_second and f"{wording.number(rate.samples_per_second)} samples/s",
        rate.mfu and f"MFU {rate.mfu:.1%}",
    ]
    losses = [
        steps.nonfinite and "NaN or infinite",
        loss and f"{'last finite ' * steps.nonfinite}{loss.last:.4g}",
        loss and f"from {loss.first:.4g} at first",
    ]
    sizes = [
        memory.gpu_bytes and f"{wording.size(memory.gpu_bytes)} on the GPU",
        memory.host_bytes and f"{wording.size(memory.host_bytes)} on the host",
        memory.workers_bytes and f"{wording.size(memory.workers_bytes)} in the loader's workers",
    ]
    means = {phase: float(np.mean(each)) for phase, each in steps.phases.items()}
    phases = [
        f"{phase} {means[phase] / step_s:.0%}"
        for phase in sorted(means, key=lambda phase: -means[phase])
        if means[phase] >= 0.005 * step_s
    ]
    parts: dict[str, list[Any]] = {"Speed": speed, "Phases": phases, "Loss": losses}
    parts["Peak memory"] = sizes
    return {label: ", ".join(filter(None, words)) for label, words in parts.items() if any(words)}
