"""What happened between the steps of the page's charts: pauses, restarts, hangs and failures."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from otel_train.base.phases import PAUSES, PHASES
from otel_train.diagnose import wording
from otel_train.diagnose.table.modules import inspections
from otel_train.diagnose.table.rows import COUNTS
from otel_train.diagnose.table.table import StepTable
from otel_train.store.reader.launch import Launch
from otel_train.views.page.curves import Stretch, edge_before
from otel_train.views.page.page_spans import PageSpans
from otel_train.views.summary import RunReport

MOST_HANGS = 20
"""Of one launch."""

_Mark = tuple[str, float, str]
"""The kind, the place on the axis of columns, and the tip."""


def mark_data(
    summary: RunReport, stretches: list[Stretch], spans: PageSpans
) -> list[dict[str, Any]]:
    """Return the marks. One place has at most one of each kind."""
    marks: list[_Mark] = []
    start = 0
    launches = zip(summary.run.launches, summary.endings[::-1], strict=True)
    for number, (launch, ending) in enumerate(launches, 1):
        own = [each for each in stretches if each.launch is launch]
        found = list(_pauses(launch, own, spans)) if own else []
        if number > 1:
            found.append(("restart", -0.5, f"launch {number} starts"))
        # A hang outside the steps has a place only if it ended the launch.
        hung = (each.step for each in launch.alarms if each.step is not None or ending.troubled)
        for step in list(dict.fromkeys(hung))[:MOST_HANGS]:
            found.append(("hang", edge_before(own, step), f"a hang{_in_step(step)}"))
        for first in ending.failures[:1]:
            who = f"rank {first.rank}" if launch.world_size > 1 else "the process"
            tip = f"{who} failed{_in_step(first.step)}"
            found.append(("failure", edge_before(own, first.step), tip))
        marks += [(kind, start + x, tip) for kind, x, tip in found]
        start += len(own)
    tips = {(kind, x): tip for kind, x, tip in marks}
    return [{"kind": kind, "x": x, "tip": tip} for (kind, x), tip in sorted(tips.items())]


def inspected_steps(table: StepTable) -> list[int]:
    return sorted({each.step for each in inspections(table, table.ranks.numbers.tolist())})


def _pauses(launch: Launch, own: list[Stretch], spans: PageSpans) -> Iterator[_Mark]:
    """A step's row has the pauses that came before the step."""
    table = launch.table
    inspected = set(inspected_steps(table))
    for pause in PAUSES:
        label, counted = PHASES[pause].label, COUNTS[pause]
        for x, (_, timings) in enumerate(own):
            if timings.recorded((counted,)):
                seconds, counts = (np.nansum(timings[n], axis=1) for n in (pause, counted))
                took = wording.duration((seconds / np.where(counts > 0, counts, np.inf)).max())
                first, last = timings.first_steps[0], timings.last_steps[-1]
                if first == last:
                    yield label, x - 0.5, f"{label} before step {first}: {took}"
                else:
                    yield label, x, f"{label} in steps {first} to {last}: {took} each"
        # The table has no column for an inspected step, nor for the time after the last step.
        for (name, step), length_s in spans.pauses[launch.id].items():
            if name == pause and step in inspected:
                took = wording.duration(length_s)
                yield label, edge_before(own, step), f"{label} before step {step}: {took}"
        if (table.last_reading(counted) > 0).any():
            took = wording.duration(float(np.nanmax(table.last_reading(pause))))
            yield label, len(own) - 0.5, f"{label} after step {table.last_step}: {took}"


def _in_step(step: int | None) -> str:
    return "" if step is None else f" in step {step}"
