"""Long loops are cut into traces of a size that a viewer can open."""

from otel_train.record.recorder import Recorder
from otel_train.record.records import Iteration, TraceWindow, Validation, ValidationPart

RANKS_PER_TRACE = 16
SPANS_PER_TRACE = 2000
STEPS_PER_TRACE = 20
VALIDATION_IN_WINDOW = 50
VALIDATION_PER_PART = 500


def window_size(first: Iteration, world_size: int) -> int:
    # Only what is the same on every rank may count here, as they must agree without talking.
    spans = (3 + 3 * max(first.backwards, 1)) * min(world_size, RANKS_PER_TRACE)
    return max(1, min(STEPS_PER_TRACE, SPANS_PER_TRACE // spans))


def place_in_window(recorder: Recorder, iteration: Iteration, window: TraceWindow) -> None:
    """Make `window` the parent, or if that is full a new one, which `turn_window` then opens."""
    if iteration.parent is not window:
        stack = recorder.stack
        for record in stack[stack.index(window) + 1 : stack.index(iteration)]:
            record.detached = True
        iteration.parent = window
    loop = window.loop
    if loop.window_size and loop.iterations // loop.window_size > window.ordinal:
        following = iteration.parent = recorder.adopt(TraceWindow(), None, iteration)
        following.loop, following.ordinal = loop, loop.iterations // loop.window_size
        following.auto, following.attributes = window.auto, window.attributes


def turn_window(
    recorder: Recorder, iteration: Iteration, window: TraceWindow | None
) -> TraceWindow | None:
    """Return the open window: `window`, unless `iteration` was placed in the next."""
    following = iteration.parent
    if following is window or window is None or not isinstance(following, TraceWindow):
        return window
    window.end_ns, window.end_mark = following.start_ns, following.start_mark
    recorder.replace(window, following)
    recorder.queue.put(window)
    return following


def place_in_validation(recorder: Recorder, iteration: Iteration, validation: Validation) -> None:
    iteration.validation, iteration.batch = validation, validation.iterations
    iteration.step = validation.step
    beyond = iteration.batch - VALIDATION_IN_WINDOW
    part = validation.part
    if beyond >= 0 and (not part or iteration.batch - part.first_batch >= VALIDATION_PER_PART):
        close_part(recorder, validation)
        part = validation.part = recorder.adopt(ValidationPart(), None, iteration)
        part.validation, part.first_batch = validation, iteration.batch
    iteration.parent = part or validation


def close_part(recorder: Recorder, validation: Validation) -> None:
    part, last, validation.part = validation.part, validation.last, None
    if part is not None and last is not None and last.batch >= part.first_batch:
        part.end_ns, part.end_mark = last.end_ns, last.end_mark
        recorder.queue.put(part)
