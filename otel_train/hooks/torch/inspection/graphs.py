"""Splits a backward pass by the calls that have made its nodes.

The engine runs the nodes in the reverse order of their sequence numbers. So one hook is enough
for each run of nodes that a call has made. No hook follows a node, and no node is kept: either
would keep tensors alive for longer.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator
from functools import partial
from threading import get_ident
from typing import Any

import torch

from otel_train.base import skips
from otel_train.base.guard import contain
from otel_train.hooks.patching import safely, threads
from otel_train.hooks.torch.inspection.timer import MOST_CHANGES, UNTIMED, ModuleTimer
from otel_train.record.inspected import OUTSIDE
from otel_train.record.records import Record, now_ns

MOST_NODES = 100_000


class Pass:
    """One timed backward pass, from its hooks' registration until `end`."""

    def __init__(self, timer: ModuleTimer) -> None:
        self._timer = timer
        self._handles: list[Any] = []
        self._depth, self._outer_call = 0, OUTSIDE
        self._thread: int | None = None
        """The thread that ran the last hook."""
        self._takes_calls = threads.takes_calls

    def begin(self, firsts: list[tuple[Any, int]], phase: Record | None, began_ns: int) -> None:
        reach = self._reach
        self._handles = [node.register_prehook(partial(reach, call)) for node, call in firsts]
        self._depth = self._timer.enter_pass(phase, began_ns)
        self._outer_call = self._timer.call

    def end(self) -> None:
        self._timer.leave(self._depth)
        threads.takes_calls = self._takes_calls
        # The graph may be kept for another pass.
        while self._handles:
            self._handles.pop().remove()

    def _reach(self, call: int, gradients: Any) -> None:
        # No compiled code runs this pass, so the errors are all that `safely` would be for.
        try:
            if self._thread != get_ident():
                self._enter_thread()
            self._timer.reach(self._depth, call)
        except Exception as error:
            contain("an inspected step", error)

    def _enter_thread(self) -> None:
        # On a GPU this is a thread of the engine's, which also runs the recomputation.
        threads.takes_calls = self._timer
        if self._thread is None:
            # This runs after the last node, and before DDP or FSDP wait for the other ranks.
            finish = partial(safely, self._timer.reach, self._depth, self._outer_call)
            torch.autograd.Variable._execution_engine.queue_callback(finish)
        self._thread = get_ident()


def begin(
    timer: ModuleTimer, roots: Any, phase: Record | None = None, *, pruned: bool = False
) -> Pass | None:
    """Time the pass from these roots, unless that cannot be done truly.

    Without a `phase` it is inside another pass. A `pruned` pass leaves out some nodes.
    """
    began_ns, skipped = now_ns(), timer.seen.skipped
    bounds, calls = timer.makers()
    starts = list(_starts(roots))
    makers = (calls[bisect_right(bounds, each._sequence_nr()) - 1] for each in starts)
    if not timer.seen.calls or UNTIMED in makers:
        return None
    if (found := _walk(starts)) is None:
        skipped.add(skips.LARGE_GRAPH)
        return None
    nodes, weights = found
    by_number = {node._sequence_nr(): node for node in nodes}
    if len(by_number) < len(nodes):
        skipped.add(skips.MIXED_GRAPH)
        return None
    firsts, last, runs, bound = [], None, 0, math.inf
    # A node of another thread can hold up those before it, so the order is not known.
    everywhere = pruned or max(by_number, default=0) >= bounds[-1]
    for number in sorted(by_number, reverse=True):
        if number < bound or everywhere:
            at = bisect_right(bounds, number) - 1
            bound, call = bounds[at], max(calls[at], OUTSIDE)
            if everywhere or call != last:
                firsts.append((by_number[number], call))
            runs, last = runs + (call != last), call
    if len(timer.seen.changes) + runs > 2 * MOST_CHANGES:
        skipped.add(skips.LARGE_GRAPH)
        return None
    for weight in weights:
        timer.hooks.watch_weight(weight.variable)
    timed = Pass(timer)
    timed.begin(firsts, phase, began_ns)
    return timed


def _starts(roots: Any) -> Iterator[Any]:
    for root in roots if isinstance(roots, list | tuple) else [roots]:
        node = root.grad_fn if isinstance(root, torch.Tensor) else getattr(root, "node", None)
        if node is not None:
            yield node


def _walk(starts: list[Any]) -> tuple[list[Any], list[Any]] | None:
    """Return the nodes that compute, and those that add a gradient to a weight."""
    seen, nodes, weights, accumulate = set(starts), [], [], torch._C._functions.AccumulateGrad
    waiting = list(seen)
    while waiting:
        if type(node := waiting.pop()) is accumulate:
            weights.append(node)
            continue
        nodes.append(node)
        if len(nodes) > MOST_NODES:
            return None
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                waiting.append(earlier)
    return nodes, weights
