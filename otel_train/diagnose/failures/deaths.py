"""How a launch ended: which rank was the first to go, why, and which only followed it.

`endings` says how each rank ended, `order` which came first, and `death_words` makes the text.
"""

from collections import defaultdict
from dataclasses import replace

from otel_train.diagnose.failures import endings
from otel_train.diagnose.failures import progress as states
from otel_train.diagnose.failures.blame import Hang
from otel_train.diagnose.failures.death_words import Words
from otel_train.diagnose.failures.failure import EXCEPTION, VANISHED, RankFailure
from otel_train.diagnose.failures.memory.explain import shortage_of
from otel_train.diagnose.failures.memory.shortage import Shortage
from otel_train.diagnose.failures.order import TOGETHER_S, Order
from otel_train.diagnose.failures.progress import ByRank
from otel_train.diagnose.findings import Finding, Statement
from otel_train.diagnose.table.table import StepTable


class Ending:
    """The state and the failures of one launch. The `written` ones are those in the input."""

    def __init__(
        self,
        written: list[RankFailure],
        progress: ByRank,
        table: StepTable,
        hangs: list[Hang],
        findings: list[Finding],
    ) -> None:
        self.cut_short = endings.cut_short(written, progress, table)
        """Ranks that must have gone on after their input ends."""
        open_hangs = [hang for hang in hangs if not hang.ended]
        world_size = max(each.world_size for each in progress.values())
        if not open_hangs:
            progress = progress | endings.lost_unrecorded(written, progress, world_size)
        self._progress, self._table, self._findings = progress, table, findings
        self._shortages: dict[tuple[int, str], Shortage] = {}
        silent = [r for r, each in progress.items() if each.silent and r not in self.cut_short]
        found = list(map(self._with_cause, endings.of_ranks(written, silent, progress, table)))
        self._order = Order(progress, open_hangs, world_size)
        self.failures = self._order.of(found)
        """The failures in order of blame, so the culprit is first."""
        self.troubled = bool(self.failures or open_hangs)
        unseen = not {each.rank for each in self.failures}.isdisjoint(silent)
        self.state = states.SILENT if unseen or (silent and open_hangs) else self._written_state()

    def statements(self) -> list[Statement]:
        alike: dict[tuple[object, ...], list[RankFailure]] = defaultdict(list)
        for each in self.failures:
            step = each.step if each.kind == EXCEPTION else None
            way = each.message if each.kind == EXCEPTION else each.signal
            later = each.by_launcher or self._went_later(each)
            alike[each.kind, step, each.lost_peer or way, later].append(each)
        return [self._words(group).statement() for group in alike.values()]

    def culprits(self, world_size: int) -> set[int]:
        """Return the rank that failed first, unless it only lost a peer or all failed alike."""
        if not self.failures or (first := self.failures[0]).lost_peer:
            return set()
        own = (each for each in self.failures if not (each.lost_peer or each.by_launcher))
        alike = sum(each.kind == first.kind for each in own)
        return {first.rank} if alike < world_size else set()

    def _written_state(self) -> str:
        seen = {each.state for each in self._progress.values() if not each.silent}
        if states.RUNNING in seen or seen & {states.IDLE, states.FAILED} == {states.IDLE}:
            return states.RUNNING
        if states.FAILED in seen:
            return states.FAILED
        return states.UNKNOWN if states.UNKNOWN in seen else states.FINISHED

    def _with_cause(self, failure: RankFailure) -> RankFailure:
        known = self._progress[failure.rank]
        frozen = failure.time_s is None and known.exists
        if frozen or not (shortage := shortage_of(failure, known, self._table, self._findings)):
            return failure
        self._shortages[failure.rank, failure.kind] = shortage
        if failure.kind == VANISHED:
            failure = replace(failure, message=f"{failure.message} {shortage.evidence}")
        return replace(failure, cause=shortage.cause)

    def _went_later(self, failure: RankFailure) -> bool:
        """Say whether it vanished unseen, and not together with the rank that went first."""
        if failure.time_s is not None:
            return False
        first, progress = self.failures[0], self._progress
        apart_s = progress[failure.rank].written_s - progress[first.rank].written_s
        return first.time_s is not None or apart_s > TOGETHER_S

    def _words(self, group: list[RankFailure]) -> Words:
        first = next((each for each in group if each.cause), group[0])
        shortage = self._shortages.get((first.rank, first.kind))
        left = self._order.left_before(first) if first is self.failures[0] else []
        return Words(group, first, self._progress, shortage, left, self._went_later(first))
