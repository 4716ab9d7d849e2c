"""`--fail-on`: which of the things that a user has named does a report hold?"""

from collections.abc import Collection

from otel_train.base import settings
from otel_train.diagnose.diagnosis import CHECKS
from otel_train.diagnose.findings import FINDING, HEALTHY, REGRESSION, STALL, STATUSES
from otel_train.views import verdict
from otel_train.views.comparing.baseline import Comparison
from otel_train.views.summary import RunReport

ANY = "any"
_WORDS = (ANY, *STATUSES, *CHECKS, REGRESSION)


def check(words: Collection[str], *, has_baseline: bool) -> None:
    """Refuse unknown words, as a misspelt one would let every build pass."""
    for word in words:
        if word not in _WORDS:
            raise settings.SettingError(f"--fail-on: {settings.unknown('kind', word, _WORDS)}")
    if REGRESSION in words and not has_baseline:
        raise settings.SettingError("--fail-on regression needs a --baseline")


def failures(
    words: Collection[str], summary: RunReport, comparison: Comparison | None
) -> list[str]:
    said = verdict.statements(summary, comparison)
    found = {each.status for each in said} | {each.kind for each in summary.diagnosis.found}
    found |= {FINDING} if REGRESSION in found else set()
    if verdict.status(said) != HEALTHY:
        found.discard(HEALTHY)
    # A single stall leaves a run healthy.
    wanted = {*words, *(found - {HEALTHY, STALL} if ANY in words else ())}
    # A run's profile is no part of its verdict, so only a kind that is named counts.
    profiled = summary.profiles.diagnosis.found if summary.profiles else []
    named = {each.kind for each in profiled if each.kind in words}
    return sorted((found & wanted) | (named - {REGRESSION} if comparison else named))
