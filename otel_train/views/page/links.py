"""Finds the steps and ranks that a statement names, so that the page can link them."""

import re
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import urlencode

from otel_train.diagnose.findings import FAILURE, HANG, Statement
from otel_train.store.reader.launch import Launch
from otel_train.store.reader.run import Run
from otel_train.views.page import waterfalls

# A number that goes on, has a unit or counts something is neither a step nor a rank.
_NUMBER = r"(?:\d{1,3}(?:,\d{3}){1,4}|\d{1,15})(?![.,]?\d|[\w%]| (?:ms|s|min|h|more)\b)"
_NAMED = re.compile(
    rf"\b(?P<step>step {_NUMBER}(?: to {_NUMBER})?)"
    rf"|\branks {_NUMBER}(?:(?:-|, |, \.\.\., | and ){_NUMBER})*"
    rf"|\brank {_NUMBER}",
    re.IGNORECASE,
)
_LINKED = re.compile(rf"(?:step |rank )?(?P<number>{_NUMBER})", re.IGNORECASE)


class Part(NamedTuple):
    text: str
    href: str | None = None


class _Mention(NamedTuple):
    start: int
    end: int
    is_step: bool
    number: int


class Links:
    """Makes the links of one page, and keeps the steps that they need."""

    def __init__(self, run: Run) -> None:
        self._launches = run.launches
        self._ranks = {rank for each in run.launches for rank in each.table.ranks.numbers.tolist()}
        self._has_charts = any(launch.table.steps for launch in run.launches)
        self.steps: dict[str, set[int]] = {launch.id: set() for launch in run.launches}
        """By launch id."""

    def parts(self, statement: Statement, text: str) -> list[Part]:
        """Split one of the statement's texts. A rank leads to the statement's first step, and a
        step to its rank, if it has only one."""
        named = [*self._mentions(statement.headline), *self._mentions(statement.evidence)]
        its_step = next((each.number for each in named if each.is_step), None)
        ranks = {each.number for each in self._mentions(statement.headline) if not each.is_step}
        its_rank = min(ranks) if len(ranks) == 1 else None
        parts, done = [], 0
        for start, end, is_step, number in self._mentions(text):
            step, rank = (number, its_rank) if is_step else (its_step, number)
            parts += [
                Part(text[done:start]),
                Part(text[start:end], self._href(statement, step, rank)),
            ]
            done = end
        return [*parts, Part(text[done:])]

    def _mentions(self, text: str) -> Iterator[_Mention]:
        for named in _NAMED.finditer(text) if self._has_charts else ():
            for linked in _LINKED.finditer(text, *named.span()):
                number = int(linked["number"].replace(",", ""))
                if named["step"] or (number in self._ranks and len(self._ranks) > 1):
                    yield _Mention(*linked.span(), bool(named["step"]), number)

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
    """Several launches may have run a step. The one meant stopped in it, or took longest."""
    alarmed = any(each.step == step for each in launch.alarms)
    failed = any(each.step == step for each in launch.failures)
    was_last = bool(launch.table.steps) and 0 <= step - launch.table.last_step <= 1
    found = waterfalls.find_step(launch.table, step)
    length_s = -1.0 if found is None else float(waterfalls.lengths_s(found)[0])
    return ended and (alarmed or failed), ended and was_last, length_s
