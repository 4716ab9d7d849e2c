"""Read the newest run at a path, and note everything that was left out."""

import statistics
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from otel_train.base import schema
from otel_train.diagnose import wording
from otel_train.diagnose.failures.alarms import JOINING
from otel_train.store.journal.segments import Unreadable
from otel_train.store.reader import clocks, silence, stored
from otel_train.store.reader.collect import Collected, RankInput
from otel_train.store.reader.growth import Growth
from otel_train.store.reader.launch import Launch, assemble

PROGRESS_EVERY = 100_000
_SPOOL_IN_MEMORY_BYTES = 8 << 20

Requests = Iterable[ExportTraceServiceRequest]
Reader = Callable[[], Requests]


@dataclass(frozen=True, kw_only=True, slots=True)
class Run:
    id: str
    name: str | None
    launches: list[Launch]
    """Oldest first, and never empty."""
    notes: list[str]
    read_again: Reader
    """Gives the input with all its spans."""
    offsets_s: dict[str, float] = field(default_factory=dict)
    """By how much each host's clock is ahead."""
    others: frozenset[str] = frozenset()
    """The ids of further runs that the input was seen to hold."""


def read_run(
    paths: Path | Sequence[Path], run_id: str | None = None, *, progress: bool = True
) -> Run:
    """Return that run or else the newest, or raise Unreadable. Progress goes to stderr."""
    paths = [paths] if isinstance(paths, Path) else paths
    notes: list[str] = []
    source = None
    try:
        source = stored.Input(paths, notes, run_id)
        growth = Growth(source.journals, source.lines) if source.rereadable else None
        again = partial(source.read, []) if source.rereadable else tuple
        return run_of(
            source.read(notes, heads=True), again, notes, source.name, run_id, growth, progress
        )
    except Unreadable as error:
        has_files = any(path.is_file() or path.is_fifo() for path in paths)
        if run_id is not None or has_files or (source and source.journals):
            raise
        raise Unreadable(
            f"{str(error).rstrip('.')}. No steps were recorded there. If the job has run, check "
            "its `dir`, and that it calls the function that ot.instrument returned."
        ) from error


def run_of(
    requests: Requests,
    again: Reader,
    notes: list[str],
    source: str,
    run_id: str | None = None,
    growth: Growth | None = None,
    progress: bool = True,
) -> Run:
    with tempfile.SpooledTemporaryFile(_SPOOL_IN_MEMORY_BYTES) as spool:
        collected = _collect(requests, spool, progress)
        run_id = _choose(collected, run_id, source, notes)
        by_launch: dict[str, list[RankInput]] = {}
        for (its_run, launch_id, _), each in collected.ranks.items():
            if its_run == run_id:
                by_launch.setdefault(launch_id, []).append(each)
        for inputs in by_launch.values():
            _account_spans(inputs, spool)
        with_rows = {id_: [each for each in ranks if each.rows] for id_, ranks in by_launch.items()}
        joined = join_unmet_ranks(with_rows)
        offsets_s = clocks.offsets_s(list(joined.values()))
        ordered = sorted(joined, key=lambda id_: last_end_s(joined[id_], offsets_s))
        for launch_id in ordered[:-1]:
            silence.mark_ended(joined[launch_id])
        for launch_id in ordered[-1:]:
            silence.mark_silent(launch_id, joined[launch_id], growth)
        launches = assemble({id_: joined[id_] for id_ in ordered}, offsets_s, notes)
    if not launches:
        raise Unreadable(f"None of otel_train's spans in {source} has valid times.")
    notes += _left_out(collected, [each for inputs in by_launch.values() for each in inputs])
    name = by_launch[launches[-1].id][0].run_name
    others = frozenset(its_run for its_run, _, _ in collected.ranks) - {run_id}
    return Run(
        id=run_id,
        name=name,
        launches=launches,
        notes=notes,
        read_again=again,
        offsets_s=offsets_s,
        others=others,
    )


def last_end_s(inputs: list[RankInput], offsets_s: dict[str, float]) -> float:
    return max(e.rows.latest.end_ns / 1e9 - offsets_s[e.host] for e in inputs if e.rows)


def _collect(requests: Requests, spool: IO[bytes], progress: bool) -> Collected:
    collected, shown = Collected(spool), 0
    in_place = sys.stderr.isatty()
    for request in requests:
        collected.add(request)
        if progress and collected.spans - shown >= PROGRESS_EVERY:
            shown = collected.spans
            end = "\r" if in_place else "\n"
            print(f"Read {shown:,} spans", end=end, file=sys.stderr, flush=True)
    if shown:
        print(f"Read all {collected.spans:,} spans; diagnosing", file=sys.stderr, flush=True)
    return collected


def _choose(collected: Collected, run_id: str | None, source: str, notes: list[str]) -> str:
    starts_ns = defaultdict(list)
    for (its_run, launch_id, _), each in collected.ranks.items():
        starts_ns[its_run, launch_id].append(each.start_ns)
    newest = sorted(starts_ns, key=lambda key: -statistics.median_low(starts_ns[key]))
    runs = list(dict.fromkeys(its_run for its_run, _ in newest))
    if not runs:
        raise Unreadable(
            f"{source} holds {wording.count(collected.spans, 'span')}, but none of otel_train's: "
            f'those have the scope "{schema.SCOPE}" and the resource attribute {schema.RANK}.'
        )
    if run_id is None and len(runs) > 1:
        notes.append(f"The input holds {len(runs)} runs; this is the newest, {runs[0]}.")
    if run_id is not None and run_id not in runs:
        some = ", ".join(map(repr, runs[:5]))
        raise Unreadable(f"{source} holds no run {run_id!r}. The newest are: {some}.")
    return runs[0] if run_id is None else run_id


def _account_spans(inputs: list[RankInput], spool: IO[bytes]) -> None:
    """Give rows to the ranks of a launch that have only spans."""
    last_windows = {id_ for each in inputs if each.spans for id_ in each.spans.last_windows()}
    for each in inputs:
        born_ns = each.setting(schema.PROCESS_START, 0)
        for packed in each.spans.rows(born_ns, last_windows) if each.spans else ():
            each.add_rows(packed, spool)


def join_unmet_ranks(by_launch: dict[str, list[RankInput]]) -> dict[str, list[RankInput]]:
    """Ranks that are stuck in `init_process_group` have each made up a launch id: undo that."""
    joined: dict[str, list[RankInput]] = {}
    unmet: list[RankInput] = []
    ends = {id_: max(each.end_ns for each in inputs) for id_, inputs in by_launch.items() if inputs}
    for launch_id in sorted(ends, key=ends.__getitem__):
        first, *others = inputs = by_launch[launch_id]
        stuck = any(alarm.phase == JOINING for alarm in first.alarms.values())
        if others or not stuck or (first.rows and first.rows.has_steps):
            joined[launch_id] = inputs
        elif unmet and all(each.rank != first.rank for each in unmet):
            unmet.append(first)
        else:
            joined[launch_id] = unmet = inputs
    return joined


def _left_out(collected: Collected, inputs: list[RankInput]) -> list[str]:
    counts = Counter({("span", " of other programs"): collected.foreign})
    counts["span", " of the table of steps that could not be read"] = collected.unreadable
    for each in inputs:
        if spans := each.spans:
            counts["repeated span", ""] += spans.repeated
            counts["span", " without a valid step or times"] += spans.invalid
            counts["span", " of iterations that have not ended, or were lost"] += spans.orphans
    notes = [f"Left out {wording.count(n, noun)}{why}." for (noun, why), n in counts.items() if n]
    if lost := max(each.rows.lost for each in inputs if each.rows):
        notes.append(
            f"A rank lacks {wording.count(lost, 'step')}; they are taken to be like the rest."
        )
    every = max((each.setting(schema.TRACE_EVERY, 1) for each in inputs if each.spans), default=1)
    if every > 1:
        notes.append(f"Only one trace in {every} was kept; the other steps are taken to be alike.")
    return notes
