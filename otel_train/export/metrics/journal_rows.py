"""Decides which rows of the table of steps, and which heartbeat, go into the next frame."""

import itertools
import os
from collections.abc import Callable, Mapping
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from otel_train.base import schema
from otel_train.base.background import yield_gil
from otel_train.diagnose.failures.progress import HEARTBEAT_S, RUNNING
from otel_train.diagnose.table.accounting import Accounting
from otel_train.diagnose.table.notes import Notes
from otel_train.diagnose.table.rows import RowBlock, RowPacker
from otel_train.sensors import processes, software
from otel_train.sensors.host import HostReading
from otel_train.store.otlp import attributes, steps
from otel_train.store.otlp.steps import Heartbeat

BATCH_ROWS = 250
SHORTEST_BATCH_NS, LONGEST_BATCH_NS = 2 * 10**9, 20 * 10**9
"""Only batches carry notes. A batch comes after a tenth of the run's age, within these limits."""
_PROMPT_NS = 2 * 10**9


class JournalRows:
    """Each frame carries the new rows, so that a kill loses none. Now and then one repeats them
    all as a batch, because the report reads a few large parts much faster than many small ones."""

    def __init__(
        self,
        accounting: Accounting,
        start_ns: int,
        host: Callable[[], HostReading | None] = lambda: None,
    ) -> None:
        """`host` gives a reading that came after the last step."""
        self.new_rows = 0
        """How many rows have come since the last frame."""
        self._batch_rows = 0
        self._new, self._batch = RowPacker(start_ns, brief=True), RowPacker(start_ns)
        self._accounting, self._host = accounting, host
        self._ordinals = itertools.count()
        self._software: dict[str, str] = {}
        self._state, self._written_ns, self._mark = "", 0, processes.mark(os.getpid())
        self._born_ns = self._batched_until_ns = self._taken_until_ns = accounting.end_ns

    def add(self, block: RowBlock, notes: Notes, inspections: list[str]) -> None:
        self._new.blocks.append(block)
        self._batch.blocks.append(block)
        self._batch.notes.extend(notes)
        self._batch.inspections += inspections
        self.new_rows += len(block.table)
        self._batch_rows += len(block.table)

    def take(
        self, resource: Mapping[str, Any], heartbeat: Heartbeat, *, batch: bool
    ) -> tuple[ExportTraceServiceRequest | None, bool]:
        """Return what is new, if anything is, and whether a later batch will repeat it."""
        changed = heartbeat.state != self._state
        beat = heartbeat.beats and heartbeat.now_ns - self._written_ns >= HEARTBEAT_S * 1e9
        accounting, batch = self._accounting, batch or self._batch_rows >= BATCH_ROWS
        patience_ns = (accounting.end_ns - self._born_ns) // 10
        patience_ns = min(max(patience_ns, SHORTEST_BATCH_NS), LONGEST_BATCH_NS)
        overdue = accounting.end_ns - self._batched_until_ns >= patience_ns
        batch |= overdue and self._batch_rows > 0
        if batch:
            self._batched_until_ns, self._batch_rows = accounting.end_ns, 0
        moved = self.new_rows or self._taken_until_ns != accounting.end_ns
        host = self._host()
        if not (batch or moved or changed or beat or (host and host.runs_out)):
            return None, True
        latest = host.values if host else {}
        self._taken_until_ns, rows = accounting.end_ns, accounting.pack(self._new, latest)
        self.new_rows = 0
        if batch and resource.get(schema.LOCAL_RANK) == 0:
            # The versions would be a good part of every frame, so only batches have them.
            self._software = self._software or software.describe()
            resource = {**self._software, **resource}
        yield_gil()
        rows = accounting.pack(self._batch, latest) if batch else rows
        request = steps.encode(rows, resource, next(self._ordinals))
        # Most frames leave these out, which means: running, and written as the last step ended.
        extra: dict[str, Any] = {}
        late = heartbeat.now_ns - rows.end_ns > _PROMPT_NS
        if batch or changed or late or heartbeat.state != RUNNING or heartbeat.startup:
            extra = {schema.STEPS_STATE: heartbeat.state, schema.STEPS_WRITTEN: heartbeat.now_ns}
            extra[schema.STEPS_STARTUP] = heartbeat.startup or None
        if batch or changed:
            extra[schema.STEPS_PROCESS] = self._mark
        attributes.fill(request.resource_spans[0].scope_spans[0].spans[0].attributes, extra)
        self._state, self._written_ns = heartbeat.state, heartbeat.now_ns
        return request, not batch
