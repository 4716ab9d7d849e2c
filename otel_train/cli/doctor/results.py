"""What a check of the doctor's says, and the table of them all."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

from otel_train.diagnose import wording

LONGEST_DETAIL = 300


class Grade(enum.IntEnum):
    OK = 0
    REMARK = 1
    FAILED = 2


class Result(NamedTuple):
    grade: Grade
    detail: str


Results = dict[str, Result]
"""Maps each check's name to its result."""


def judged(passed: bool, detail: str) -> Result:
    return Result(Grade.OK if passed else Grade.FAILED, detail)


def attempt(check: Callable[..., Result], *args: Any) -> Result:
    """Run a check. Its error is its result, which is what a bug report needs."""
    try:
        return check(*args)
    except Exception as error:
        cause = error.__cause__ or error
        return Result(Grade.FAILED, f"{type(cause).__name__}: {cause}"[:LONGEST_DETAIL])


def worst(by_rank: list[Results]) -> Results:
    """Return each check's worst result, with its ranks unless all had that grade."""
    merged = {}
    for name in by_rank[0]:
        grade = max(results[name].grade for results in by_rank)
        ranks = [rank for rank, results in enumerate(by_rank) if results[name].grade == grade]
        whose = "" if len(ranks) == len(by_rank) else f"{wording.ranks(ranks)}: "
        merged[name] = Result(grade, whose + by_rank[ranks[0]][name].detail)
    return merged


def table(results: Results) -> str:
    """Return Markdown that also reads well in a terminal."""
    words = {Grade.OK: "ok", Grade.REMARK: "remark", Grade.FAILED: "FAILED"}
    rows = [("check", "result", "detail")]
    for name, (grade, detail) in results.items():
        rows.append((name, words[grade], " ".join(detail.replace("|", "\\|").split())))
    width = max(len(name) for name, _, _ in rows)
    rows.insert(1, ("-" * width, "-" * 6, "-" * 6))
    return "\n".join(f"| {name:{width}} | {grade:6} | {detail} |" for name, grade, detail in rows)
