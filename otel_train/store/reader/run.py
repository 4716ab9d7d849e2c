"""The one reader: takes a run in piece by piece, and gives it as it stands at any moment."""

import math
import statistics
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from otel_train.base import schema
from otel_train.diagnose import wording
from otel_train.diagnose.failures.alarms import JOINING
from otel_train.diagnose.failures.progress import SILENT_S
from otel_train.store.journal.limits import Unreadable
from otel_train.store.otlp import attributes
from otel_train.store.reader import clocks, launch, liveness, resumes
from otel_train.store.reader.collect import Collected, RankInput
from otel_train.store.reader.launch import Launch, LaunchBuilder
from otel_train.store.reader.rows import RowFile
from otel_train.store.reader.stored import Input

PROGRESS_EVERY = 100_000
_POLL_S = 0.25

Requests = Iterable[ExportTraceServiceRequest]


@dataclass(frozen=True, kw_only=True, slots=True)
class Run:
    id: str
    name: str | None
    launches: list[Launch]
    """Oldest first, and never empty."""
    notes: list[str]
    """What was left out, and why."""
    read_again: Callable[[], Requests]
    """Gives the input with all its spans."""
    offsets_s: dict[str, float]
    """By how much each host's clock is ahead."""
    others: frozenset[str]
    """The ids of further runs that the input was seen to hold."""
    folders: list[Path]
    """The folders that hold its journals."""


class Reader:
    """Reads the run `run_id`, or else the newest, from input that may still be growing.

    Call `read` for what is new, and `run` for the run so far. The result does not depend on how
    the input was divided between the calls. The rows wait in a temporary file until `close`.
    """

    def __init__(self, source: Input, run_id: str | None = None) -> None:
        self.source = source
        self.launches: dict[str, list[RankInput]] = {}
        """The ranks that have rows, in ascending order, by launch. The oldest launch is first."""
        self.waiting: str | None = None
        """Why a verdict must wait, if one could be wrong now."""
        self._wanted_id = run_id
        self._file = RowFile()
        self._collected = Collected(self._file)
        changed_s = source.changed_s if source.can_grow else None
        self._liveness = liveness.Liveness(changed_s, delayed=bool(source.files))
        self._run_ids: list[str] = []
        """The newest first."""
        self._inputs: list[RankInput] = []
        self._offsets_s: dict[str, float] = {}
        self._builders: dict[str, LaunchBuilder] = {}

    @property
    def run_id(self) -> str | None:
        return self._wanted_id or next(iter(self._run_ids), None)

    @property
    def ranks(self) -> list[RankInput]:
        """The ranks of the last launch."""
        return next(reversed(self.launches.values()), [])

    @property
    def spans(self) -> int:
        """The number of spans that have been read."""
        return self._collected.spans

    @property
    def stored_bytes(self) -> int:
        return self._file.size

    @property
    def is_final(self) -> bool:
        """Whether the run will read the same at any later time, unless its files change."""
        gone = all(each.silent and not each.exists for each in liveness.must_write(self.ranks))
        return gone and not self.waiting and self.source.was_read_whole

    def read(self, *, progress: bool = False, final: bool = False) -> None:
        """Take in what is new, and find out which ranks are alive. With `final`, a rank in doubt
        counts as silent. With `progress`, a long read shows its progress on stderr."""
        looked_s, spans = time.monotonic(), self.spans
        requests = self.source.read(heads=True, skipped_launches=self._ended_launches(looked_s))
        self._collected.add(self._with_progress(requests) if progress else requests, looked_s)
        if self.spans > spans:
            self._sort_into_launches()
        for each in self.ranks:
            each.torn = self.source.is_torn(each)
        if self.ranks:
            final = final or not self.source.can_grow
            self.waiting = self._liveness.judge(self.ranks, looked_s, final=final)

    def settle(self) -> None:
        """Read on until it is clear which ranks are alive. That can take some seconds."""
        looks = round(2 * SILENT_S / _POLL_S)
        for look in range(looks + 1):
            if not self.waiting:
                return
            if look == 1:  # One more look ends most doubts, and is not worth a message.
                print(self.waiting, file=sys.stderr)
            time.sleep(_POLL_S if look else 0)
            self.read(final=look == looks)

    def settled_run(self) -> Run:
        """Return the run once it is clear which ranks are alive, or raise Unreadable."""
        self.settle()
        liveness.read_stacks(self.ranks)
        return self.run()

    def run(self) -> Run:
        """Return the run as it has been read so far, or raise Unreadable."""
        run_id, notes = self._checked_run_id(), self.source.notes
        if self._wanted_id is None and len(self._run_ids) > 1:
            notes.append(
                f"The input holds {len(self._run_ids)} runs; this is the newest, {run_id}."
            )
        launches = self._build_launches(notes)
        return Run(
            id=run_id,
            name=self.ranks[0].run_name,
            launches=launches,
            notes=notes + _left_out(self._collected, self._inputs),
            read_again=self.source.read_again,
            offsets_s=self._offsets_s,
            others=frozenset(self._run_ids) - {run_id},
            folders=sorted({each.parent for each in self.source.journals}),
        )

    def close(self) -> None:
        self._file.close()

    def _with_progress(self, requests: Requests) -> Iterator[ExportTraceServiceRequest]:
        shown, end = 0, "\r" if sys.stderr.isatty() else "\n"
        for request in requests:
            yield request
            if self.spans - shown >= PROGRESS_EVERY:
                shown = self.spans
                print(f"Read {shown:,} spans", end=end, file=sys.stderr, flush=True)
        if shown:
            print(f"Read all {self.spans:,} spans; diagnosing", file=sys.stderr, flush=True)

    def _ended_launches(self, now_s: float) -> set[str]:
        """Return the earlier launches that have been quiet for so long that we stop looking."""
        earlier = list(self.launches.items())[:-1]
        read_s = {id_: max(each.read_s for each in ranks) for id_, ranks in earlier}
        return {id_ for id_ in read_s if now_s - read_s[id_] > 2 * SILENT_S}

    def _sort_into_launches(self) -> None:
        by_launch: dict[tuple[str, str], list[RankInput]] = defaultdict(list)
        for (run_id, launch_id, _), each in self._collected.ranks.items():
            by_launch[run_id, launch_id].append(each)
        starts_ns = {k: statistics.median_low(e.start_ns for e in v) for k, v in by_launch.items()}
        newest = sorted(by_launch, key=lambda key: -starts_ns[key])
        self._run_ids = list(dict.fromkeys(run_id for run_id, _ in newest))
        own = {id_: ranks for (run_id, id_), ranks in by_launch.items() if run_id == self.run_id}
        self._inputs = [each for ranks in own.values() for each in ranks]
        for ranks in own.values():
            self._collected.make_rows_from_spans(ranks)
        joined = _join_unmet_ranks({id_: [e for e in own[id_] if e.rows] for id_ in own})
        self._offsets_s = clocks.offsets_s(list(joined.values()))
        ordered = sorted(joined, key=lambda id_: _last_end_s(joined[id_], self._offsets_s))
        self.launches = {id_: sorted(joined[id_], key=lambda each: each.rank) for id_ in ordered}
        for ranks in list(self.launches.values())[:-1]:
            unfinished = set(liveness.must_write(ranks))
            for each in ranks:
                each.silent = each in unfinished

    def _build_launches(self, notes: list[str]) -> list[Launch]:
        """Go from the last launch to the first, as each must know where a later one resumed."""
        launches: list[Launch] = []
        in_order, resumed_at = list(self.launches.values()), math.inf
        cells = launch.CELLS // len(in_order)
        for number, launch_id in reversed(list(enumerate(self.launches))):
            builder = self._builders.setdefault(launch_id, LaunchBuilder(launch_id))
            launches.append(builder.build(in_order[number], cells, resumed_at, self._offsets_s))
            if not number or resumes.knows_its_step(in_order[number], in_order[:number]):
                resumed_at = min([resumed_at, *launches[-1].table.first.first_steps])
            elif resumes.UNPLACED not in notes:
                notes.append(resumes.UNPLACED)
        if resumes.UNPLACED not in notes and any(map(resumes.is_uncounted, self._inputs)):
            notes.append(resumes.UNCOUNTED)
        return launches[::-1]

    def _checked_run_id(self) -> str:
        name, run_id = self.source.name, self.run_id
        self.source.check_not_empty()
        if run_id is None or not self._run_ids:
            raise Unreadable(
                f"{name} holds {wording.count(self.spans, 'span')}, but none of otel_train's: "
                f'those have the scope "{schema.SCOPE}" and the resource attribute {schema.RANK}.'
            )
        if run_id not in self._run_ids:
            some = ", ".join(map(repr, self._run_ids[:5]))
            raise Unreadable(f"{name} holds no run {run_id!r}. The newest are: {some}.")
        if not self.launches:
            raise Unreadable(f"None of otel_train's spans in {name} has valid times.")
        return run_id


def read_run(
    paths: Path | Sequence[Path], run_id: str | None = None, *, progress: bool = True
) -> Run:
    """Return that run or else the newest, or raise Unreadable. Progress goes to stderr."""
    paths = [paths] if isinstance(paths, Path) else paths
    source = None
    try:
        source = Input.at(paths, run_id)
        return _read_to_the_end(source, run_id, progress)
    except Unreadable as error:
        has_files = any(path.is_file() or path.is_fifo() for path in paths)
        if run_id is not None or has_files or (source and source.journals):
            raise
        raise Unreadable(
            f"{str(error).rstrip('.')}. No steps were recorded there. If the job has run, check "
            "its `dir`, and that it calls the function that ot.instrument returned."
        ) from error


def run_of(requests: Sequence[ExportTraceServiceRequest]) -> Run:
    """Return the newest run in requests that are already in memory."""
    return _read_to_the_end(Input("the input", requests=requests), None, progress=False)


def run_without_steps(run_id: str, hosts: Mapping[int, str | None], world_size: int) -> Run:
    """Return a run of which only these ranks are known, for input that we did not record."""
    request = ExportTraceServiceRequest()
    for rank, host in hosts.items():
        group = request.resource_spans.add()
        resource = {schema.RUN_ID: run_id, schema.RANK: rank, schema.WORLD_SIZE: world_size}
        named = {schema.HOST_NAME: host} if host else {}
        attributes.fill(group.resource.attributes, resource | named)
        scope = group.scope_spans.add()
        scope.scope.name = schema.SCOPE
        # The least input that makes a rank known to the reader.
        scope.spans.add(
            name=schema.HANG, span_id=b"1" * 8, start_time_unix_nano=1, end_time_unix_nano=1
        )
    return run_of([request])


def _read_to_the_end(source: Input, run_id: str | None, progress: bool) -> Run:
    with closing(Reader(source, run_id)) as reader:
        reader.read(progress=progress)
        return reader.settled_run()


def _last_end_s(inputs: list[RankInput], offsets_s: dict[str, float]) -> float:
    return max(e.rows.latest.end_ns / 1e9 - offsets_s[e.host] for e in inputs if e.rows)


def _join_unmet_ranks(by_launch: dict[str, list[RankInput]]) -> dict[str, list[RankInput]]:
    """Join the ranks that never met: each of them, or each host, has made up a launch id."""
    joined: dict[str, list[RankInput]] = {}
    unmet: list[RankInput] = []
    ends = {id_: max(each.end_ns for each in inputs) for id_, inputs in by_launch.items() if inputs}
    for launch_id in sorted(ends, key=ends.__getitem__):
        first, *others = inputs = by_launch[launch_id]
        stuck = not others and any(alarm.phase == JOINING for alarm in first.alarms.values())
        starting = all(each.startup and each.setting(schema.WORLD_SIZE, 1) > 1 for each in inputs)
        if not (stuck or starting) or any(each.has_steps for each in inputs):
            joined[launch_id], unmet = inputs, []
        elif unmet and {each.rank for each in unmet}.isdisjoint(each.rank for each in inputs):
            unmet += inputs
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
