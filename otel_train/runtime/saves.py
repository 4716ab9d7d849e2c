"""A save in another thread than the loop's blocks training only for as long as that waits for it.

It gets the two spans of any asynchronous save: the write, and the time that training was blocked.
"""

import threading
from collections.abc import Mapping
from typing import Any

from otel_train.base import schema
from otel_train.record import values
from otel_train.record.machine import LoopMachine
from otel_train.record.records import Failure, Record, now_ns
from otel_train.record.writes import Write
from otel_train.runtime import current
from otel_train.sensors.frames import current_frames, stack_of

_WAITS = {("threading", "join"), ("queue", "join"), ("concurrent.futures._base", "result")}


class _Saves(threading.local):
    depth = 0
    """How many of this thread's saves are open. The inner ones are part of the outermost."""
    outermost: tuple[LoopMachine, Record, Write] | None = None


_saves = _Saves()


def begin(attributes: Mapping[str, Any]) -> bool:
    """Begin a save, and return True, if another thread trains and this one does not."""
    if not _saves.depth:
        own, trainer = current.threads.machine, current.session and current.session.loops.looping
        if not trainer or trainer is own or (own is not None and own.window is not None):
            return False
        save = trainer.recorder.adopt(Record(), trainer.window)
        save.name = schema.CHECKPOINT_SAVE
        given = values.plain(attributes, values.MAX_ATTRIBUTE_ITEMS, fetch=lambda tensor: None)
        save.attributes = {schema.STEP: trainer.next_step, **given}
        save.set(schema.CHECKPOINT_MODE, "async")
        _saves.outermost = trainer, save, Write(trainer.recorder, save)
    _saves.depth += 1
    return True


def end(error: BaseException | None) -> bool:
    """End this thread's save, and return True, if `begin` has begun one."""
    if not _saves.depth:
        return False
    _saves.depth -= 1
    if not _saves.depth and _saves.outermost is not None:
        (trainer, save, write), _saves.outermost = _saves.outermost, None
        save.end_ns, iteration = save.start_ns, trainer.iteration
        if trainer.inside() is None and _waits_for_a_thread(trainer):
            save.start_ns, save.end_ns = max(save.start_ns, trainer.recorder.moved_ns), now_ns()
            save.parent = iteration if iteration is not None and iteration.decided else save.parent
        trainer.recorder.queue.put(save)
        write.end(Failure.of(error))
    return True


def _waits_for_a_thread(trainer: LoopMachine) -> bool:
    frame = current_frames().get(trainer.recorder.thread.ident or 0)
    frames = stack_of(frame)[:3]
    return any((each.f_globals.get("__name__"), each.f_code.co_name) in _WAITS for each in frames)
