"""Checks of the time for which training stops."""

from collections.abc import Iterator
from dataclasses import replace

from otel_train.base import schema
from otel_train.diagnose import robust, wording
from otel_train.diagnose.evidence import Evidence
from otel_train.diagnose.findings import Finding
from otel_train.diagnose.table import rows
from otel_train.diagnose.table.code import CodePlace

CHECKPOINT_SHARE = 0.1
VALIDATION_SHARE = 0.3
START_SHARE, START_STEPS = 0.2, 10
_STARTS = {
    schema.DATALOADING: (
        3.0,
        "The first batch takes long to come.",
        "If a resumed run skips batches to find its place, save the loader's position instead, as "
        "torchdata's StatefulDataLoader does. Otherwise index or cache the data ahead of time.",
    ),
    schema.CHECKPOINT_LOAD: (
        3.0,
        "Loading the checkpoint takes long.",
        "Copy it to a local disk, load with mmap=True, or let each rank read only its own part "
        "with torch.distributed.checkpoint.",
    ),
    rows.STARTUP: (
        60.0,
        "Much time passes before the first step.",
        "Prepare the data once, ahead of the job, and keep it and the model on a local disk.",
    ),
}
"""Each kind of slow start has its least seconds, its summary and its advice.

Imports alone can take half a minute.
"""


def checkpoint_stall(evidence: Evidence) -> Iterator[Finding]:
    saves, steps_s = evidence.pauses[schema.CHECKPOINT_SAVE], evidence.steps_s
    if saves.number >= 2 and saves.seconds >= CHECKPOINT_SHARE * (steps_s + saves.seconds):
        yield Finding(
            kind="checkpoint_stall",
            summary="Saving checkpoints holds training up.",
            evidence=f"{wording.count(saves.number, 'save')} blocked it for "
            f"{wording.duration(saves.seconds)}, beside {wording.duration(steps_s)} of steps.",
            advice="Save less often, to faster storage, or in the background with "
            "torch.distributed.checkpoint.async_save.",
            seconds_per_step=saves.seconds / evidence.steps,
            phase=schema.CHECKPOINT_SAVE,
            code=_code(evidence, schema.CHECKPOINT_SAVE),
        )


def validation_heavy(evidence: Evidence) -> Iterator[Finding]:
    loops, steps_s = evidence.pauses[schema.VALIDATION_LOOP], evidence.steps_s
    least_s = VALIDATION_SHARE * (steps_s + loops.seconds)
    if loops.number >= 2 and loops.seconds >= least_s:
        yield Finding(
            kind="validation_heavy",
            summary="Validation takes much of the time.",
            evidence=f"{wording.count(loops.number, 'validation loop')} took "
            f"{wording.duration(loops.seconds)}, beside {wording.duration(steps_s)} of steps.",
            advice="Validate less often or on fewer batches, or let a separate job validate the "
            "checkpoints.",
            seconds_per_step=loops.seconds / evidence.steps,
            phase=schema.VALIDATION_LOOP,
            code=_code(evidence, schema.VALIDATION_LOOP),
        )


def slow_start(evidence: Evidence) -> Iterator[Finding]:
    """Find what makes the slowest rank late for its first step."""
    first = evidence.table.first
    usual_s = {schema.DATALOADING: robust.median(evidence.timings[schema.DATALOADING])}
    for phase, (least_s, summary, advice) in _STARTS.items():
        seconds = float(robust.column_maxima(first[phase])[0]) - usual_s.get(phase, 0.0)
        rest_s = evidence.steps * evidence.mean_step_s
        if seconds >= max(least_s, START_SHARE * (rest_s + seconds), START_STEPS * evidence.step_s):
            step = int(first.first_steps[0])
            places = evidence.places((phase,), seconds, steps=frozenset({step}))
            yield Finding(
                kind="slow_start",
                summary=summary,
                evidence=f"It took {wording.duration(seconds)}, beside {wording.duration(rest_s)} "
                "of steps so far. Each restart pays that again.",
                advice=advice,
                seconds_per_step=seconds / evidence.steps,
                phase=phase,
                first_step=step,
                code=[
                    replace(p, seconds_per_step=p.seconds_per_step / evidence.steps) for p in places
                ],
            )


def _code(evidence: Evidence, pause: str) -> list[CodePlace]:
    """Return the places on the rank that paused longest, because often only one rank saves."""
    table = evidence.table
    rank = int(table.ranks.numbers[table.sums(pause).argmax()])
    return evidence.places((pause,), evidence.pauses[pause].seconds / evidence.steps, ranks=[rank])
