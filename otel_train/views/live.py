"""Rank 0's table of steps while the job runs, and what it logs as the verdict changes."""

import logging
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from otel_train.base import schema
from otel_train.base.background import yield_gil
from otel_train.base.guard import logger
from otel_train.diagnose import wording
from otel_train.diagnose.diagnosis import diagnose
from otel_train.diagnose.findings import (
    NONFINITE_LOSS,
    WASTED_TRAINING,
    Finding,
    Statement,
    Straggler,
)
from otel_train.diagnose.table import goodput, rows
from otel_train.diagnose.table.code import KeptNotes
from otel_train.diagnose.table.inspections import KeptInspections
from otel_train.diagnose.table.modules import Role, module_costs
from otel_train.diagnose.table.rows import PackedRows
from otel_train.diagnose.table.table import RECENT_STEPS, StepTable
from otel_train.diagnose.table.timings import Ranks
from otel_train.store.reader.rows import Part, Rows
from otel_train.views.alerts import Alert, of_found

CELLS, LEAST_COLUMNS, MOST_COLUMNS = 1 << 15, 48, 2048
"""The size of the table. Rank 0 is training too."""
CPU_SHARES = (0.01, 0.002)
"""Of the job's time, in its first minute and later. Windows that come faster share a diagnosis."""
NOTES_BYTES = 16 << 10
WAITING_BYTES = 1 << 18
ONCE_S = 5.0
"""What is seen only once, a stall or a finding at the very end, must cost this for a warning."""


class RankRows(NamedTuple):
    rank: int
    host: str
    pipeline_stage: int
    layout_known: bool
    packed: PackedRows


class LiveDiagnosis:
    """Diagnoses a job from each window's rows. Its memory depends only on the number of ranks."""

    def __init__(self, world_size: int, warm_up_steps: int) -> None:
        self.goodput: float | None = None
        self.straggler: Straggler | None = None
        """The worst rank that is still slow."""
        self.kinds: set[str] = set()
        """The kinds of the findings that hold."""
        self.verdict: list[Statement] = []
        self.alarming: list[Alert] = []
        """The stragglers and the wasted training that hold."""
        ranks = Ranks(np.arange(world_size), [""] * world_size, np.zeros(world_size, int), False)
        columns = min(max(CELLS // world_size, LEAST_COLUMNS), MOST_COLUMNS)
        self._table = StepTable(ranks, columns=columns, warm_up_steps=warm_up_steps)
        self._table.code.notes = {rank: KeptNotes(NOTES_BYTES) for rank in range(world_size)}
        self._table.inspections = {rank: KeptInspections() for rank in range(world_size)}
        self._waiting: list[RankRows] = []
        self._waiting_bytes = 0
        self._due_ns = 0.0
        self._last_steps = [rows.NO_STEP] * 2
        """As of the last two diagnoses."""
        self._found_before: set[str] = set()
        self._announced: dict[object, int] = {}
        """The level at which each finding's subject, and each stall's step, was logged."""

    def update(self, window: list[RankRows], *, last: bool = False) -> None:
        """Take the ranks that reported one window; `last` if it ends a training loop."""
        window = [each for each in window if 0 <= each.rank < len(self._table.ranks.hosts)]
        if not window:
            return
        self._waiting += window
        self._waiting_bytes += len(window) * len(window[0].packed.data)
        now_ns = window[0].packed.end_ns
        due = last or now_ns >= self._due_ns
        if due or self._waiting_bytes >= WAITING_BYTES:
            waiting, self._waiting, self._waiting_bytes = self._waiting, [], 0
            self._add(waiting)
            yield_gil()
        if due and self._table.steps:
            started_ns = time.thread_time_ns()
            self._judge(last)
            share = CPU_SHARES[bool(now_ns / 1e9 - self._table.starts_s[window[0].rank] > 60)]
            self._due_ns = now_ns + (time.thread_time_ns() - started_ns) / share

    def note_resource(self, resource: Mapping[str, Any]) -> None:
        """Take rank 0's missing hooks and its changes of model for those of all ranks."""
        self._table.ranks.missing_hooks = resource.get(schema.MISSING_HOOKS, "")
        self._table.ranks.note_models(resource)

    def modules(self) -> list[Role]:
        """Return the modules, the costliest first."""
        table = self._table
        return module_costs(table, table.whole()).roles() if table.timed_steps else []

    def _add(self, reports: list[RankRows]) -> None:
        table = self._table
        for each in reports:
            table.ranks.hosts[each.rank] = each.host
            table.code.notes[each.rank].add(each.packed.first_row, each.packed.notes)
            table.inspections[each.rank].add(each.packed.first_row, each.packed.inspections)
        places = [each.rank for each in reports]
        table.ranks.stages[places] = [each.pipeline_stage for each in reports]
        table.ranks.layout_known = any(each.layout_known for each in reports)
        np.fmin.at(table.starts_s, places, [each.packed.start_ns / 1e9 for each in reports])
        table.ends_s[places] = [each.packed.end_ns / 1e9 for each in reports]
        parts = [Part(e.rank, e.packed.first_row, e.packed.columns, e.packed.data) for e in reports]
        Rows.unpack(parts, rows.known_columns(*{each.columns for each in parts})).add_to(table)

    def _judge(self, last: bool) -> None:
        table, diagnosis = self._table, diagnose(self._table)
        yield_gil()
        spent = goodput.account([goodput.launch_time(table)])
        self.goodput = spent.ratio if spent else None
        slow = self._follow_straggler(diagnosis.stragglers)
        self._follow_findings(diagnosis.findings, last)
        if not (table.last_nonfinite >= self._last_steps[0]).any():
            self.kinds.discard(NONFINITE_LOSS)
        for stall in diagnosis.stalls:
            statement = stall.statement(alone=len(table.ranks.hosts) == 1)
            self._announce(stall.step, statement, loud=stall.seconds >= ONCE_S)
        if unheard := np.setdiff1d(table.ranks.numbers, table.recorded).tolist():
            diagnosis.doubts.insert(0, f"No steps were recorded for {wording.ranks(unheard)}.")
        self.verdict = diagnosis.statements(table.ranks.hosts)
        held = [each for each in diagnosis.findings if each.kind in self.kinds]
        self.alarming = of_found([*slow, *held])
        if last:
            for statement in self.verdict:
                logger.info("otel_train: verdict: %s", statement.headline)
            logger.info("otel_train: goodput: %.2f%%", 100 * (self.goodput or 0))

    def _follow_straggler(self, stragglers: list[Straggler]) -> list[Straggler]:
        """Name the worst rank, and return all that are still slow."""
        before, now = self.straggler, self._table.last_step
        named = before.rank if before else None

        def still_slow(each: Straggler) -> bool:
            if each.intermittent:
                return now - each.last_step <= max(RECENT_STEPS, (now - each.first_step) / 3)
            # One quiet or missed window does not clear a rank.
            return each.last_step > min(self._last_steps[each.rank != named], now - 10)

        self.straggler = worst = max(
            slow := list(filter(still_slow, stragglers)),
            key=lambda each: each.excess_seconds_per_step * (1.5 if each.rank == named else 1),
            default=None,
        )
        self._last_steps = [self._last_steps[1], now]
        if worst and worst.rank != named:
            _log(logging.WARNING, worst.statement())
        elif before and not worst:
            logger.warning("otel_train: Rank %d no longer stands out as slow.", before.rank)
        return slow

    def _follow_findings(self, findings: list[Finding], last: bool) -> None:
        """Announce a finding once it has held twice in a row, and not again while it hovers."""
        kinds = {finding.kind for finding in findings}
        for kind in self.kinds - kinds - self._found_before:
            self._announced.pop(kind, None)
        self.kinds &= kinds | self._found_before
        for finding in findings:
            again = finding.kind in self._found_before or finding.kind == NONFINITE_LOSS
            if again or last:
                self.kinds.add(finding.kind)
                cost_s = (finding.seconds_per_step or np.inf) * self._table.steps
                loud = again or cost_s >= ONCE_S or finding.kind in WASTED_TRAINING
                self._announce(finding.subject, finding.statement(), loud=loud)
        self._found_before = kinds

    def _announce(self, subject: object, statement: Statement, *, loud: bool) -> None:
        level = logging.WARNING if loud else logging.INFO
        if level > self._announced.get(subject, logging.NOTSET):
            self._announced[subject] = level
            _log(level, statement)


def _log(level: int, statement: Statement) -> None:
    logger.log(level, "otel_train: %s", " ".join([statement.headline, *statement.details]))
