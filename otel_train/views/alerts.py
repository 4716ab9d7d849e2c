"""The statements that somebody should be told of at once, and their words in a chat."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from otel_train.base.text import storable
from otel_train.diagnose.failures.blame import Hang
from otel_train.diagnose.failures.stacks import innermost
from otel_train.diagnose.findings import (
    FAILURE,
    HANG,
    INCONCLUSIVE,
    NONFINITE_LOSS,
    STRAGGLER,
    WASTED_TRAINING,
    Finding,
    Found,
    Statement,
    Straggler,
)

_ALARMING = (STRAGGLER, NONFINITE_LOSS, *WASTED_TRAINING)
_LONGEST_TEXT = 3000
_ACTIVE = re.compile(r"[@#~<]|\](?=\()|:(?=//)|(?<=\w)\.(?=[^\W\d]{2})|(?<=mailto):", re.I)
"""What begins a mention or a link. To a chat, even `train.py` is a domain."""


class Alert(NamedTuple):
    kind: str
    """A status such as `hang`, or the kind of a finding."""
    subject: str
    """Alerts with the same subject are about the same event."""
    statement: Statement

    @property
    def text(self) -> str:
        said = self.statement
        # The advice for a hang refers to its stack.
        stack = innermost(said.stack) if self.kind == HANG else ""
        lines = filter(None, (said.headline, said.evidence, said.code, said.advice, stack))
        return storable("\n".join(lines), _LONGEST_TEXT)

    def pack(self) -> list[str]:
        """Return what another rank needs for wandb."""
        headline, _, rest = self.text.partition("\n")
        return [self.kind, self.subject, self.statement.status, headline, rest]

    @classmethod
    def unpack(cls, words: list[str]) -> "Alert":
        return cls(words[0], words[1], Statement(words[2], words[3], words[4]))


def of_hang(hang: Hang) -> Alert:
    # A stuck start-up is at step 0 for the watchdog, and at no step for the report.
    return Alert(HANG, f"hang at step {hang.step}" if hang.step else HANG, hang.statement())


def of_long_start(evidence: str) -> Alert:
    """A rank waits for peers that it cannot see. Its own subject leaves room for a real hang."""
    headline = "Training has not begun, as a rank still waits for others."
    advice = (
        "They may be at work, as on a download, or be stuck or dead. Look at their logs, or run "
        "`otel-train report` on their hosts."
    )
    return Alert(HANG, "long start-up", Statement(INCONCLUSIVE, headline, evidence, advice))


def of_failure(statement: Statement) -> Alert:
    return Alert(FAILURE, FAILURE, statement)


def of_found(found: Iterable[Found]) -> list[Alert]:
    """Return the alerts for the stragglers and the wasted training among what was found."""
    return [
        Alert(each.kind, f"straggler, rank {each.rank}", each.statement())
        if isinstance(each, Straggler)
        else Alert(each.kind, each.subject, each.statement())
        for each in found
        if isinstance(each, Straggler | Finding) and each.kind in _ALARMING
    ]


def inert(text: str) -> str:
    """Return `text` with a zero-width space in all that a chat would make a mention or link of."""
    return _ACTIVE.sub("\\g<0>\u200b", text)
