"""These hooks report what only a GPU has: waits between streams, CUDA graphs, and its cache."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from otel_train.hooks.patching import Patches, current_machine, safely, threads, uncompiled
from otel_train.hooks.torch import inspection, unseen
from otel_train.record.graphs import GraphContent
from otel_train.record.machine import LoopMachine
from otel_train.record.records import Record
from otel_train.sensors import cuda

_contents: "weakref.WeakKeyDictionary[Any, GraphContent]" = weakref.WeakKeyDictionary()


class _Capture(threading.local):
    record: Record | None = None
    collectives_before = 0


_capture = _Capture()


def install(patches: Patches) -> None:
    driver = cuda.driver()
    # A stream's `record_event`, `wait_event` and `wait_stream` all end in these two.
    patches.time(driver.Event, "record", _note_record)
    patches.time(driver.Event, "wait", _begin_wait)
    patches.time(driver.Event, "synchronize", _begin_sync)
    patches.time(driver.Stream, "synchronize", _begin_sync)
    patches.time(driver, "synchronize", lambda machine, device=None: _begin_sync(machine, None))
    for graph in filter(None, (driver.CUDAGraph, getattr(torch.accelerator, "Graph", None))):
        patches.wrap(graph, "capture_begin", _beginning_capture)
        patches.wrap(graph, "capture_end", _ending_capture)
        patches.time(graph, "replay", _begin_replay)
    for owner in (driver, torch.accelerator):
        if hasattr(owner, "empty_cache"):
            patches.wrap(owner, "empty_cache", _emptying_cache)
    # Without the hooks, the end of a capture would go unseen.
    patches.callback(cuda.captures.graphs.clear)


def _note_record(machine: LoopMachine, event: Any, stream: Any = None) -> None:
    if (streams := machine.streams()) is not None:
        streams.note_record(event, stream)


def _begin_wait(machine: LoopMachine, event: Any, stream: Any = None) -> Record | None:
    if (streams := machine.streams()) is not None and streams.note_wait(event, stream):
        return machine.waits.begin("wait_event")
    return None


def _begin_sync(machine: LoopMachine, target: Any) -> Record | None:
    if (streams := machine.streams()) is not None and streams.note_sync(target):
        return machine.waits.begin("synchronize")
    return None


def _emptying_cache(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    @uncompiled
    def empty_cache(*args: Any, **kwargs: Any) -> Any:
        machine = None if is_dynamo_compiling() else threads.machine
        step = machine and inspection.steps.get(machine)
        end = step and safely(step.setup.begin_emptying)
        result = original(*args, **kwargs)
        if end:
            safely(end)
        return result

    return empty_cache


def _beginning_capture(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def capture_begin(graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        # First, because no event can be recorded once the capture has begun.
        safely(_begin_capture, graph)
        try:
            return original(graph, *args, **kwargs)
        except BaseException:
            safely(_end_capture, graph)
            raise

    return capture_begin


def _ending_capture(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def capture_end(graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(graph, *args, **kwargs)
        finally:
            safely(_end_capture, graph)

    return capture_end


def _begin_capture(graph: Any) -> None:
    if (machine := current_machine()) is not None:
        _contents[graph] = content = GraphContent()
        _capture.collectives_before = unseen.collectives_started()
        _capture.record = machine.cuda_graphs.begin_capture(content)
    cuda.captures.begin(id(graph))


def _end_capture(graph: Any) -> None:
    cuda.captures.end(id(graph))
    if (machine := current_machine()) is not None and graph in _contents:
        _contents[graph].has_collectives = (
            unseen.collectives_started() > _capture.collectives_before
        )
        record, _capture.record = _capture.record, None
        machine.cuda_graphs.end_capture(record)


def _begin_replay(machine: LoopMachine, graph: Any) -> Record | None:
    if graph not in _contents:
        trains, shared = torch.is_grad_enabled(), unseen.collectives_started() > 0
        _contents[graph] = GraphContent(
            trains=trains, steps=trains, has_collectives=shared, guessed=True
        )
    return machine.cuda_graphs.begin_replay(id(graph), _contents[graph])
