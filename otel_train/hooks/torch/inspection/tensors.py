"""Reads a few numbers off the user's tensors, with no wait, no collective and no large copy."""

import contextlib
import dataclasses
import hashlib
from collections import UserDict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import torch

from otel_train.record import values
from otel_train.record.machine import LoopMachine
from otel_train.sensors import cuda

T = TypeVar("T")

PLAIN: tuple[type, ...] = (torch.Tensor, torch.nn.Parameter)
"""To read any other class could run the user's code."""
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_MOST_PARTS, _MOST_TENSORS, _MOST_NUMBERS, _LEAST_NUMBERS = 64, 6, 1021, 32


@contextlib.contextmanager
def unobserved() -> Iterator[bool]:
    """Hide this block from autograd and the user's modes. It yields False if it cannot be."""
    with contextlib.ExitStack() as stack:
        if torch._C._len_torch_function_stack():
            stack.enter_context(torch._C.DisableTorchFunction())
        if torch._C._len_torch_dispatch_stack():
            stack.enter_context(torch._C._DisableTorchDispatch())
        stack.enter_context(torch.no_grad())
        yield not (
            cuda.captures.graphs
            or torch._C._are_functorch_transforms_active()
            or torch._C._autograd._profiler_enabled()
            or torch._C._get_tracing_state()
        )


def readable(tensor: Any) -> Any:
    """Return the tensor, or a DTensor's own shard, if its numbers can be read. Otherwise None."""
    if type(tensor).__name__ == "DTensor":
        tensor = tensor._local_tensor
    if type(tensor) not in PLAIN or tensor.layout is not torch.strided or tensor.is_nested:
        return None
    known = (tensor.is_cpu or tensor.is_cuda) and tensor.dtype in (*FLOATS, *INTEGERS)
    # FSDP frees the memory under a weight, and leaves its shape.
    return tensor if known and torch._C._has_storage(tensor) and _has_memory(tensor) else None


def _has_memory(tensor: Any) -> bool:
    return bool(tensor.untyped_storage().nbytes())


def read(machine: LoopMachine, tensor: Any) -> Any:
    """Return a number or a short vector, or what `values.arrived` will turn into it."""
    if tensor.is_cpu:
        return tensor.tolist()
    clock, iteration = machine.clock, machine.iteration
    if iteration is None or clock.timeline is None or tensor.get_device() != clock.timeline.index:
        return None
    return clock.copy_values(iteration, {"set-up": tensor}, tensor.numel()).get("set-up")


def spread(items: Sequence[T], most: int) -> list[T]:
    """Return evenly spaced ones, with the first and the last."""
    if len(items) <= most:
        return list(items)
    return [items[at * (len(items) - 1) // (most - 1)] for at in range(most)]


def parts_of(batch: Any, depth: int = 4) -> Iterator[Any]:
    """Yield what the batch's plain containers hold."""
    if depth and dataclasses.is_dataclass(batch) and hasattr(batch, "__dict__"):
        batch = vars(batch)
    # Another kind of mapping may load its values when asked.
    batch = batch.data if isinstance(batch, UserDict) else batch
    if depth and isinstance(batch, dict | list | tuple):
        # A subclass's own iterator is the user's code.
        base: Any = tuple if isinstance(batch, tuple) else list
        parts = dict.values(batch) if isinstance(batch, dict) else base.__iter__(batch)
        for part in islice(parts, _MOST_PARTS):
            yield from parts_of(part, depth - 1)
    else:
        yield batch


class Fingerprint:
    """A fingerprint is 20 bits of a hash of sums. That tells batches apart, and no value."""

    def __init__(self, machine: LoopMachine) -> None:
        self._machine = machine
        self._sums: list[Any] = []
        """None stands for a part that could not be read, and that may differ."""
        self._numbers = 0

    def add(self, batch: Any) -> None:
        tensors = []
        for part in islice(parts_of(batch), _MOST_PARTS):
            if isinstance(part, torch.Tensor):
                tensors.append(part)
            elif type(part) is np.ndarray and part.dtype.kind in "biuf":
                self._sums.append(_hash(part.flat[:: _stride(part.size)].tobytes()))
                self._numbers += part.size
            elif type(part) is str:
                self._sums.append(_hash(part[:_MOST_NUMBERS].encode(errors="replace")))
            elif not (part is None or isinstance(part, int | float) or callable(part)):
                self._sums.append(None)
        shards = [readable(each) for each in tensors]
        if any(each is None for each in shards):
            self._sums.append(None)
        elif None not in self._sums:
            for each in sorted(shards, key=lambda each: -each.numel())[:_MOST_TENSORS]:
                self._sums.append(read(self._machine, _weighted_sum(each)))
                self._numbers += each.numel()

    def result(self) -> str:
        """Return nothing if a part is unknown, or if there are few enough numbers to guess them."""
        sums = [values.arrived(each) for each in self._sums]
        return "" if None in sums or self._numbers < _LEAST_NUMBERS else short_hash(sums)


def short_hash(value: object) -> str:
    return _hash(repr(value).encode())[:5]


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _stride(count: int) -> int:
    """It shares no factor with the usual lengths of a row, so that it meets every column."""
    return count // _MOST_NUMBERS // 30 * 30 + 31 if count > 8 * _MOST_NUMBERS else 1


def _weighted_sum(tensor: Any) -> Any:
    places = torch.arange(0, tensor.numel(), _stride(tensor.numel()), device=tensor.device)
    return tensor.take(places).double().nan_to_num(0.0, 0.0, 0.0).mul(places.add(1009)).sum()
