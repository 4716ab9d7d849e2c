"""The verdict in plain words: the same statements open the terminal, HTML and JSON reports."""

from dataclasses import replace

from otel_train.diagnose import wording
from otel_train.diagnose.diagnosis import MOST_OF_A_KIND
from otel_train.diagnose.failures import progress
from otel_train.diagnose.failures.blame import Hang
from otel_train.diagnose.findings import FINDING, HANG, HEALTHY, REGRESSION, STATUSES, Statement
from otel_train.diagnose.table.code import sentence
from otel_train.views.baseline import Comparison
from otel_train.views.summary import RunReport

MOST_NOTES = 12


def details(statement: Statement) -> list[str]:
    """Return the texts that follow a headline."""
    return [text for text in (statement.evidence, statement.code, statement.advice) if text]


def title(summary: RunReport) -> str:
    parts = [wording.count(summary.world_size, "rank"), wording.count(summary.iterations, "step")]
    if summary.table.means:
        parts[-1] += f" of {wording.duration(summary.table.step_s)}"
    if len(summary.run.launches) > 1:
        parts.append(f"{len(summary.run.launches)} launches")
    if summary.state != progress.UNKNOWN:
        parts.append(summary.state)
    name = f"{summary.run.name}, run" if summary.run.name else "Run"
    return f"{name} {summary.run.id}: {', '.join(parts)}"


def statements(summary: RunReport, comparison: Comparison | None = None) -> list[Statement]:
    """Return at least one statement, the gravest first."""
    deaths = [each for ending in summary.endings for each in ending.statements()][:MOST_OF_A_KIND]
    hangs, open_hangs = _hangs(summary.hangs), sum(not hang.ended for hang in summary.hangs)
    if summary.endings[0].failures:
        # How the last launch ended comes before an earlier one's hang.
        open_hangs = summary.open_hangs
    graver = [*_recovery(summary), *hangs[:open_hangs], *deaths, *hangs[open_hangs:]]
    graver += [summary.starting] if summary.starting else []
    diagnosis = summary.diagnosis
    if comparison and comparison.regression:
        code = sentence(comparison.code, "a step more than before")
        graver.append(replace(comparison.regression.statement(), status=REGRESSION, code=code))
    elif comparison and comparison.doubt:
        diagnosis = replace(diagnosis, doubts=[*diagnosis.doubts, comparison.doubt])
    return diagnosis.statements([row.host for row in summary.table.rows], graver)


def status(said: list[Statement]) -> str:
    statuses = (FINDING if each.status == REGRESSION else each.status for each in said)
    return min(statuses, key=STATUSES.index)


def shortened_notes(notes: list[str]) -> list[str]:
    if len(notes) <= MOST_NOTES:
        return notes
    # The notes on the whole run come after those on single files.
    half = MOST_NOTES // 2
    return [*notes[:half], f"({len(notes) - MOST_NOTES:,} more are in --json.)", *notes[-half:]]


def _hangs(hangs: list[Hang]) -> list[Statement]:
    said = [hang.statement() for hang in hangs[:MOST_OF_A_KIND]]
    if rest := hangs[MOST_OF_A_KIND:]:
        headline = f"The job got stuck {wording.count(len(rest), 'more time')}; see --json."
        said.append(Statement(status=HANG, headline=headline))
    return said


def _recovery(summary: RunReport) -> list[Statement]:
    """Say that the run has recovered, so that an earlier failure is not taken for its end."""
    last, *earlier = summary.endings
    verb = {progress.FINISHED: "finished", progress.RUNNING: "is running"}.get(last.state)
    if not verb or last.troubled or not any(each.troubled for each in earlier):
        return []
    restarts = wording.count(len(earlier), "restart")
    return [Statement(HEALTHY, f"The run {verb}, after {restarts}.", "What follows came before.")]
