"""The verdict in plain words: the same statements open the terminal, HTML and JSON reports."""

import re
from dataclasses import dataclass

from otel_train.diagnose import wording
from otel_train.report.collect import RankFailure
from otel_train.report.summary import RunReport

HANG = "hang"
FAILURE = "failure"
STRAGGLER = "straggler"
FINDING = "finding"
INCONCLUSIVE = "inconclusive"
STALL = "stall"
HEALTHY = "healthy"

MOST_OF_A_KIND = 5
MOST_NOTES = 12
STACK_LINES = 12
LONGEST_MESSAGE = 500

_LOST_PEER = re.compile(r"gloo[/\\]transport|NCCL|DistBackendError|DistNetworkError")


@dataclass(frozen=True, kw_only=True, slots=True)
class Statement:
    status: str
    headline: str
    evidence: str = ""
    advice: str = ""
    stack: str = ""

    def innermost_frames(self) -> str:
        """Return the end of the first thread's stack, which is the training thread's."""
        return "\n".join(self.stack.split("\nThread ")[0].rstrip().splitlines()[-STACK_LINES:])


def title(summary: RunReport) -> str:
    parts = [wording.count(summary.world_size, "rank"), wording.count(summary.iterations, "step")]
    if summary.table.means:
        parts[-1] += f" of {wording.duration(summary.table.step_s())}"
    if summary.launches > 1:
        parts.append(f"{summary.launches} launches")
    name = f"{summary.run_name}, run" if summary.run_name else "Run"
    return f"{name} {summary.run_id}: {', '.join(parts)}"


def statements(summary: RunReport) -> list[Statement]:
    """Return at least one statement, the gravest first."""
    said = _hangs(summary) + _failures(summary.failures) + _stragglers(summary)
    said += [
        Statement(status=FINDING, headline=f.summary, evidence=f.evidence, advice=f.advice)
        for f in summary.findings
    ]
    said += [Statement(status=INCONCLUSIVE, headline=doubt) for doubt in summary.doubts]
    if not said:
        alone = summary.world_size == 1
        headline = "Nothing holds this job up." if alone else "No rank is holding the others back."
        said.append(Statement(status=HEALTHY, headline=headline))
    return said + [Statement(status=STALL, headline=stall.headline()) for stall in summary.stalls]


def shortened_notes(notes: list[str]) -> list[str]:
    if len(notes) <= MOST_NOTES:
        return notes
    # The notes on the whole run come after those on single files.
    half = MOST_NOTES // 2
    return [*notes[:half], f"({len(notes) - MOST_NOTES:,} more are in --json.)", *notes[-half:]]


def _hangs(summary: RunReport) -> list[Statement]:
    said = [
        Statement(
            status=HANG,
            headline=hang.summary,
            evidence=hang.evidence,
            advice=hang.advice,
            stack=hang.culprits[0].stack if hang.culprits else "",
        )
        for hang in summary.hangs[:MOST_OF_A_KIND]
    ]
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


def _stragglers(summary: RunReport) -> list[Statement]:
    said = [
        Statement(status=STRAGGLER, headline=s.headline(), evidence=s.evidence, advice=s.advice)
        for s in summary.stragglers[:MOST_OF_A_KIND]
    ]
    if rest := summary.stragglers[MOST_OF_A_KIND:]:
        headline = f"Also slow: {wording.ranks(s.rank for s in rest)}; see --json."
        said.append(Statement(status=STRAGGLER, headline=headline))
    hosts = {straggler.host for straggler in summary.stragglers}
    if len(summary.stragglers) > 1 == len(hosts) < len({row.host for row in summary.table.rows}):
        headline = f"All {len(summary.stragglers)} slow ranks are on {min(hosts)}: check that host."
        said.insert(0, Statement(status=STRAGGLER, headline=headline))
    return said
