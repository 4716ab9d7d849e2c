"""Follows one rank's records, and hands on a summary for each window and validation loop."""

import copy
import math
import statistics
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

from pybase64 import b64encode_as_string

from otel_train.base import schema
from otel_train.base.background import yield_gil
from otel_train.base.guard import contained, warn_once
from otel_train.base.phases import PAUSES, PHASES, STEP_PHASES
from otel_train.base.settings import Settings
from otel_train.diagnose.table.accounting import Accounting, StepAccount
from otel_train.diagnose.table.rows import SET_ASIDE, RowPacker
from otel_train.export.metrics import logged
from otel_train.export.metrics.inspected_step import InspectedStep
from otel_train.export.metrics.journal_rows import JournalRows
from otel_train.export.metrics.observations import Observations
from otel_train.export.metrics.readings import StepReadings
from otel_train.export.metrics.summary import Position, RankSummary, Stats
from otel_train.export.metrics.totals import Totals
from otel_train.export.metrics.window import (
    BATCHES,
    GPU,
    HOST,
    ITERATION,
    MetricsWindow,
    StepKind,
    Steps,
)
from otel_train.export.resource import Resource
from otel_train.record.inspected import Inspected
from otel_train.record.records import Break, Iteration, Note, Record, TraceWindow, Validation
from otel_train.record.values import arrived
from otel_train.sensors import checkpoints
from otel_train.views.live import RankRows

_IN_EVERY_STEP = frozenset(STEP_PHASES)
_MOST_BUFFERED = 1000
_INSPECTION_S = 0.03


class _ValidationCounts:
    def __init__(self) -> None:
        self.own, self.shared = Stats(), Stats()
        self.keys = bytearray()
        self.batches = 0


class Meter:
    """Gives each step its row, and ends the windows. Only the worker's thread calls it."""

    def __init__(
        self,
        settings: Settings,
        resource: Resource,
        totals: Totals,
        publish: Callable[[RankSummary], None],
    ) -> None:
        self._settings, self._resource = settings, resource
        self._totals, self._publish = totals, publish
        self._reader = logged.Reader()
        born_ns, offset_ns = resource.attributes[schema.PROCESS_START], resource.wall_offset_ns
        self._accounting = Accounting(born_ns - offset_ns, offset_ns)
        self.readings = StepReadings(totals, resource.attributes)
        self.journal_rows = JournalRows(self._accounting, born_ns, self.readings.after_last_step)
        self._for_rank_0 = RowPacker(born_ns)
        self._validations: dict[int, _ValidationCounts] = defaultdict(_ValidationCounts)
        self.observations = Observations()
        self._window = MetricsWindow()
        self._steps = Steps(StepKind(whole=True, counted=True, timed=False))
        self._window_end = 0
        self._position: Position = (0, 0, 0)
        self._step = settings.first_step
        self._warm_up = settings.skip_first_steps
        self._epoch: int | None = None
        self._epoch_start_ns = self._epoch_end_ns = 0
        self._peeked: object = None
        self._latest_s = deque([0.0], maxlen=5)
        """The lengths of the latest steps."""
        self.inspected: InspectedStep | None = None
        """An inspected step that was just added, until the worker has taken its spans."""
        self._waiting: list[RankSummary] = []
        """A loop's last summary and later ones. They wait for the costly statistics of the run,
        which many short loops then share."""

    def add(self, record: Record) -> None:
        """Take in an ended record, and put what was logged into its attributes."""
        if isinstance(record, Iteration):
            self._add_iteration(record)
            return
        self._accounting.add(record)
        if record.name in _IN_EVERY_STEP and not (record.gaps or record.attributes):
            return
        if record.name is schema.OPTIMIZER_INIT:
            self.observations.made_optimizer = True
        if record.attributes and record.name is schema.OPTIMIZER_STEP:
            _settle_skip(record.attributes)
        if record.gaps:
            between_ns = sum(gap.end_ns - gap.start_ns for gap in record.gaps)
            record.set(schema.BETWEEN_CALLS, between_ns / 1e9)
        if record.name in PAUSES and not record.suppressed and type(record) in (Record, Validation):
            self._add_pause(record)
        if record.attributes and schema.CHECKPOINT_PATH in record.attributes:
            checkpoints.measure(record.name, record.attributes, self._note_size)
        if type(record) is Note:
            self._add_note(record)
        elif type(record) is Validation:
            self._end_validation(record)
        elif type(record) is Break:
            self._end_loop()
        elif type(record) is TraceWindow and record.last and record.loop.counted:
            self._accounting.end_loop()
            self._end_loop()

    def fold(self) -> None:
        """Bring the journal's rows and the totals up to date, and publish what waited for them."""
        self._fold_steps()
        waiting, self._waiting = self._waiting, []
        timers = self._totals.statistics() if waiting else None
        for summary in waiting:
            summary.timers = None if summary.timers is None else timers
            self._publish(summary)

    def peek(self, open_iteration: Iteration | None) -> None:
        """Publish the open window as it stands, for a wandb run that ends before it does."""
        self._fold_steps()
        window, step = self._window, self._step
        state = (id(window), window.iterations, open_iteration and len(open_iteration.logs or ()))
        if state == self._peeked or not (window or open_iteration):
            return
        self._peeked, window = state, copy.deepcopy(window)
        if open_iteration is not None and open_iteration.stepped is not None:
            iteration, step = copy.copy(open_iteration), open_iteration.step + 1
            iteration.end_ns = open_iteration.stepped.end_ns
            batches = list(self._reader.batches(list(iteration.logs or ())))
            _set_attributes(iteration, batches)
            account = self._accounting.peek(iteration)
            steps = Steps(StepKind(whole=True, counted=True, timed=not self._warm_up))
            steps.rows, steps.accounts = [(0, iteration.step, account.seconds)], [account]
            window.add_batches(batches)
            window.add_steps(steps)
        summary = self._describe(window, step)
        summary.provisional = True
        summary.position = (self._position[0], self._end_of(step - 1), 0)
        self._sign(summary)

    def close(self) -> None:
        """Publish what came after the last loop."""
        self._fold_steps()
        if self._window and self._resource.attributes[schema.RANK] == 0:
            self._end_window(alone=True)

    def _add_iteration(self, iteration: Iteration) -> None:
        iteration.taken = True
        batches = self._take(iteration.logs) if iteration.logs else []
        _set_attributes(iteration, batches)
        if iteration.validation is not None:
            self._accounting.add(iteration)
            self._add_validation(iteration.validation, batches, iteration)
            return
        step, root = iteration.step, iteration.parent
        failed = iteration.failure is not None and iteration.stepped is None
        counted = not failed and (not isinstance(root, TraceWindow) or root.loop.counted)
        if counted and not self._window_end - self._settings.log_every <= step < self._window_end:
            self._resource.attributes.setdefault(schema.FIRST_STEP_SOURCE, iteration.step_source)
            self._jump_to(step)
        self._buffer(iteration, counted)
        if not counted:
            return
        self._step = step + 1
        if batches:
            self._add_batches(batches)
        if iteration.attributes and schema.GPU_MEMORY_PEAK in iteration.attributes:
            self._window.memory_peak = iteration.attributes[schema.GPU_MEMORY_PEAK]
        if self._warm_up:
            self._warm_up -= 1
        if iteration.epoch != self._epoch:
            self._end_epoch()
            self._epoch, self._epoch_start_ns = iteration.epoch, iteration.start_ns
        self._epoch_end_ns = iteration.end_ns
        if self._step == self._window_end:
            self._end_window()

    def _buffer(self, iteration: Iteration, counted: bool) -> None:
        profiled = schema.PROFILED in (iteration.attributes or ())
        unusual = profiled or self._warm_up > 0
        kind = (
            iteration.timed and iteration.failure is None,
            counted,
            iteration.timed and not unusual,
        )
        if kind != self._steps.kind or len(self._steps.rows) >= _MOST_BUFFERED:
            self._fold_steps()
            self._steps.kind = StepKind(*kind)
        readings = self.readings.describe(iteration, warming_up=unusual)
        steps, (account, row) = self._steps, self._accounting.close(iteration)
        if row is not None:
            account.seconds |= readings
            notes = self.observations.notes(iteration, account)
            if profiled:
                notes.samples.clear()
            steps.notes.add(iteration.step, notes, timed=steps.kind.timed)
            if iteration.inspected is not None:
                with contained("an inspected step"):
                    self._add_inspection(iteration, iteration.inspected, account)
            self._latest_s.append(account.duration_s)
        steps.rows.append(row or (0, iteration.step, account.seconds))
        steps.accounts.append(account)

    def _add_inspection(self, iteration: Iteration, seen: Inspected, account: StepAccount) -> None:
        step = InspectedStep(iteration, seen, account)
        iteration.set(schema.INSPECTED, True)
        # A step that is longer than we can have made it stays in the checks, so no stall hides.
        usual_s = statistics.median(self._latest_s)
        if account.duration_s <= 1.5 * usual_s + 3 * step.our_s + _INSPECTION_S:
            account.seconds[SET_ASIDE] = 1.0
        self._steps.inspections.append(step.inspection().dumps())
        yield_gil()
        self.inspected = step

    def _fold_steps(self) -> None:
        """Hand the buffered steps to the journal, the window and the totals."""
        if not (steps := self._steps).rows:
            return
        self._steps = Steps(steps.kind)
        if steps.kind.whole:
            self.journal_rows.add(steps.block, steps.notes, steps.inspections)
        if not steps.kind.counted:
            return
        self._window.add_steps(steps)
        self._totals.add_steps(steps)
        self._totals.gauges[schema.METRIC_STEP] = self._step
        if steps.kind.whole:
            self._for_rank_0.blocks.append(steps.block)
            self._for_rank_0.notes.extend(steps.notes, merged=True)
            self._for_rank_0.inspections += steps.inspections

    def _jump_to(self, step: int) -> None:
        self._resource.attributes.setdefault(schema.FIRST_STEP, step)
        self._fold_steps()
        if self._window.iterations:
            self._end_window()
        self._window_end = self._end_of(step)

    def _end_of(self, step: int) -> int:
        return (step // self._settings.log_every + 1) * self._settings.log_every

    def _take(self, logs: list[dict[str, Any]]) -> list[logged.Batch]:
        entries = logs[:]
        del logs[: len(entries)]
        return list(self._reader.batches(entries))

    def _add_batches(self, batches: list[logged.Batch]) -> None:
        self._window.add_batches(batches)
        for batch in batches:
            if (loss := batch.loss) is not None and math.isfinite(loss):
                self._totals.losses[schema.TRAIN] = loss

    def _end_epoch(self) -> None:
        if self._epoch is not None:
            self._totals.add_epoch((self._epoch_end_ns - self._epoch_start_ns) / 1e9)
        self._epoch = None

    def _add_note(self, note: Note) -> None:
        batches = self._take(note.logs)
        if note.validation is not None:
            self._add_validation(note.validation, batches, None)
            return
        self._add_batches(batches)
        self._totals.add_counts(counts := logged.span_attributes(batches))
        if schema.SAMPLES in counts:
            self._window.add_samples(counts[schema.SAMPLES])

    def _note_size(self, size_bytes: int) -> None:
        self._totals.gauges[schema.METRIC_CHECKPOINT_SIZE] = size_bytes

    def _add_pause(self, record: Record) -> None:
        self.readings.interrupt()
        duration_s = (record.end_ns - record.start_ns) / 1e9
        if PHASES[record.name].metric:
            self._window.own.add(record.name, duration_s)
        self._totals.seconds[record.name] += duration_s
        if record.name is schema.CHECKPOINT_SAVE:
            self._totals.gauges[schema.METRIC_CHECKPOINT_DURATION] = duration_s

    def _add_validation(
        self, validation: Validation, batches: list[logged.Batch], iteration: Iteration | None
    ) -> None:
        counts = self._validations[validation.id]
        if iteration is not None:
            counts.own.add(ITERATION, (iteration.end_ns - iteration.start_ns) / 1e9)
            counts.shared.add(BATCHES, 1)
        for batch in batches:
            logged.add_numbers(counts.shared, batch)
            if len(counts.keys) < 8 * logged.MAX_KEYS:
                counts.keys += batch.hashed_keys()
            if not logged.add_validation(counts.shared, batch):
                rank = self._resource.attributes[schema.RANK]
                number = iteration.batch if iteration else counts.batches
                warn_once(
                    "unstable",
                    f"the validation loss of rank {rank}, batch {number} is {batch.loss}; "
                    "such batches are left out of val/loss, and counted in val/unstable_count",
                )
            counts.batches += 1

    def _end_validation(self, validation: Validation) -> None:
        counts = self._validations.pop(validation.id, None) or _ValidationCounts()
        summary = RankSummary(iteration=validation.step, keys=b64encode_as_string(counts.keys))
        summary.own, summary.shared = counts.own.pack(), counts.shared.pack()
        if (loss := counts.shared.mean(logged.LOSS)) is not None:
            validation.set(schema.LOSS, loss)
            self._totals.losses[schema.VALIDATION] = loss
        _, step, ordinal = self._position
        self._fold_steps()
        if validation.step < step and self._window.iterations:
            self._end_window()
        self._send(summary, validation.step, ordinal + 1 if step == validation.step else 1)

    def _end_loop(self) -> None:
        self.readings.interrupt()
        self._end_epoch()
        self._end_window(last=True)
        self._position = (self._position[0] + 1, 0, 0)

    def _end_window(self, *, last: bool = False, alone: bool = False) -> None:
        self._fold_steps()
        window = self._window
        yield_gil()
        end = self._window_end if window.iterations else self._end_of(self._step)
        self._window, self._window_end = MetricsWindow(), 0
        summary, who = self._describe(window, self._step), self._resource.current()
        summary.alone, summary.timers = alone, {} if last else None
        yield_gil()
        place = (schema.RANK, schema.HOST_NAME, schema.PIPELINE_STAGE, schema.LAYOUT_KNOWN)
        summary.rows = RankRows._make(
            (*map(who.get, place), self._accounting.pack(self._for_rank_0))
        )
        self._send(summary, end, 0)

    def _describe(self, window: MetricsWindow, step: int) -> RankSummary:
        values: dict[str, float | None] = {"memory_peak": window.memory_peak}
        if (reading := self._totals.gpu) is not None and window.iterations:
            percent = None if reading.utilization is None else 100 * reading.utilization
            values |= {"temperature": reading.temperature_c, "power": reading.power_w}
            values["utilization"] = percent
        for name, value in values.items():
            if value is not None:
                window.own.add(f"{GPU}/{name}", value)
        for name, value in self._totals.host.items() if window.iterations else ():
            window.own.add(f"{HOST}/{name.rpartition('.')[2]}", value)
        summary = window.summary()
        summary.iteration = step
        return summary

    def _send(self, summary: RankSummary, step: int, ordinal: int) -> None:
        stretch = self._position[0]
        if (stretch, step, ordinal) <= self._position:
            stretch += 1
        self._position = summary.position = (stretch, step, ordinal)
        self._sign(summary)

    def _sign(self, summary: RankSummary) -> None:
        who = self._resource.current()
        summary.rank, summary.replica = who[schema.RANK], who[schema.REPLICA]
        if self._waiting or summary.timers is not None:
            self._waiting.append(summary)
        else:
            self._publish(summary)


def _settle_skip(attributes: dict[str, Any]) -> None:
    """A fused optimizer's step has the number of overflows here, or a mark of it."""
    if arrived(attributes.pop(schema.SKIPPED, None)):
        attributes[schema.SKIPPED] = True


def _set_attributes(iteration: Iteration, batches: list[logged.Batch]) -> None:
    """Give the iteration what was logged. The hooks' counts fill in for those that were not."""
    values = logged.span_attributes(batches) if batches else {}
    if iteration.validation is None:
        if iteration.fetched_samples is not None:
            values.setdefault(schema.SAMPLES, iteration.fetched_samples)
        if iteration.fetched_tokens:
            values.setdefault(schema.TOKENS, iteration.fetched_tokens)
        if (counts := list(map(arrived, iteration.unpadded_tokens))) and None not in counts:
            values.setdefault(schema.TOKENS, sum(counts))
    if values:
        iteration.attributes = values | iteration.attributes if iteration.attributes else values
