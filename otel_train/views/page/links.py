"""Links each statement to the steps and the ranks that it is about."""

from typing import NamedTuple
from urllib.parse import urlencode

from otel_train.diagnose.findings import FAILURE, HANG, Statement
from otel_train.store.reader.launch import Launch
from otel_train.store.reader.run import Run
from otel_train.views.page import waterfalls

MOST_RANKS = 8


class Link(NamedTuple):
    text: str
    href: str


class Links:
    """Makes the links of one page, and keeps the steps that they need."""

    def __init__(self, run: Run) -> None:
        self._launches = run.launches
        self._ranks = {rank for each in run.launches for rank in each.table.ranks.numbers.tolist()}
        self.steps: dict[str, set[int]] = {launch.id: set() for launch in run.launches}
        """By launch id."""

    def of(self, said: Statement) -> list[Link]:
        """A rank leads to the statement's first step, and a step to its rank, if it has one."""
        if not any(launch.table.steps for launch in self._launches):
            return []
        ranks = [rank for rank in said.ranks if rank in self._ranks and len(self._ranks) > 1]
        its_step, its_rank = next(iter(said.steps), None), ranks[0] if len(ranks) == 1 else None
        links = [Link(f"rank {n}", self._href(said, its_step, n)) for n in ranks[:MOST_RANKS]]
        steps = dict.fromkeys(said.steps)
        return links + [Link(f"step {n}", self._href(said, n, its_rank)) for n in steps]

    def _href(self, statement: Statement, step: int | None, rank: int | None) -> str:
        fields = {"step": step, "rank": rank}
        if step is not None:
            ended = statement.status in (HANG, FAILURE)
            fits = [_fit(launch, step, ended) for launch in self._launches]
            at = max(range(len(fits)), key=lambda at: (fits[at], at))
            self.steps[self._launches[at].id].add(step)
            fields["launch"] = at + 1 if len(fits) > 1 else None
        return "#" + urlencode({key: value for key, value in fields.items() if value is not None})


def _fit(launch: Launch, step: int, ended: bool) -> tuple[bool, bool, float]:
    """Rank a launch among those that ran a step: the one meant stopped in it, or took longest."""
    alarmed = any(each.step == step for each in launch.alarms)
    failed = any(each.step == step for each in launch.failures)
    was_last = bool(launch.table.steps) and 0 <= step - launch.table.last_step <= 1
    found = waterfalls.find_step(launch.table, step)
    length_s = -1.0 if found is None else float(waterfalls.lengths_s(found)[0])
    return ended and (alarmed or failed), ended and was_last, length_s
