"""Line up the ranks of one launch step by step, as the diagnosis wants them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from otel_train import schema
from otel_train.diagnose import goodput
from otel_train.diagnose.hangs import UNKNOWN, Alarm, Progress
from otel_train.diagnose.timings import (
    ITERATION_PHASES,
    PHASES,
    Flags,
    Floats,
    Ints,
    Ranks,
    Timings,
)
from otel_train.report.collect import MOST_RANKS, RankFailure, RankSpans
from otel_train.report.tree import RankSteps


@dataclass(frozen=True, kw_only=True, slots=True)
class Launch:
    """One start of the job. A run that was resumed has several."""

    id: str
    world_size: int
    trace_every: int
    timings: Timings
    """Every recorded step, with a row for each rank that finished one."""
    warm_up: Flags
    ranks: list[RankSteps]
    columns: list[Ints]
    """Where each row's iterations are in `timings`."""
    timeline: goodput.Timeline
    progress: dict[int, Progress]
    alarms: list[Alarm]
    failures: list[RankFailure]

    def timed(self) -> Timings:
        """Return the timings without the warm-up."""
        return self.timings.select(~self.warm_up)


def assemble(launch_id: str, ranks: list[tuple[RankSpans, RankSteps]]) -> Launch:
    """Put a launch together from its ranks, given in ascending order."""
    active = [(spans, steps) for spans, steps in ranks if steps.steps.size]
    step_numbers, columns = _columns([steps.steps for _, steps in active])
    timings = _timings(active, step_numbers, columns)

    settings = (active or ranks)[0][0]
    recorded_from = int(step_numbers[0]) if active else 0
    first_step = min(settings.setting(schema.FIRST_STEP, recorded_from), recorded_from)
    skipped = settings.setting(schema.SKIP_FIRST_STEPS, 1) - (recorded_from - first_step)
    warm_up = np.arange(len(step_numbers)) < skipped
    world_size = max(max(s.setting(schema.WORLD_SIZE, 1), s.rank + 1) for s, _ in ranks)
    return Launch(
        id=launch_id,
        world_size=min(world_size, MOST_RANKS),
        trace_every=settings.setting(schema.TRACE_EVERY, 1),
        timings=timings,
        warm_up=warm_up,
        ranks=[steps for _, steps in active],
        columns=columns,
        timeline=_timeline(active or ranks, timings, columns, warm_up, recorded_from - first_step),
        progress={
            spans.rank: Progress(
                host=_host(spans),
                last_step=int(steps.steps.max()) if steps.steps.size else None,
                on_gpu=str(spans.resource.get(schema.DEVICE, "cpu")) != "cpu",
                loop_end_s=spans.loop_end_s,
            )
            for spans, steps in ranks
        },
        alarms=[alarm for spans, _ in ranks for alarm in spans.alarms.values()],
        failures=[spans.failure for spans, _ in ranks if spans.failure],
    )


def _host(spans: RankSpans) -> str:
    return str(spans.resource.get(schema.HOST_NAME, f"an {UNKNOWN} host"))


def _columns(steps_by_rank: list[Ints]) -> tuple[Ints, list[Ints]]:
    """Return each column's step, and the columns of each rank's iterations.

    Steps that go back, after a rollback or in a second loop, get columns of their own.
    """
    if not steps_by_rank:
        return np.zeros(0, dtype=np.int64), []
    steps = np.concatenate(steps_by_rank)
    passes = np.concatenate([np.cumsum(np.diff(s, prepend=-1) <= 0) for s in steps_by_rank])
    distinct, places = np.unique(steps, return_inverse=True)
    keys, columns = np.unique(passes * len(distinct) + places, return_inverse=True)
    ends = np.cumsum([len(s) for s in steps_by_rank])
    return distinct[keys % len(distinct)], np.split(columns, ends[:-1])


def _timings(ranks: list[tuple[RankSpans, RankSteps]], steps: Ints, columns: list[Ints]) -> Timings:
    def table(values: Callable[[RankSteps], Floats]) -> Floats:
        filled = np.full((len(ranks), len(steps)), np.nan)
        for row, (_, rank) in enumerate(ranks):
            filled[row, columns[row]] = values(rank)
        return filled

    def phase_table(phase: str) -> Floats:
        return table(lambda rank: rank.seconds[phase])

    throttled: dict[str, Flags] = {}
    for row, (_, rank) in enumerate(ranks):
        for reason, flags in rank.throttled.items():
            if reason not in throttled:
                throttled[reason] = np.zeros((len(ranks), len(steps)), dtype=bool)
            throttled[reason][row, columns[row]] = flags
    stages = np.array([spans.setting(schema.PIPELINE_STAGE, 0) for spans, _ in ranks], dtype=int)
    told = any(spans.resource.get(schema.LAYOUT_KNOWN) is True for spans, _ in ranks)
    return Timings(
        ranks=Ranks(
            numbers=np.array([spans.rank for spans, _ in ranks], dtype=int),
            hosts=[_host(spans) for spans, _ in ranks],
            stages=stages,
            layout_known=told or bool(stages.any()),
        ),
        first_steps=steps,
        last_steps=steps,
        seconds={phase: phase_table(phase) for phase in PHASES},
        gc_s=table(lambda rank: rank.gc_s),
        compile_s=table(lambda rank: rank.compile_s),
        tokens=table(lambda rank: rank.tokens),
        temperature_c=table(lambda rank: rank.temperature_c),
        throttled=throttled,
    )


def _timeline(
    ranks: list[tuple[RankSpans, RankSteps]],
    timings: Timings,
    columns: list[Ints],
    warm_up: Flags,
    steps_missing_at_start: int,
) -> goodput.Timeline:
    # The rank that paused longest: the others sit out its checkpoints inside their iterations.
    # A live run's ranks are a few steps apart in the journal, which should not decide it.
    enough = 0.9 * max(len(steps.steps) for _, steps in ranks)
    row = max(
        (row for row, (_, steps) in enumerate(ranks) if len(steps.steps) >= enough),
        key=lambda row: sum(lengths.sum() for _, lengths in ranks[row][1].pauses.values()),
    )
    spans, witness = ranks[row]
    at = columns[row] if columns else np.zeros(0, dtype=int)
    iteration_s = sum((witness.seconds[phase] for phase in ITERATION_PHASES), np.zeros(len(at)))
    iteration_s = np.maximum(iteration_s - witness.compile_s, 0.0)
    loading_s, straggling_s = goodput.step_losses(timings)

    process_start_s = spans.setting(schema.PROCESS_START, 0) / 1e9
    if not 0 < process_start_s <= witness.first_s:
        process_start_s = witness.first_s
    first_step_s = float(witness.starts_s[0]) if len(at) else witness.last_s
    # Another rank may have gone on for longer; only its own clock can say by how much.
    loop_s = max((s.last_s - s.starts_s[0] for _, s in ranks if s.steps.size), default=0.0)
    missing_s = 0.0
    if steps_missing_at_start and len(at):
        pace_s = loop_s / max(1, int(witness.steps.max() - witness.steps[0]) + 1)
        missing_s = min(steps_missing_at_start * pace_s, first_step_s - process_start_s)

    stops = witness.pauses | {schema.COMPILE: witness.compilations}

    def paused(names: tuple[str, ...], before: bool) -> float:
        pauses = (stops[name] for name in names)
        return sum(float(took[(at_s < first_step_s) == before].sum()) for at_s, took in pauses)

    checkpoints = (schema.CHECKPOINT_SAVE, schema.CHECKPOINT_LOAD)
    validation = (schema.VALIDATION_LOOP,)
    return goodput.Timeline(
        process_start_s=process_start_s,
        loop_start_s=first_step_s - missing_s,
        end_s=first_step_s + float(loop_s),
        paused_before_loop_s={
            goodput.CHECKPOINTS: paused(checkpoints, True),
            goodput.VALIDATION: paused(validation, True),
            goodput.COMPILE: paused((schema.COMPILE,), True),
        },
        checkpoints_s=paused(checkpoints, False),
        validation_s=paused(validation, False),
        compile_s=paused((schema.COMPILE,), False),
        unrecorded_s=witness.unrecorded_s + missing_s,
        steps=witness.steps,
        warm_up=warm_up[at],
        iteration_s=iteration_s,
        dataloading_s=loading_s[at],
        straggling_s=straggling_s[at],
    )
