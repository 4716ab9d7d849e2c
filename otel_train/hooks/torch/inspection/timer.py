"""Notes each moment at which a step's time passes from one module to another.

Each note has autograd's sequence number, which later tells the module that made a node. Reading
`grad_fn` of a module's input or output would be plainer, but it rebuilds the node of a view whose
base was changed in place, and that changes the training.
"""

import functools
import sys
from collections import defaultdict
from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch
import torch._dynamo.compiled_autograd

from otel_train.base import skips
from otel_train.hooks.patching import safely, threads, uncompiled
from otel_train.hooks.torch.inspection.names import Names
from otel_train.hooks.torch.inspection.user_hooks import WatchedHooks
from otel_train.record.clock import GpuClock
from otel_train.record.inspected import BACKWARD, FORWARD, OUTSIDE, RECOMPUTING, Inspected
from otel_train.record.records import Record, now_ns
from otel_train.sensors.places import place_of

MOST_CHANGES = 6000
"""Forward passes may note this many, and backward passes as many again. Each is a CUDA event."""
LOOP_CALLS = 32
"""At this call of a module, we look up the line that calls it."""
UNTIMED = -2
"""In place of a call: a micro-batch that is not timed, as the earlier ones were like it."""

_sequence_number: Callable[[], int] = getattr(torch._C._autograd, "_get_sequence_nr", int)


def has_private_names() -> bool:
    return (
        _sequence_number is not int
        and hasattr(torch._C._autograd, "_profiler_enabled")
        and hasattr(torch._C, "_are_functorch_transforms_active")
        and hasattr(torch._dynamo.compiled_autograd, "compiled_autograd_enabled")
    )


class ModuleTimer:
    """Keeps the stack of open calls. Each `enter` returns a depth for `leave`, or None."""

    def __init__(self, seen: Inspected, clock: GpuClock) -> None:
        self.seen, self.names = seen, Names(seen)
        self.hooks = WatchedHooks(self)
        self._clock = clock
        self._stack = [(OUTSIDE, OUTSIDE, FORWARD)]
        """Each level's call, phase and mode."""
        self._numbers: dict[int, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        """By thread, as each numbers its own nodes: the sequence number and call of each change."""
        self._passes = 0
        self._has_enough = False
        """Another micro-batch like those so far would take too many changes."""
        self._is_closed = False

    @property
    def is_open(self) -> bool:
        """A timed call or backward pass is under way."""
        return len(self._stack) > 1

    @property
    def call(self) -> int:
        return self._stack[-1][0]

    def close(self) -> None:
        self._is_closed = True
        del self._stack[1:]
        self.hooks.restore_all()

    # Calls

    def enter_root(self, root: Any, phase: Record) -> int | None:
        began_ns, seen = now_ns(), self.seen
        if (number := self.names.root(root, on_gpu=self._clock.times_spans)) is None:
            return None
        is_repeated = self._has_enough and seen.owners[number].calls
        if is_repeated or len(seen.changes) >= MOST_CHANGES:
            seen.owners[number].untimed_passes += 1
            if is_repeated and self._stack[0][0] != UNTIMED:
                self._stack[0] = (UNTIMED, OUTSIDE, FORWARD)
                self._note(began_ns)
            return None
        self._stack[0] = (OUTSIDE, OUTSIDE, FORWARD)
        return self._enter(number, root, OUTSIDE, self._place_of(phase), FORWARD, began_ns)

    def enter(self, module: Any) -> int | None:
        began_ns = now_ns()
        if len(self._stack) == 1:
            # A thread of the engine's still has this timer, from a pass that has ended.
            threads.takes_calls = threads.takes_calls if threads.machine else None
            return None
        call, phase, mode = self._stack[-1]
        if (number := self.names.inner(module, call)) is None:
            return None
        if len(self.seen.changes) >= (MOST_CHANGES if mode == FORWARD else 2 * MOST_CHANGES):
            self.seen.skipped.add(skips.MANY_CALLS)
            self.seen.owners[number].untimed_calls += mode == FORWARD
            return None
        mode = FORWARD if mode == FORWARD else RECOMPUTING
        return self._enter(number, module, call, phase, mode, began_ns)

    def enter_hook(self, hook: Any, kind: str) -> int | None:
        began_ns = now_ns()
        if len(self._stack) == 1 or len(self.seen.changes) >= 2 * MOST_CHANGES:
            return None
        call, phase, mode = self._stack[-1]
        self.seen.calls.append((self.names.hook(hook, kind, call), call))
        return self._push((len(self.seen.calls) - 1, phase, mode), began_ns)

    def leave(self, depth: int) -> None:
        began_ns = now_ns()
        if len(self._stack) > depth:
            del self._stack[depth:]
            if self.hooks.of_modules:
                self.hooks.restore_modules(depth)
            self._note(began_ns)

    def recomputing(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a checkpoint's function, so that its time goes to the call that is open now."""
        enter = functools.partial(self._enter_again, self.call)

        @uncompiled
        def recompute(*args: Any, **kwargs: Any) -> Any:
            depth = safely(enter)
            try:
                return function(*args, **kwargs)
            finally:
                if depth is not None:
                    safely(self.leave, depth)

        return recompute

    # Backward passes

    def enter_pass(self, phase: Record | None, began_ns: int) -> int:
        """Without a `phase`, the pass is inside another."""
        call, place, _ = self._stack[-1]
        if phase is not None:
            call, place = OUTSIDE, self._place_of(phase)
        self.hooks.restore_modules()
        return self._push((call, place, BACKWARD), began_ns)

    def end_microbatch(self) -> None:
        self._passes += 1
        self._has_enough = len(self.seen.changes) * (1 + 1 / self._passes) > MOST_CHANGES

    def reach(self, depth: int, call: int) -> None:
        """The pass that began at this depth has come to the nodes that this call has made."""
        if len(self._stack) == depth + 1 and (level := self._stack[-1])[0] != call:
            began_ns = now_ns()
            self._stack[-1] = (call, level[1], BACKWARD)
            self._note(began_ns)

    def makers(self) -> tuple[list[int], list[int]]:
        """Return the first node's number of each stretch in this thread, and each one's call.

        The first and the last stretch hold the nodes of earlier steps and of other threads.
        """
        numbers, calls = self._numbers[get_ident()]
        return [-1, *numbers, _sequence_number()], [OUTSIDE, *calls, OUTSIDE]

    def _enter_again(self, call: int) -> int | None:
        _, phase, mode = self._stack[-1]
        if mode == FORWARD or len(self.seen.changes) >= 2 * MOST_CHANGES:
            return None
        return self._push((call, phase, RECOMPUTING), now_ns())

    def _enter(
        self, number: int, module: Any, outer: int, phase: int, mode: int, began_ns: int
    ) -> int:
        self.seen.calls.append((number, outer))
        if mode == FORWARD:
            owner = self.seen.owners[number]
            owner.calls += 1
            if owner.calls == LOOP_CALLS:
                owner.called_from = place_of(sys._getframe())
            if isinstance(module, torch.nn.Module):
                self.hooks.watch_module(module, len(self._stack))
        return self._push((len(self.seen.calls) - 1, phase, mode), began_ns)

    def _push(self, level: tuple[int, int, int], began_ns: int) -> int:
        self._stack.append(level)
        self._note(began_ns)
        return len(self._stack) - 1

    def _place_of(self, phase: Record) -> int:
        if self.seen.phases[-1:] != [phase]:
            self.seen.phases.append(phase)
        return len(self.seen.phases) - 1

    def _note(self, began_ns: int) -> None:
        if self._is_closed:
            return
        call, phase, mode = self._stack[-1]
        numbers, calls = self._numbers[get_ident()]
        numbers.append(number := _sequence_number())
        calls.append(call)
        mark = self._clock.mark() if self._clock.times_spans else None
        self.seen.changes.append((call, phase, mode, number, began_ns, now_ns(), mark))
