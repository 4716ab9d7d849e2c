"""Says where one rank's time went: each moment counts once, for the innermost phase that was open.

A running rank feeds it its records, and the report feeds it the spans of input that has no table.
"""

import copy
from collections.abc import Mapping

from otel_train.base import schema
from otel_train.base.phases import (
    INTERRUPTIONS,
    PAUSES,
    PHASES,
    SPARSE_PHASES,
    STEP_PHASES,
    WAIT_PHASES,
)
from otel_train.diagnose.table import rows
from otel_train.diagnose.table.rows import PackedRows, Row, RowPacker
from otel_train.diagnose.table.timings import HIDDEN_WAITS, SPAN_READINGS
from otel_train.record.records import Iteration, Record, ValidationPart

_PAUSES = frozenset(PAUSES)
_PHASES = frozenset(name for name in STEP_PHASES if PHASES[name].has_span)
_NOT_IN_THE_STEP = frozenset({*PAUSES, rows.COMPILE_OUTSIDE})
_LISTS = {schema.GPU_THROTTLED: rows.THROTTLED, schema.HIDDEN_WAITS: HIDDEN_WAITS}
"""The attributes that list words, each of which has a column."""
_OURS = frozenset({*PHASES, schema.ITERATION, schema.OPTIMIZER_INIT})
_READINGS = frozenset(SPAN_READINGS)
_MOST_OPEN = 1000

ATTRIBUTES = (*SPAN_READINGS, *_LISTS, schema.PROFILED)
"""The attributes of an iteration that go into its row."""


class StepAccount:
    """Holds the times of one training iteration."""

    __slots__ = (
        "backward_ends_ns",
        "duration_s",
        "forwards",
        "interruptions_s",
        "seconds",
        "spans_s",
        "start_ns",
        "stops",
        "waits_s",
    )

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        """The step's values, by column of the table."""
        self.waits_s: dict[str, float] = {}
        """The waits for other ranks, by the phase that they were in."""
        self.interruptions_s: dict[str, float] = {}
        """Compilation and garbage collection, by the phase that they were in."""
        self.spans_s: dict[str, float] = {}
        """The time in the user's own spans, by name. It also counts for the phase around them."""
        self.stops: list[tuple[int, int]] = []
        """The starts and ends of waits and interruptions, which are no module's time."""
        self.backward_ends_ns: list[int] = []
        self.forwards = self.start_ns = 0
        self.duration_s = 0.0
        """The iteration's duration, without the pauses inside it."""


class Accounting:
    """Takes one rank's records, each after those inside it, and makes a row of each step."""

    def __init__(self, start_ns: int, wall_offset_ns: int = 0, *, complete: bool = True) -> None:
        """`start_ns` is the start of the process. Unless the records are `complete`, a jump in the
        steps means that some are missing, and the time across it is left out."""
        self.end_ns = start_ns
        """How far the records reach."""
        self._offset_ns = wall_offset_ns
        self._complete = complete
        self._open: dict[int, StepAccount] = {}
        self._step, self._rewinds, self._step_end_ns = rows.NO_STEP, 0, start_ns
        self._epoch = 0
        self._gap: dict[str, float] = {}
        """What has happened since the last step."""
        self._explained_s = self._waited_s = 0.0
        self._gap_is = rows.STARTUP

    def add(self, record: Record) -> None:
        """Take in an ended span that is no training iteration."""
        name = record.name
        if record.suppressed or name == schema.CHECKPOINT_WRITE or type(record) is ValidationPart:
            return
        holder, pause, outer = None, None, record.parent
        while outer is not None:
            if outer.suppressed:
                pass
            elif type(outer) is Iteration:
                if outer.validation is None:
                    break
                pause = pause or schema.VALIDATION_LOOP
            elif outer.name in _PAUSES:
                pause = pause or outer.name
            elif outer.name == name == schema.COMPILE:
                return
            elif holder is None and outer.name in _PHASES:
                holder = outer.name
            outer = outer.parent

        seconds = (record.end_ns - record.start_ns) / 1e9
        account = None if outer is None else self._open.get(outer.id) or self._begin(outer)
        if account is None:
            self.end_ns = max(self.end_ns, record.end_ns)
        values = self._gap if account is None else account.seconds
        if account is not None and pause is None and name in _PHASES:
            _move(values, holder or schema.OTHER, name, seconds)
            if record.host_ns is not None:
                _move_on_gpu(values, holder or schema.OTHER, record)
            if name == schema.FORWARD:
                account.forwards += 1
                for gap in record.gaps:
                    _move(values, name, schema.OTHER, (gap.end_ns - gap.start_ns) / 1e9)
                    _move_on_gpu(values, name, gap)
            elif name == schema.BACKWARD:
                account.backward_ends_ns.append(record.end_ns)
            elif holder is not None and name in WAIT_PHASES:
                _move(account.waits_s, None, holder, seconds)
                account.stops.append((record.start_ns, record.end_ns))
        elif account is not None and pause is None and name in INTERRUPTIONS:
            _move(values, None, name, seconds)
            _move(account.interruptions_s, None, holder or schema.OTHER, seconds)
            account.stops.append((record.start_ns, record.end_ns))
        elif account is not None and pause is None and name not in _OURS:
            if not name.startswith((schema.MODULE_PREFIX, schema.HOOK_PREFIX)):
                _move(account.spans_s, None, name, seconds)
        elif (name in _PAUSES and name != pause) or name == schema.COMPILE:
            source = pause or ((holder or schema.OTHER) if account else _sparse(holder))
            _move(values, source, name if name in _PAUSES else rows.COMPILE_OUTSIDE, seconds)
            if name in _PAUSES:
                _move(values, None, rows.COUNTS[name], 1)
            _move_on_gpu(values, source, record)
            self._explained_s += 0 if source else seconds
        elif name in SPARSE_PHASES and pause is None:
            # A sparse phase belongs to the step that it prepares.
            _move(values, None, name, seconds)
            self._explained_s += seconds
        elif name in WAIT_PHASES and pause is None and holder in SPARSE_PHASES:
            _move(values, holder, schema.COLLECTIVE, seconds)
        elif name in WAIT_PHASES and pause is None:
            self._waited_s += seconds

    def close(self, iteration: Iteration) -> tuple[StepAccount, Row | None]:
        """Take in a training iteration. One that did not run to its end gives no row."""
        account = self._open.pop(iteration.id) if iteration.id in self._open else StepAccount()
        _closed(account, iteration)
        values, step = account.seconds, iteration.step
        self.end_ns = max(self.end_ns, iteration.end_ns)
        if iteration.failure is not None or not iteration.timed:
            self._add_outside(account.duration_s)
            for name in values.keys() & {*_NOT_IN_THE_STEP, *rows.COUNTS.values()}:
                _move(self._gap, None, name, values[name])
                self._explained_s += values[name] if name in _NOT_IN_THE_STEP else 0
            return account, None
        if self._waited_s and self._gap_is == schema.BETWEEN:
            self._add_outside(self._waited_s)
        for name, seconds in self._gap.items():
            _move(values, None, name, seconds)
            account.duration_s += seconds if name in _PHASES else 0
        if self._complete or step <= self._step + 1 or self._gap_is == rows.STARTUP:
            values[self._gap_is] = self._unexplained_s(iteration.start_ns)
        if iteration.epoch != self._epoch and self._step != rows.NO_STEP:
            values[rows.NEW_EPOCH] = 1.0
        self._epoch = iteration.epoch
        self._rewinds += step <= self._step
        self._step, self._step_end_ns = step, max(self._step_end_ns, iteration.end_ns)
        self._gap, self._gap_is, self._explained_s, self._waited_s = {}, schema.BETWEEN, 0.0, 0.0
        return account, (self._rewinds, step, values)

    def peek(self, iteration: Iteration) -> StepAccount:
        """Return the account of an iteration that is still open, as if it had ended."""
        account = _closed(copy.deepcopy(self._open.get(iteration.id)) or StepAccount(), iteration)
        account.seconds[self._gap_is] = self._unexplained_s(iteration.start_ns)
        return account

    def end_loop(self) -> None:
        """Note that a loop has ended, so that the time until the next step counts as idle."""
        if self._gap_is == schema.BETWEEN:
            self._gap_is = rows.IDLE

    def pack(self, packer: RowPacker, readings: Mapping[str, float] = {}) -> PackedRows:
        """Return the rows that `packer` was given, and the time and the readings since them."""
        rest = {**self._gap, **readings}
        for name in _PHASES & rest.keys():
            _move(rest, None, rows.OUTSIDE, rest.pop(name))
        if unexplained_s := self._unexplained_s(self.end_ns):
            _move(rest, None, rows.OUTSIDE, unexplained_s)
        return packer.take(rest, self._step_end_ns + self._offset_ns, self.end_ns + self._offset_ns)

    def _begin(self, iteration: Record) -> StepAccount:
        if len(self._open) >= _MOST_OPEN:
            # A span that comes after its iteration, or whose iteration is lost, stays behind.
            del self._open[next(iter(self._open))]
        account = self._open[iteration.id] = StepAccount()
        return account

    def _add_outside(self, seconds: float) -> None:
        _move(self._gap, None, rows.OUTSIDE, seconds)
        self._explained_s += seconds

    def _unexplained_s(self, until_ns: int) -> float:
        seconds = (until_ns - self._step_end_ns) / 1e9 - self._explained_s
        # What rounding leaves between spans that touch is not a phase.
        return seconds if seconds > 2e-9 else 0.0


def _sparse(holder: str | None) -> str | None:
    """Return `holder` if it counts outside an iteration, as only the sparse phases do."""
    return holder if holder in SPARSE_PHASES else None


def _move(values: dict[str, float], source: str | None, target: str, amount: float) -> None:
    values[target] = values.get(target, 0.0) + amount
    if source is not None:
        values[source] = values.get(source, 0.0) - amount


def _move_on_gpu(values: dict[str, float], source: str | None, record: Record) -> None:
    """Move the host's time and the GPU's idle time, if the record was timed on the GPU."""
    if record.host_ns is not None:
        target = schema.OTHER if type(record) is Iteration else record.name
        for columns, ns in ((rows.CAUGHT_UP, record.caught_up_ns), (rows.ON_HOST, record.host_ns)):
            for name, seconds in ((target, ns / 1e9), (source, -ns / 1e9)):
                if name in columns:
                    _move(values, None, columns[name], seconds)


def _closed(account: StepAccount, iteration: Iteration) -> StepAccount:
    values, seconds = account.seconds, (iteration.end_ns - iteration.start_ns) / 1e9
    _move(values, None, schema.OTHER, seconds)
    _move_on_gpu(values, None, iteration)
    for name, value in values.items():
        if value < 2e-9:
            values[name] = 0.0
        elif name in _NOT_IN_THE_STEP:
            seconds -= value
    account.duration_s, account.start_ns = seconds, iteration.start_ns
    if iteration.attributes:
        _add_readings(values, iteration.attributes)
    return account


def _add_readings(values: dict[str, float], attributes: dict[str, object]) -> None:
    for name, value in attributes.items():
        if name in _READINGS and isinstance(value, (int, float)) and abs(value) < 2**53:
            values[name] = value
        elif value and name == schema.PROFILED:
            values[rows.PROFILED] = 1.0
        elif value and (columns := _LISTS.get(name)) is not None:
            found = columns.keys() & map(str.strip, str(value).split(","))
            values.update({columns[word]: 1.0 for word in found})
