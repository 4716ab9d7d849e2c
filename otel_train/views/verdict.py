"""The verdict in plain words: the same statements open the terminal, HTML and JSON reports."""

from dataclasses import replace

from otel_train.diagnose import wording
from otel_train.diagnose.diagnosis import MOST_OF_A_KIND
from otel_train.diagnose.failures import progress
from otel_train.diagnose.failures.blame import Hang
from otel_train.diagnose.findings import (
    FAILURE,
    FINDING,
    HANG,
    HEALTHY,
    NONFINITE_LOSS,
    REGRESSION,
    STALL,
    STATUSES,
    Statement,
)
from otel_train.views.comparing.baseline import Comparison
from otel_train.views.summary import RunReport

MOST_NOTES = 12


def title(summary: RunReport) -> str:
    if summary.profiles and summary.profiles.alone:
        return summary.profiles.title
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
    if summary.profiles and summary.profiles.alone:
        return summary.profiles.statements()
    last, deaths = summary.endings[0], summary.endings[0].statements()[:MOST_OF_A_KIND]
    stuck, passed = summary.hangs[: summary.open_hangs], [h for h in summary.hangs if h.ended]
    hangs, earlier = _hangs([*stuck, *passed]), _restarts(summary)
    graver = [*hangs[: len(stuck)], *deaths, *hangs[len(stuck) :]]
    verb = {progress.FINISHED: "finished", progress.RUNNING: "is running"}.get(last.state)
    if earlier and verb and not last.troubled:
        # The run has got over these, so they only say where its time went.
        earlier = [replace(each, status=FINDING) for each in earlier]
        graver.insert(0, _recovery(summary, verb))
    graver += earlier
    graver += [summary.starting] if summary.starting else []
    diagnosis = summary.diagnosis
    if comparison and comparison.doubt:
        diagnosis = replace(diagnosis, doubts=[*diagnosis.doubts, comparison.doubt])
    hosts = [row.host for row in summary.table.rows]
    if comparison is None or comparison.statement is None:
        return diagnosis.statements(hosts, graver)
    if comparison.regression:
        return diagnosis.statements(hosts, [*graver, comparison.statement])
    said = diagnosis.statements(hosts, graver)
    # A speed-up comes before what is still slow, but not before a run that is lost.
    lost = sum(each.kind == NONFINITE_LOSS for each in diagnosis.findings)
    problems = sum(each.status not in (HEALTHY, STALL) for each in said[len(graver) :])
    said.insert(len(graver) + (lost if comparison.faster else problems), comparison.statement)
    return said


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


def _restarts(summary: RunReport) -> list[Statement]:
    said = [restart.statement for restart in summary.restarts]
    if rest := said[MOST_OF_A_KIND:]:
        headline = f"The job had failed {wording.count(len(rest), 'more time')}; see --json."
        return [*said[:MOST_OF_A_KIND], Statement(FAILURE, headline)]
    return said


def _recovery(summary: RunReport, verb: str) -> Statement:
    """Say that the run has recovered, so that an earlier failure is not taken for its end."""
    restarts = wording.count(len(summary.endings) - 1, "restart")
    cost = wording.duration(sum(each.cost_seconds for each in summary.restarts))
    evidence = f"What went wrong before cost it {cost}."
    return Statement(HEALTHY, f"The run {verb}, after {restarts}.", evidence)
