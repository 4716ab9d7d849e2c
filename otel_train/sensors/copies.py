"""The values of a GPU's tensors are copied to the host, and training never waits for that.

All copies to the host share one queue, so ours can wait behind a large one of the user's. The
training's stream therefore only clones the tensor on the device, and a stream of ours copies the
clone. The user may change or free the original at once.
"""

import ctypes
import inspect
from collections import defaultdict, deque
from time import perf_counter_ns as now_ns
from typing import Any, NamedTuple, Protocol

from otel_train.base.guard import warn_once

MAX_BYTES = 64 << 20
"""The GPU's memory that the clones may take."""

_BLOCK_BYTES = 512
"""The least that torch allocates for a tensor."""
_PRIORITY = -2
"""torch shares out 32 streams for each priority. Few programs use this one, so ours is unlikely to
be the same stream as one of theirs."""

_Kind = tuple[Any, tuple[int, ...]]
"""The dtype and the shape of a slot."""


class Receiver(Protocol):
    value: Any
    time_ns: int | None


class _Slot(NamedTuple):
    """A slot takes one copy at a time on the host. Its event says when the copy is there."""

    pinned: Any
    event: Any


class _Copy(NamedTuple):
    receiver: Receiver
    clone: Any
    """We hold it until it is copied, or the allocator would give its memory to another tensor."""
    slot: _Slot
    target: Any


def keep_forever(thing: object) -> None:
    """Let nothing destroy `thing`, not even the interpreter's exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


class Copier:
    """A copier serves one device and one thread. That device must be current in each call.

    Its pinned memory is never freed: a kernel can fail at any moment, and after that, freeing it
    aborts the process in some versions of torch. So a copier is passed on to the next thread or
    run, which uses the same memory.
    """

    def __init__(self, cuda: Any, index: int) -> None:
        self._cuda, self._index = cuda, index
        self._stream = cuda.Stream(index, priority=_PRIORITY)
        # Our own events need not pass through our hooks on these methods.
        self._record = inspect.unwrap(cuda.Event.record)
        self._wait = inspect.unwrap(cuda.Event.wait)
        self._pending: deque[_Copy] = deque()
        self._bytes = 0
        self._spare: defaultdict[_Kind, list[_Slot]] = defaultdict(list)

    @classmethod
    def borrow(cls, cuda: Any, index: int) -> "Copier":
        try:
            return idle[index].pop()
        except IndexError:
            return cls(cuda, index)

    def give_back(self) -> None:
        idle[self._index].append(self)

    @property
    def receivers(self) -> list[Receiver]:
        """These receivers still wait for their copies. Any thread may ask."""
        return [copy.receiver for copy in self._pending.copy()]

    @property
    def behind(self) -> int:
        """How many copies had not arrived at the last `poll`."""
        return len(self._pending)

    def start(self, tensor: Any, current: Any, receiver: Receiver) -> None:
        """Start copying a number or a vector, as it is after the `current` stream's work so far."""
        if self._bytes + _size(tensor) > MAX_BYTES:
            self.poll()
        if self._bytes + _size(tensor) > MAX_BYTES:
            warn_once("copies", "too many logged tensors wait for the GPU, so some are left out")
            receiver.time_ns = now_ns()
            return
        clone = tensor.clone()
        slot = self._spare_slot(clone)
        target = slot.pinned[: clone.numel()] if clone.ndim else slot.pinned
        self._record(slot.event, current)
        self._wait(slot.event, self._stream)
        with self._cuda.stream(self._stream):
            target.copy_(clone, non_blocking=True)
        self._record(slot.event, self._stream)
        self._bytes += _size(clone)
        self._pending.append(_Copy(receiver, clone, slot, target))

    def poll(self) -> None:
        """Give each value that has arrived to its receiver. They arrive in order."""
        while self._pending and self._pending[0].slot.event.query():
            receiver, clone, slot, target = self._pending[0]
            receiver.value, receiver.time_ns = target.tolist(), now_ns()
            self._pending.popleft()
            self._bytes -= _size(clone)
            self._spare[_kind(clone)].append(slot)

    def _spare_slot(self, tensor: Any) -> _Slot:
        import torch

        dtype, shape = kind = _kind(tensor)
        if spare := self._spare[kind]:
            return spare.pop()
        # A tensor that is made in inference mode cannot be written to outside it.
        with torch.inference_mode(False):
            pinned = torch.empty(shape, dtype=dtype, device="cpu").pin_memory()
        slot = _Slot(pinned, self._cuda.Event())
        keep_forever(slot.pinned)
        keep_forever(slot.event)
        return slot


idle: defaultdict[int, list[Copier]] = defaultdict(list)
"""The copiers that no thread has, by device."""


def _kind(tensor: Any) -> _Kind:
    # Powers of two keep the number of kinds small.
    return tensor.dtype, tuple(1 << max(0, length - 1).bit_length() for length in tensor.shape)


def _size(tensor: Any) -> int:
    return max(_BLOCK_BYTES, int(tensor.nbytes))
