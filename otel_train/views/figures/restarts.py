"""Says what each failure or hang that made a run start again has cost it."""

from dataclasses import dataclass, replace

from otel_train.diagnose import wording
from otel_train.diagnose.findings import Statement
from otel_train.diagnose.table import goodput
from otel_train.store.reader.launch import Launch

PUBLIC_FIELDS = ("launch", "ranks", "cost_seconds", "repeated_steps", "repeated_seconds")


@dataclass(frozen=True, slots=True)
class Restart:
    """A launch that ended badly, and was followed by another."""

    launch: int
    """Its number. The first is 1."""
    ranks: list[int]
    """The ranks that failed first, or got stuck."""
    cost_seconds: float
    """Its start-up, its steps that were made again, and the wait for the next launch."""
    repeated_steps: int
    repeated_seconds: float
    statement: Statement


def restart(number: int, launch: Launch, following: Launch, cause: Statement) -> Restart:
    """`cause` is the first statement on the end of `launch`."""
    table, time = launch.table, launch.time
    steps, repeated_s, startup_s, since_s = 0, 0.0, time.parts[goodput.STARTUP], time.end_s
    if table.steps:
        first_lost = max(table.repeated_from, float(table.first_steps[table.recorded].min()))
        steps = int(max(0, table.last_step + 1 - first_lost))
        repeated_s = time.parts.get(goodput.REPEATED, 0.0)
        stepped = (each for each in launch.progress.values() if each.last_step is not None)
        since_s = max(each.last_step_s for each in stepped)
    waited_s = max(0.0, following.time.start_s - since_s)
    costs = {
        "for its start-up": startup_s,
        f"for {wording.count(steps, 'step')} that had to be made again": repeated_s,
        "until the next launch": waited_s,
    }
    cost_s = sum(costs.values())
    parts = [f"{wording.duration(seconds)} {what}" for what, seconds in costs.items() if seconds]
    cost = f"That ended launch {number}, and cost {wording.duration(cost_s)}."
    split = f"The cost: {wording.listed(parts)}." if parts[1:] else ""
    code = " ".join(filter(None, (cause.code, split)))
    said = replace(cause, headline=f"{cause.headline} {cost}", code=code)
    return Restart(number, list(cause.ranks), cost_s, steps, repeated_s, said)
