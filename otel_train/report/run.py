"""Read the newest run at a path, and note everything that was left out."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from otel_train import schema
from otel_train.diagnose import wording
from otel_train.diagnose.hangs import JOINING
from otel_train.journal import reader
from otel_train.otlp import stored
from otel_train.report.collect import Collected, RankSpans
from otel_train.report.launch import Launch, assemble
from otel_train.report.tree import rank_steps

PROGRESS_EVERY = 100_000


@dataclass(frozen=True, kw_only=True, slots=True)
class Run:
    id: str
    name: str | None
    launches: list[Launch]
    """Oldest first, and never empty."""
    span_names: list[str]
    """By code."""
    notes: list[str]


def read_run(path: Path, run_id: str | None = None) -> Run:
    """Return that run or else the newest, or raise `stored.Unreadable`. Progress goes to stderr."""
    if run_id is not None and (path / run_id).is_dir():
        path, run_id = path / run_id, None
    notes: list[str] = []
    try:
        return run_of(stored.read(path, notes), notes, str(path), run_id)
    except stored.Unreadable as error:
        if run_id is not None or path.is_file() or (path.exists() and reader.journals(path)):
            raise
        raise stored.Unreadable(
            f"{str(error).rstrip('.')}. No steps were recorded there. If the job has run, check "
            "its `dir`, and that it calls the function that ot.instrument returned."
        ) from error


def run_of(
    requests: Iterable[ExportTraceServiceRequest],
    notes: list[str],
    source: str,
    run_id: str | None = None,
) -> Run:
    collected = _collect(requests)
    if not collected.runs:
        raise stored.Unreadable(
            f"{source} holds {wording.count(collected.spans, 'span')}, but none of otel_train's: "
            f'those have the scope "{schema.SCOPE}" and the resource attribute {schema.RANK}.'
        )
    newest_first = sorted(collected.runs, key=lambda id_: -_last_end(collected.runs[id_].values()))
    if run_id is None:
        run_id = newest_first[0]
        if len(newest_first) > 1:
            notes.append(f"The input holds {len(newest_first)} runs; this is the newest, {run_id}.")
    elif run_id not in collected.runs:
        newest = ", ".join(map(repr, newest_first[:5]))
        raise stored.Unreadable(f"{source} holds no run {run_id!r}. The newest are: {newest}.")
    if collected.foreign:
        notes.append(f"Left out {wording.count(collected.foreign, 'span')} of other programs.")

    by_launch = _join_unmet_ranks(collected.runs[run_id])
    launches = _launches(by_launch, notes)
    if not launches:
        raise stored.Unreadable(f"None of otel_train's spans in {source} has valid times.")
    name = next(iter(by_launch[launches[-1].id].values())).resource.get(schema.SERVICE_NAME)
    return Run(
        id=run_id,
        name=None if name is None else str(name),
        launches=launches,
        span_names=list(collected.names),
        notes=notes,
    )


def _collect(requests: Iterable[ExportTraceServiceRequest]) -> Collected:
    collected, shown = Collected(), 0
    in_place = sys.stderr.isatty()
    for request in requests:
        collected.add(request)
        if collected.spans - shown >= PROGRESS_EVERY:
            shown = collected.spans
            end = "\r" if in_place else "\n"
            print(f"Read {shown:,} spans", end=end, file=sys.stderr, flush=True)
    if shown:
        print(f"Read all {collected.spans:,} spans; diagnosing", file=sys.stderr, flush=True)
    return collected


def _last_end(launches: Iterable[dict[int, RankSpans]]) -> int:
    return max(spans.ends_ns[-1] for ranks in launches for spans in ranks.values())


def _join_unmet_ranks(
    by_launch: dict[str, dict[int, RankSpans]],
) -> dict[str, dict[int, RankSpans]]:
    """Ranks that are stuck in `init_process_group` have each made up a launch id: undo that."""
    joined: dict[str, dict[int, RankSpans]] = {}
    unmet: dict[int, RankSpans] = {}
    for launch_id, by_rank in sorted(by_launch.items(), key=lambda item: _last_end([item[1]])):
        [spans, *others] = by_rank.values()
        stuck = any(alarm.phase == JOINING for alarm in spans.alarms.values())
        if others or spans.iterations or not stuck:
            joined[launch_id] = by_rank
        elif unmet and spans.rank not in unmet:
            unmet[spans.rank] = spans
        else:
            joined[launch_id] = unmet = by_rank
    return joined


def _launches(by_launch: dict[str, dict[int, RankSpans]], notes: list[str]) -> list[Launch]:
    launches = []
    repeated = orphans = invalid = 0
    for launch_id, by_rank in by_launch.items():
        ranks = []
        for _, spans in sorted(by_rank.items()):
            steps = rank_steps(spans)
            if steps is None:
                invalid += len(spans.codes)
                continue
            ranks.append((spans, steps))
            repeated += steps.repeated
            orphans += steps.orphans
            invalid += steps.invalid
        if ranks:
            launches.append(assemble(launch_id, ranks))
    for number, noun, reason in (
        (repeated, "repeated span", ""),
        (invalid, "span", " without a valid step or times"),
        (orphans, "span", " of iterations that have not ended, or were lost"),
    ):
        if number:
            notes.append(f"Left out {wording.count(number, noun)}{reason}.")
    if (every := max((launch.trace_every for launch in launches), default=1)) > 1:
        notes.append(f"Only one trace in {every} was kept; the other steps are taken to be alike.")
    return sorted(launches, key=lambda launch: launch.timeline.loop_start_s)
