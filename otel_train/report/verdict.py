"""The verdict in plain words: the same statements open the terminal, HTML and JSON reports."""

import re

from otel_train.diagnose import wording
from otel_train.diagnose.diagnosis import MOST_OF_A_KIND
from otel_train.diagnose.findings import FAILURE, HANG, Statement
from otel_train.report.collect import RankFailure
from otel_train.report.summary import RunReport

MOST_NOTES = 12
STACK_LINES = 12
LONGEST_MESSAGE = 500

_LOST_PEER = re.compile(r"gloo[/\\]transport|NCCL|DistBackendError|DistNetworkError")


def innermost_frames(statement: Statement) -> str:
    """Return the end of the first thread's stack, which is the training thread's."""
    return "\n".join(statement.stack.split("\nThread ")[0].rstrip().splitlines()[-STACK_LINES:])


def title(summary: RunReport) -> str:
    parts = [wording.count(summary.world_size, "rank"), wording.count(summary.iterations, "step")]
    if summary.table.means:
        parts[-1] += f" of {wording.duration(summary.table.step_s)}"
    if len(summary.run.launches) > 1:
        parts.append(f"{len(summary.run.launches)} launches")
    name = f"{summary.run.name}, run" if summary.run.name else "Run"
    return f"{name} {summary.run.id}: {', '.join(parts)}"


def statements(summary: RunReport) -> list[Statement]:
    """Return at least one statement, the gravest first."""
    graver = _hangs(summary) + _failures(summary.failures)
    return summary.diagnosis.statements([row.host for row in summary.table.rows], graver)


def shortened_notes(notes: list[str]) -> list[str]:
    if len(notes) <= MOST_NOTES:
        return notes
    # The notes on the whole run come after those on single files.
    half = MOST_NOTES // 2
    return [*notes[:half], f"({len(notes) - MOST_NOTES:,} more are in --json.)", *notes[-half:]]


def _hangs(summary: RunReport) -> list[Statement]:
    said = []
    for hang in summary.hangs[:MOST_OF_A_KIND]:
        stack = hang.culprits[0].stack if hang.culprits else ""
        said.append(Statement(HANG, hang.summary, hang.evidence, hang.advice, stack))
    if rest := summary.hangs[MOST_OF_A_KIND:]:
        headline = f"The job got stuck {wording.count(len(rest), 'more time')}; see --json."
        said.append(Statement(status=HANG, headline=headline))
    return said


def _failures(failures: list[RankFailure]) -> list[Statement]:
    """Put a rank's own error before those of the ranks that merely lost touch with it."""
    alike: dict[tuple[bool, int | None, str], list[RankFailure]] = {}
    for failure in failures:
        lost_peer = _LOST_PEER.search(failure.message) is not None
        key = (lost_peer, failure.step, "" if lost_peer else failure.message)
        alike.setdefault(key, []).append(failure)
    said = []
    for (lost_peer, step, _), group in sorted(alike.items(), key=lambda item: item[0][0]):
        ranks = wording.sentence(wording.ranks(failure.rank for failure in group))
        what = "failed in a collective" if lost_peer else "failed"
        headline = f"{ranks} {what}." if step is None else f"{ranks} {what} at step {step}."
        message = group[0].message[:LONGEST_MESSAGE]
        said.append(Statement(status=FAILURE, headline=headline, evidence=message))
    return said[:MOST_OF_A_KIND]
