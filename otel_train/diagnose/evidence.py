"""What a check is given: a stretch of the table of steps, and what several checks need of it."""

import functools
from collections.abc import Collection

import numpy as np

from otel_train.base.phases import MARKED_PHASES, STEP_PHASES
from otel_train.diagnose import robust, wording
from otel_train.diagnose.patterns import find_patterns
from otel_train.diagnose.robust import Floats
from otel_train.diagnose.stragglers import ahead, cores
from otel_train.diagnose.stragglers.groups import peer_groups
from otel_train.diagnose.stragglers.suspects import Suspect, find_suspects
from otel_train.diagnose.table import code, modules, sparse
from otel_train.diagnose.table.code import CodePlace, Steps
from otel_train.diagnose.table.inspections import Inspection
from otel_train.diagnose.table.modules import ModuleCosts
from otel_train.diagnose.table.setup import Setup
from otel_train.diagnose.table.spells import Spell, find_spells
from otel_train.diagnose.table.table import StepTable
from otel_train.diagnose.table.timings import COMPUTE_PHASES, Timings

FIRST_RANKS = 4


class Evidence:
    """A stretch of at least five steps after the warm-up, of the ranks that recorded any."""

    def __init__(
        self, table: StepTable, timings: Timings, single_steps: Timings, *, is_whole: bool
    ) -> None:
        """`is_whole` says that `timings` is `table.whole()`, and not only the latest steps."""
        self._is_whole = is_whole
        self.table, self.code = table, table.code
        self.world_size = len(table.ranks.numbers)
        self.alone = self.world_size == 1
        self.timings = timings
        """Every step of the stretch; in a long run, as means of several."""
        self.single_steps = single_steps = sparse.levelled(single_steps)
        """Steps as they were: all of them, or in a long run the latest and the longest."""
        self.step_s = step_s = typical_step_s(timings)
        self.mean_step_s = timings.mean_step_s()
        self.stretch = timings.stretch()
        self.pauses, self.steps, self.steps_s = table.pauses(), table.steps, table.steps_s()
        """The pauses and steps of the whole launch, because pauses can be far apart."""
        groups, self.slow_groups = peer_groups(timings, step_s)
        marked = timings.recorded(MARKED_PHASES)
        suspects = find_suspects(timings, groups, step_s) if marked else []
        suspects = cores.without_losers(timings, suspects, step_s)
        suspects = cores.without_crowded_seconds(timings, suspects)
        suspects = cores.without_swings(timings, suspects, step_s)
        self.suspects = ahead.confirmed(timings, suspects, step_s)
        """The slow rows, worst first."""
        slow = [suspect.row for suspect in self.suspects]
        self.healthy = [np.setdiff1d(rows, slow) for rows in groups]
        """The other rows, in groups that do the same work."""
        rows = np.sort(np.concatenate(self.healthy))
        self.healthy_rows = rows if rows.size else np.arange(len(timings.ranks.numbers))
        """The healthy rows in one list; all rows, if each has been slow at some time."""
        self.healthy_ranks: list[int] = timings.ranks.numbers[self.healthy_rows].tolist()
        self.patterns = find_patterns(single_steps, self.healthy_rows, timings)
        self._total = functools.cache(timings.total)
        self._slowest: dict[tuple[str, ...], Floats] = {}

    @functools.cached_property
    def modules(self) -> ModuleCosts:
        """What the modules cost in the healthy rank that computes longest, as all wait for it."""
        work = np.nan_to_num(robust.row_means(self.timings.total(COMPUTE_PHASES)))
        numbers = self.timings.ranks.numbers.tolist()
        rows = [
            row for row in self.healthy_rows.tolist() if self.table.inspections.get(numbers[row])
        ]
        busiest = np.array(sorted(rows, key=work.__getitem__)[-1:], dtype=int)
        return (
            modules.module_costs(self.table, self.timings.of_rows(busiest))
            if rows
            else ModuleCosts()
        )

    @functools.cached_property
    def setups(self) -> dict[int, list[Setup]]:
        """The set-ups of the whole launch in their order, for the first ranks and a few others."""
        ranks = sorted(rank for rank, kept in self.table.inspections.items() if kept)
        chosen = {*ranks[:FIRST_RANKS], *code.some_of(ranks)}
        found = {rank: self.table.inspections[rank].setups() for rank in sorted(chosen)}
        return {rank: setups for rank, setups in found.items() if setups}

    def spells(self) -> list[Spell]:
        """Return the spells in which the healthy ranks were slow."""
        rows = self.healthy_rows
        return self.table.spells(rows) if self._is_whole else find_spells(self.timings, rows)

    def inspections(self, steps: range, ranks: Collection[int] = ()) -> list[Inspection]:
        """Return those steps' inspections of some of the ranks, by default of healthy ones."""
        ranks = ranks or self.healthy_ranks
        return modules.inspections(self.table, ranks, steps)

    def places(
        self,
        phases: Collection[str],
        explained_s: float,
        *,
        steps: Steps | None = None,
        ranks: Collection[int] = (),
        less: Steps | None = None,
        beyond_usual: bool = False,
    ) -> list[CodePlace]:
        """Return where the code spends `explained_s` of a step in those phases. By default that
        is in all steps and healthy ranks; the time in the steps `less` is taken off."""
        ranks = ranks or self.healthy_ranks
        less = self.stretch if beyond_usual else less
        costs = self.code.costs(ranks, steps or self.stretch, phases)
        usual = self.code.costs(ranks, less, phases) if costs and less else None
        return code.costliest(costs, explained_s, usual)

    def on(self, ranks: Collection[int]) -> str:
        """Return " on rank 3", or nothing in a single process."""
        return "" if self.alone else f" on {wording.ranks(ranks)}"

    def part_of_a_step(self, seconds: float) -> str:
        whole = wording.duration(self.mean_step_s)
        return f"{wording.duration(seconds)} of a step's {whole} ({seconds / self.mean_step_s:.0%})"

    def work(self, suspect: Suspect) -> Floats:
        """Return every rank's time in the phases that showed the suspect's excess."""
        return self._total(suspect.phases)

    def slowest_healthy(self, suspect: Suspect) -> Floats:
        """Return the longest such time in each column, of the ranks that are not slow."""
        if suspect.phases not in self._slowest:
            healthy = self.work(suspect)[np.concatenate(self.healthy)]
            self._slowest[suspect.phases] = np.fmax.reduce(healthy, axis=0, initial=0.0)
        return self._slowest[suspect.phases]


def typical_step_s(timings: Timings) -> float:
    return robust.median(sparse.levelled(timings).total(STEP_PHASES))
