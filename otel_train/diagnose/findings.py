"""What a check can find, and the statement that the log, the report and the page make of it."""

from dataclasses import dataclass, field
from typing import ClassVar

from otel_train.diagnose import wording
from otel_train.diagnose.table.code import CodePlace, sentence

# The statuses, gravest first.
HANG = "hang"
FAILURE = "failure"
STRAGGLER = "straggler"
FINDING = "finding"
INCONCLUSIVE = "inconclusive"
HEALTHY = "healthy"
STALL = "stall"
STATUSES = (HANG, FAILURE, STRAGGLER, FINDING, INCONCLUSIVE, HEALTHY, STALL)

REGRESSION = "regression"
"""The kind of finding that only a baseline shows, and the status of its statement."""
NONFINITE_LOSS = "nonfinite_loss"
"""The kind of finding that comes first, whatever the others cost."""
UNSYNCHRONIZED = "unsynchronized_gradients"
WASTED_TRAINING = (UNSYNCHRONIZED, "duplicate_data", "not_learning")
"""The kinds that come next, and that are never a trifle."""


@dataclass(frozen=True, slots=True)
class Statement:
    status: str
    headline: str
    evidence: str = ""
    advice: str = ""
    stack: str = ""
    code: str = ""
    ranks: tuple[int, ...] = ()
    steps: tuple[int, ...] = ()
    """The ranks and the steps that it is about, to which the page links."""
    found: "Finding | Straggler | None" = field(default=None, compare=False)

    @property
    def details(self) -> list[str]:
        """The texts that follow the headline."""
        return [text for text in (self.evidence, self.code, self.advice) if text]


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
    """The ranks that have the problem; empty if the whole job has it."""
    phase: str | None = None
    """Where the time is lost, if that is one phase."""
    first_step: int | None = None
    """Where it began, if it has a beginning."""
    last_step: int | None = None
    """The last step that had it, where that is known."""
    code: list[CodePlace] = field(default_factory=list)
    module: str | None = None
    """The module that is to blame, if one is."""
    cost_seconds: float | None = None
    """What a fix would have saved in all. `diagnose` works it out."""

    @property
    def subject(self) -> str:
        """Findings with the same subject are one event, which a running job tells of once."""
        return self.kind

    def statement(self) -> Statement:
        steps = () if self.first_step is None else (self.first_step,)
        words = self.summary, self.evidence, self.advice
        code = located(self.module, sentence(self.code))
        return Statement(FINDING, *words, code=code, ranks=(*self.ranks,), steps=steps, found=self)


class HostMemoryGrowth(Finding):
    """A finding of the kind `memory_growth` that is about the host's memory, not the GPU's."""


class Relapse(Finding):
    """A fault that had passed, and has come back to stay."""

    @property
    def subject(self) -> str:
        return f"{self.kind} from step {self.first_step}"


@dataclass(frozen=True, kw_only=True, slots=True)
class Straggler:
    kind: ClassVar[str] = STRAGGLER
    rank: int
    host: str
    phase: str
    first_step: int
    last_step: int
    excess_seconds_per_step: float
    """How much longer the rank works than its typical peer, from the first step to the last."""
    seconds_per_step: float
    """How much shorter those steps would be if it were like its peers."""
    cost_seconds: float
    """The time that a fix would have saved in all those steps together."""
    intermittent: bool
    cause: str
    evidence: str
    advice: str
    code: list[CodePlace] = field(default_factory=list)
    """Where it spends time that its peers do not."""
    module: str | None = None

    def statement(self) -> Statement:
        slow = "stalls again and again" if self.intermittent else "is slow"
        headline = (
            f"Rank {self.rank} on {self.host} {slow} in {self.phase}: it adds "
            f"{wording.duration(self.seconds_per_step)} to "
            f"{'the average' if self.intermittent else 'each'} step, "
            f"from step {self.first_step} to {self.last_step}."
        )
        code = located(self.module, sentence(self.code, "a step more than on its peers"))
        words, steps = (headline, self.evidence, self.advice), (self.first_step, self.last_step)
        return Statement(STRAGGLER, *words, code=code, ranks=(self.rank,), steps=steps, found=self)

    def remark(self) -> Statement:
        """Return the statement of a straggler that has cost only a trifle."""
        headline = (
            f"A trifle: rank {self.rank} was slower in {self.phase} from step {self.first_step} to "
            f"{self.last_step}, which cost {wording.duration(self.cost_seconds)} in all."
        )
        return Statement(STALL, headline, ranks=(self.rank,), steps=(self.first_step,))


@dataclass(frozen=True, kw_only=True, slots=True)
class Stall:
    """One slow step, which is no reason to blame a rank."""

    kind: ClassVar[str] = STALL
    ranks: list[int]
    phase: str
    step: int
    seconds: float
    code: list[CodePlace] = field(default_factory=list)

    def statement(self, *, alone: bool = False) -> Statement:
        whose = "" if alone else f"{wording.ranks(self.ranks)}, "
        headline = (
            f"A single stall of {wording.duration(self.seconds)} at step {self.step}: "
            f"{whose}in {self.phase}."
        )
        code = sentence(self.code, "of it")
        return Statement(STALL, headline, code=code, ranks=(*self.ranks,), steps=(self.step,))


Found = Finding | Straggler | Stall


def located(module: str | None, code: str) -> str:
    """Put the module before the sentence about the code."""
    return f"In the model: module {module}. {code}".rstrip() if module else code
