"""Sorts OTLP requests by run, launch and rank, and keeps what the report needs of them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import ScopeSpans, Span, Status

from otel_train.base import schema
from otel_train.diagnose.failures import progress
from otel_train.diagnose.failures.alarms import UNKNOWN, Alarm
from otel_train.diagnose.table.code import KeptNotes
from otel_train.diagnose.table.rows import PackedRows
from otel_train.store.otlp import steps
from otel_train.store.otlp.attributes import as_dict
from otel_train.store.otlp.steps import Heartbeat
from otel_train.store.reader.failures import FailedSpans
from otel_train.store.reader.rows import RowFile, StoredRows
from otel_train.store.reader.spans import RankSpans, whole_number

MOST_RANKS = 1 << 20
NOTES_BYTES, NOTES_BYTES_A_RANK = 24 << 20, 1 << 20

Address = tuple[str, str, int]
"""The run id, the launch id and the rank."""


@dataclass(slots=True, eq=False)
class RankInput:
    """What the input holds of one rank of one launch."""

    launch_id: str
    rank: int
    resource: dict[str, Any] = field(default_factory=dict)
    rows: StoredRows | None = None
    spans: RankSpans | None = field(default_factory=RankSpans)
    """The source of `rows` for a rank that wrote no table; None for one that did."""
    notes: KeptNotes | None = None
    alarms: dict[bytes, Alarm] = field(default_factory=dict)
    failed: FailedSpans = field(default_factory=FailedSpans)
    torn: bool = False
    """Its journal ends in the middle of a frame."""
    loop_end_s: float = 0.0
    end_ns: int = 0
    heartbeat: Heartbeat | None = None
    startup: Heartbeat | None = None
    """The last heartbeat of its start-up."""
    mark: str | None = None
    """The name of its process for `processes.exists`; None if its version wrote no heartbeats."""
    requests: int = 0
    """How many requests have brought spans of it."""
    read_s: float = -math.inf
    """When the last look began that found something new of it, by `time.monotonic`."""
    heard_s: float = -math.inf
    """The same, but the first look does not count, as what that finds may be of any age."""
    silent: bool = False
    exists: bool | None = None
    stack: str = ""
    """These three are as in `Progress`."""

    @property
    def host(self) -> str:
        return str(self.resource.get(schema.HOST_NAME, f"an {UNKNOWN} host"))

    @property
    def run_name(self) -> str | None:
        name = self.resource.get(schema.SERVICE_NAME)
        return None if name is None else str(name).removesuffix(schema.STEPS_SERVICE)

    @property
    def start_ns(self) -> int:
        return self.setting(schema.PROCESS_START, self.end_ns)

    @property
    def written_ns(self) -> int:
        return max(self.end_ns, self.heartbeat.now_ns if self.heartbeat else 0)

    @property
    def state(self) -> str:
        own = self.own_state
        if (seen := self.failed.exit) is not None and own != progress.UNKNOWN:
            return (
                progress.FAILED if seen.exit_status or own == progress.FAILED else progress.FINISHED
            )
        # What is torn off may have told of a failure.
        return progress.IDLE if self.torn and own == progress.FINISHED else own

    @property
    def own_state(self) -> str:
        if self.heartbeat and self.mark is not None and self.heartbeat.state in progress.WRITTEN:
            # A rank writes `failed` after any loop that was cut short.
            sound = self.heartbeat.state == progress.FAILED and self.failed.left_loop
            return progress.FINISHED if sound else self.heartbeat.state
        return progress.UNKNOWN

    @property
    def has_steps(self) -> bool:
        return self.rows is not None and self.rows.first_step is not None

    def add_heartbeat(self, heartbeat: Heartbeat, mark: str | None) -> None:
        self.mark = self.mark if mark is None else mark
        if self.heartbeat is None or heartbeat.now_ns >= self.heartbeat.now_ns:
            self.heartbeat = heartbeat
        if heartbeat.startup and heartbeat.now_ns >= (self.startup or heartbeat).now_ns:
            self.startup = heartbeat

    def setting(self, key: str, default: int) -> int:
        value = whole_number(self.resource.get(key))
        return default if value is None else value

    def add_rows(self, packed: PackedRows, file: RowFile) -> None:
        if self.notes is None:
            ranks = max(1, self.setting(schema.WORLD_SIZE, 1))
            self.notes = KeptNotes(min(NOTES_BYTES // ranks, NOTES_BYTES_A_RANK))
        self.notes.add(packed.first_row, packed.notes)
        if self.rows is None:
            self.rows = StoredRows(file, packed)
        else:
            self.rows.add(packed)


class Sorter:
    """Finds our spans in requests, and says whose they are."""

    def __init__(self) -> None:
        self.spans = self.foreign = 0
        self._known: dict[bytes, tuple[Address | None, dict[str, Any]]] = {}

    def ours(
        self, request: ExportTraceServiceRequest
    ) -> Iterator[tuple[Address, dict[str, Any], ScopeSpans]]:
        for group in request.resource_spans:
            # Every request repeats its resource, and comparing bytes is cheaper than decoding.
            key = group.resource.SerializeToString()
            if key not in self._known:
                resource = as_dict(group.resource.attributes)
                self._known[key] = _address(resource), resource
            address, resource = self._known[key]
            for scope in group.scope_spans:
                self.spans += (count := len(scope.spans))
                if address and count and scope.scope.name in (schema.SCOPE, schema.STEPS_SCOPE):
                    yield address, resource, scope
                else:
                    self.foreign += count


class Collected(Sorter):
    """Every run in the input. The rows of their tables are stored in `file`."""

    def __init__(self, file: RowFile) -> None:
        super().__init__()
        self.ranks: dict[Address, RankInput] = {}
        self.unreadable = 0
        self._file = file
        self._with_new_spans: set[RankInput] = set()

    def add(self, requests: Iterable[ExportTraceServiceRequest], looked_s: float) -> None:
        """Take what was found by one look at the input, which began at `looked_s`."""
        for request in requests:
            for address, resource, scope in self.ours(request):
                if (rank := self.ranks.get(address)) is None:
                    rank = self.ranks[address] = RankInput(*address[1:], read_s=looked_s)
                if rank.read_s < looked_s:
                    rank.read_s = rank.heard_s = looked_s
                rank.resource = rank.resource | resource
                rank.requests += 1
                rank.end_ns = max(rank.end_ns, scope.spans[-1].end_time_unix_nano)
                if scope.scope.name == schema.STEPS_SCOPE:
                    self._add_table(rank, scope.spans)
                else:
                    self._add_spans(rank, scope.spans)

    def make_rows_from_spans(self, launch: list[RankInput]) -> None:
        """Give rows to the ranks of a launch that wrote no table, as in journal format 1."""
        if self._with_new_spans.isdisjoint(launch):
            return
        self._with_new_spans.difference_update(launch)
        last_windows = {id_ for each in launch if each.spans for id_ in each.spans.last_windows()}
        for each in launch:
            if each.spans:
                each.rows = None
                for packed in each.spans.rows(each.setting(schema.PROCESS_START, 0), last_windows):
                    each.add_rows(packed, self._file)

    def _add_table(self, rank: RankInput, spans: Iterable[Span]) -> None:
        for span in spans:
            values = steps.values_of(span)
            if (packed := steps.decode(span, values)) is None:
                self.unreadable += 1
                continue
            if rank.spans is not None:
                rank.spans = rank.rows = None
            rank.add_rows(packed, self._file)
            rank.add_heartbeat(*steps.heartbeat_of(span, values))

    def _add_spans(self, rank: RankInput, spans: Sequence[Span]) -> None:
        for span in spans:
            _note_event(rank, span)
        if rank.spans is not None:
            rank.spans.add(spans)
            self._with_new_spans.add(rank)


def _address(resource: dict[str, Any]) -> Address | None:
    rank = whole_number(resource.get(schema.RANK))
    if rank is None or not 0 <= rank < MOST_RANKS:
        return None
    ids = (str(resource.get(key, UNKNOWN)) for key in (schema.RUN_ID, schema.LAUNCH_ID))
    return next(ids), next(ids), rank


def _note_event(target: RankInput, span: Span) -> None:
    """Keep hangs, failures and the ends of loops. A span of the user's can have our names too."""
    name = span.name
    failed = span.status.code == Status.STATUS_CODE_ERROR
    if failed or name in (schema.FAILURE, schema.TRAINING_LOOP):
        target.failed.add(target.rank, span)
    if name not in (schema.TRAINING_LOOP, schema.HANG):
        return
    values = as_dict(span.attributes)
    since_s, end_s = span.start_time_unix_nano / 1e9, span.end_time_unix_nano / 1e9
    if name == schema.TRAINING_LOOP and not (failed or values.get(schema.INTERRUPTED)):
        target.loop_end_s = max(target.loop_end_s, end_s)
    elif name == schema.HANG and schema.HANG_PHASE in values:
        target.alarms[span.span_id] = Alarm.of(target.rank, since_s, end_s, values)
