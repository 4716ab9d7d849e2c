"""Turn one rank's tree of spans into a row of phase times for each training iteration."""

import functools
from dataclasses import dataclass

import numpy as np

from otel_train import schema
from otel_train.diagnose.timings import BETWEEN, ITERATION_PHASES, Flags, Floats, Ints
from otel_train.report.collect import CODES, MOST_NAMES, RankSpans

PAUSES = (schema.VALIDATION_LOOP, schema.CHECKPOINT_SAVE, schema.CHECKPOINT_LOAD)
"""Training stops for these. They are no part of an iteration, even when they happen inside one."""

_ROOT = -1
_MOST_DOUBLINGS = 16


@dataclass(frozen=True, kw_only=True, slots=True)
class Bars:
    """The spans in each iteration, the iteration's own included, sorted by iteration."""

    rows: Ints
    codes: Ints
    offsets_s: Floats
    durations_s: Floats


@dataclass(frozen=True, kw_only=True, slots=True)
class RankSteps:
    """One rank's finished training iterations of one launch, in order of time."""

    steps: Ints
    starts_s: Floats
    """Unix time, as are `first_s` and `last_s`."""
    seconds: dict[str, Floats]
    gc_s: Floats
    compile_s: Floats
    tokens: Floats
    temperature_c: Floats
    throttled: dict[str, Flags]
    pauses: dict[str, tuple[Floats, Floats]]
    """The starts and lengths of each of `PAUSES`, without compilation."""
    compilations: tuple[Floats, Floats]
    """Starts and lengths, wherever they happened."""
    unrecorded_s: float
    """Time across the jumps in the steps."""
    first_s: float
    last_s: float
    bars: Bars
    repeated: int
    invalid: int
    orphans: int
    """Phases whose iteration is not in the input."""


@functools.cache
def _wanted(names: tuple[str, ...]) -> Flags:
    return np.isin(np.arange(MOST_NAMES), [CODES[name] for name in names])


class _Tree:
    """The spans as arrays. Each has one more entry, so that the index `_ROOT` is valid."""

    def __init__(self, spans: RankSpans) -> None:
        ids = np.frombuffer(spans.ids, dtype=np.uint64)
        starts = np.frombuffer(spans.starts_ns, dtype=np.int64)
        ends = np.frombuffer(spans.ends_ns, dtype=np.int64)
        unique_ids, firsts = np.unique(ids, return_index=True)
        self.repeated = len(ids) - len(firsts)
        self.kept = np.zeros(len(ids) + 1, dtype=bool)
        self.kept[firsts] = ((starts > 0) & (ends >= starts))[firsts]

        parent_ids = np.frombuffer(spans.parent_ids, dtype=np.uint64)
        places = np.minimum(np.searchsorted(unique_ids, parent_ids), len(unique_ids) - 1)
        found = (unique_ids[places] == parent_ids) & (parent_ids != 0)
        self.parents = np.append(np.where(found, firsts[places], _ROOT), _ROOT)
        self.codes = np.append(np.frombuffer(spans.codes, dtype=np.uint8), CODES["span"])
        self.starts_ns = np.append(starts, 0)
        self.durations_s = np.append(ends - starts, 0) * self.kept / 1e9

    def named(self, *names: str) -> Flags:
        chosen: Flags = _wanted(names).take(self.codes) & self.kept
        return chosen

    def nearest(self, marked: Flags) -> Ints:
        """Return each span's nearest marked ancestor, or itself if marked, or `_ROOT`."""
        pointers = np.where(marked, np.arange(len(marked)), self.parents)
        for _ in range(_MOST_DOUBLINGS):
            previous, pointers = pointers, pointers[pointers]
            if (pointers == previous).all():
                break
        # Spans that are their own ancestors never arrive.
        return np.where(marked[pointers], pointers, _ROOT)

    def less_children(self, children: Flags, parents: Ints) -> Floats:
        """Return each span's time outside those children."""
        inner = np.bincount(
            parents[children] % len(parents), self.durations_s[children], len(parents)
        )
        rest: Floats = np.maximum(self.durations_s - inner, 0.0)
        return rest


def rank_steps(spans: RankSpans) -> RankSteps | None:
    """Return the rank's iterations; None if none of its spans has valid times."""
    tree = _Tree(spans)
    if not tree.kept.any():
        return None
    pauses = tree.named(*PAUSES)
    owners = tree.nearest(pauses | tree.named(schema.ITERATION))
    enclosing = owners[tree.parents]

    indices, readings, without_step = _iterations(tree, spans, enclosing)
    steps = readings[schema.STEP].astype(np.int64)
    row_of = np.full(len(owners), _ROOT)
    row_of[indices] = np.arange(len(indices))
    rows = np.where(tree.kept, row_of[owners], _ROOT)

    def per_iteration(wanted: Flags) -> Floats:
        chosen = wanted & (rows != _ROOT)
        return np.bincount(rows[chosen], tree.durations_s[chosen], len(indices)).astype(float)

    compiling = tree.named(schema.COMPILE) & (tree.codes[tree.parents] != CODES[schema.COMPILE])
    pauses[spans.continued] = False
    loose_waits = tree.named(*schema.WAIT_PHASES) & (owners == _ROOT)
    gaps = _gaps(tree, indices, (pauses & (enclosing == _ROOT)) | loose_waits)
    jumps = np.diff(steps, prepend=steps[:1])
    timed = tree.kept & ~tree.named(schema.CHECKPOINT_WRITE)
    computing = tree.named(schema.FORWARD, schema.BACKWARD, schema.OPTIMIZER_STEP)
    return RankSteps(
        steps=steps,
        starts_s=tree.starts_ns[indices] / 1e9,
        seconds=_phase_seconds(tree, spans, rows, len(indices))
        | {BETWEEN: np.where(jumps == 1, gaps, 0.0)},
        gc_s=per_iteration(tree.named(schema.GC)),
        compile_s=per_iteration(compiling),
        tokens=readings[schema.TOKENS],
        temperature_c=readings[schema.GPU_TEMPERATURE],
        throttled={reason: np.isin(indices, at) for reason, at in spans.throttled.items()},
        pauses=_pauses(tree, pauses, compiling),
        compilations=(tree.starts_ns[compiling] / 1e9, tree.durations_s[compiling]),
        unrecorded_s=float(gaps[jumps > 1].sum()),
        first_s=float(tree.starts_ns[tree.kept].min() / 1e9),
        last_s=float((tree.starts_ns / 1e9 + tree.durations_s)[timed].max(initial=0.0)),
        bars=_bars(tree, np.where(pauses, row_of[enclosing], rows), indices),
        repeated=tree.repeated,
        invalid=len(spans.codes) - tree.repeated - int(np.count_nonzero(tree.kept)) + without_step,
        orphans=int(np.count_nonzero(computing & (tree.parents == _ROOT))),
    )


def _iterations(
    tree: _Tree, spans: RankSpans, enclosing: Ints
) -> tuple[Ints, dict[str, Floats], int]:
    """Return the training iterations in order of time, their readings, and how many had no step."""
    indices = np.frombuffer(spans.iterations, dtype=np.int64)
    readings = {key: np.frombuffer(column) for key, column in spans.readings.items()}
    readings = {key: np.where(abs(v) < 2**53, v, np.nan) for key, v in readings.items()}
    validating = tree.codes[enclosing[indices]] == CODES[schema.VALIDATION_LOOP]
    training, numbered = tree.kept[indices] & ~validating, readings[schema.STEP] >= 0
    chosen = np.flatnonzero(training & numbered)
    chosen = chosen[np.argsort(tree.starts_ns[indices[chosen]], kind="stable")]
    without_step = int(np.count_nonzero(training & ~numbered))
    return indices[chosen], {key: v[chosen] for key, v in readings.items()}, without_step


def _phase_seconds(tree: _Tree, spans: RankSpans, rows: Ints, count: int) -> dict[str, Floats]:
    """Give each moment of an iteration to the innermost phase that was open."""
    blocking = tree.kept & ~tree.named(schema.CHECKPOINT_WRITE, schema.HANG)
    own_s = tree.less_children(blocking, tree.parents) * blocking
    waits_s = np.zeros(len(own_s))
    waits_s[list(spans.waits_s)] = list(spans.waits_s.values())
    waits_s = np.clip(np.nan_to_num(waits_s), 0.0, own_s)

    names = [schema.ITERATION if phase == schema.OTHER else phase for phase in ITERATION_PHASES]
    phase_of = np.full(MOST_NAMES, ITERATION_PHASES.index(schema.OTHER))
    phase_of[[CODES[name] for name in names]] = range(len(names))
    phases = phase_of[tree.codes[tree.nearest(tree.named(*names))]]
    inside = rows != _ROOT
    cells = phases[inside] * count + rows[inside]
    totals = np.bincount(cells, (own_s - waits_s)[inside], len(names) * count).astype(float)
    seconds = dict(zip(ITERATION_PHASES, totals.reshape(len(names), count), strict=True))
    seconds[schema.COLLECTIVE] += np.bincount(rows[inside], waits_s[inside], count)
    return seconds


def _gaps(tree: _Tree, indices: Ints, excused: Flags) -> Floats:
    """Return the time before each iteration since the previous one, less the excused spans."""
    starts = tree.starts_ns[indices]
    gaps = np.zeros(len(indices))
    gaps[1:] = np.diff(starts) / 1e9 - tree.durations_s[indices[:-1]]
    following = np.searchsorted(starts, tree.starts_ns[excused], side="right")
    gaps -= np.bincount(following, tree.durations_s[excused], len(indices) + 1)[:-1]
    # What rounding leaves between iterations that touch is not a phase.
    return np.where(gaps > 1e-9, gaps, 0.0)


def _pauses(tree: _Tree, pauses: Flags, compiling: Flags) -> dict[str, tuple[Floats, Floats]]:
    outer = tree.nearest(tree.named(*PAUSES))[tree.parents]
    pauses = pauses & (tree.codes[outer] != tree.codes)
    lengths = tree.less_children(pauses | compiling, outer)
    chosen = {name: pauses & (tree.codes == CODES[name]) for name in PAUSES}
    return {name: (tree.starts_ns[at] / 1e9, lengths[at]) for name, at in chosen.items()}


def _bars(tree: _Tree, rows: Ints, indices: Ints) -> Bars:
    shown = np.flatnonzero((rows != _ROOT) & ~tree.named(schema.CHECKPOINT_WRITE, schema.HANG))
    shown = shown[np.argsort(rows[shown], kind="stable")]
    offsets_ns = tree.starts_ns[shown] - tree.starts_ns[indices[rows[shown]]]
    return Bars(
        rows=rows[shown].astype(np.int32),
        codes=tree.codes[shown].astype(np.uint8),
        offsets_s=(offsets_ns / 1e9).astype(np.float32),
        durations_s=tree.durations_s[shown].astype(np.float32),
    )
