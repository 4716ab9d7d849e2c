"""Decides whether a later launch's first step can be believed, so that repeats can be counted."""

from otel_train.base import schema
from otel_train.diagnose.failures.progress import FINISHED, IDLE
from otel_train.diagnose.table import rows
from otel_train.store.reader.collect import RankInput
from otel_train.store.reader.rows import Rows

UNPLACED = (
    "A later launch does not know at which step it resumed, so none of the steps before it count "
    "as repeated. To tell it, call ot.set_step(n) or set OTEL_TRAIN_FIRST_STEP."
)
UNCOUNTED = (
    "The job has loaded an optimizer's state that does not tell the step: SGD keeps no count, and "
    "no optimizer counts skipped steps. So the steps' numbers may be too low. To tell it, call "
    "ot.set_step(n) or set OTEL_TRAIN_FIRST_STEP."
)
_SAVE = schema.CHECKPOINT_SAVE
_ROWS_AT_ONCE = 1 << 14


def knows_its_step(inputs: list[RankInput], earlier: list[list[RankInput]]) -> bool:
    """Say whether the launch of these ranks numbers its steps as the `earlier` launches did."""
    sources = {each.resource.get(schema.FIRST_STEP_SOURCE) for each in inputs}
    # A launch that died in its start-up has changed nothing.
    earlier = [launch for launch in earlier if any(each.has_steps for each in launch)]
    if not earlier:
        return True
    # The ranks that save do so together, so one of each launch is enough.
    savers = [each for launch in earlier for each in _with(launch, _SAVE)[:1]]
    if schema.UNCOUNTED in sources:
        return False
    if schema.FROM_ZERO in sources:
        # It has begun anew, if the job died and nothing was kept of it.
        died = any(each.state not in (FINISHED, IDLE) for each in earlier[-1])
        return died and not savers and not _with(inputs, schema.CHECKPOINT_LOAD)
    if schema.FROM_OPTIMIZER in sources:
        # An optimizer that was made in mid-run, or steps only now and then, has counted less.
        step = inputs[0].setting(schema.FIRST_STEP, 0)
        return any(_may_have_saved(each, step) for each in savers or earlier[-1][:1])
    return True


def is_uncounted(each: RankInput) -> bool:
    source = each.resource.get(schema.FIRST_STEP_SOURCE)
    is_guess = source == schema.FROM_ZERO and each.setting(schema.FIRST_STEP, 0) > 0
    return is_guess or source == schema.UNCOUNTED


def _with(inputs: list[RankInput], column: str) -> list[RankInput]:
    return [e for e in inputs if e.rows and column in rows.known_columns(*e.rows.columns)]


def _may_have_saved(each: RankInput, step: int) -> bool:
    """Say whether the rank saved beside that step, or never got that far."""
    last, next_row = -1.0, 0
    while each.rows and (parts := list(each.rows.read(0, next_row, _ROWS_AT_ONCE))):
        read = Rows.unpack(parts, [_SAVE])
        _, steps, seconds = read.values
        if (seconds[(steps == step) | (steps == step - 1)] > 0).any():
            return True
        last, next_row = steps.max(initial=last), int(read.numbers.max()) + 1
    return last < step
