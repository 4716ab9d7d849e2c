"""What a check can find, and the statement that the log, the report and the page make of it."""

from dataclasses import dataclass, field
from typing import ClassVar

from otel_train.diagnose import wording

# The statuses, gravest first.
HANG = "hang"
FAILURE = "failure"
STRAGGLER = "straggler"
FINDING = "finding"
INCONCLUSIVE = "inconclusive"
HEALTHY = "healthy"
STALL = "stall"


@dataclass(frozen=True, slots=True)
class Statement:
    status: str
    headline: str
    evidence: str = ""
    advice: str = ""
    stack: str = ""


@dataclass(frozen=True, kw_only=True, slots=True)
class Finding:
    """What slows a job down without being one rank's fault."""

    kind: str
    summary: str
    evidence: str
    advice: str
    seconds_per_step: float | None
    """What it costs, where that can be measured."""
    ranks: list[int] = field(default_factory=list)
    """Empty when it concerns the whole job."""
    phase: str | None = None
    """Where the time is lost, if that is one phase."""

    def statement(self) -> Statement:
        return Statement(FINDING, self.summary, self.evidence, self.advice)


@dataclass(frozen=True, kw_only=True, slots=True)
class Straggler:
    kind: ClassVar[str] = STRAGGLER
    rank: int
    host: str
    phase: str
    first_step: int
    last_step: int
    excess_seconds_per_step: float
    """Its own work beyond its typical peer's, from the first step to the last."""
    seconds_per_step: float
    """How much shorter those steps would be if it were like its peers."""
    cost_seconds: float
    """The same for all of them together."""
    intermittent: bool
    cause: str
    evidence: str
    advice: str

    def statement(self) -> Statement:
        slow = "stalls again and again" if self.intermittent else "is slow"
        headline = (
            f"Rank {self.rank} on {self.host} {slow} in {self.phase}: it adds "
            f"{wording.duration(self.seconds_per_step)} to "
            f"{'the average' if self.intermittent else 'each'} step, "
            f"from step {self.first_step} to {self.last_step}."
        )
        return Statement(STRAGGLER, headline, self.evidence, self.advice)


@dataclass(frozen=True, kw_only=True, slots=True)
class Stall:
    """One slow step, which is no reason to blame a rank."""

    kind: ClassVar[str] = STALL
    ranks: list[int]
    phase: str
    step: int
    seconds: float

    def statement(self) -> Statement:
        return Statement(
            STALL,
            f"A single stall of {wording.duration(self.seconds)} at step {self.step}: "
            f"{wording.ranks(self.ranks)}, in {self.phase}.",
        )


Found = Finding | Straggler | Stall
