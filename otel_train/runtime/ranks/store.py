"""Finds the job's c10d store, to open connections of our own to it."""

import contextlib
import os
import re
import select
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

TIMEOUT_S = 30.0
"""A store is slow while a thousand ranks connect. Only our own threads wait this long."""
PATIENCE_S = 3.0
"""How long a flush or the exit waits for a thread of ours that is inside the store."""
_RECONNECT_S = 1.0
_FILES_A_RANK, _OTHER_FILES = 3, 64
"""Of a rank's three connections, two are left to torch."""


@dataclass(frozen=True, slots=True)
class StoreAddress:
    host: str = ""
    port: int = 0
    shared: Any = None
    """A store that has no address, such as a file's. Those can be shared between threads."""
    outlives_group: bool = False
    """Whether the store is torchrun's. Otherwise it ends with rank 0's process group."""

    def connect(self, timeout_s: float = TIMEOUT_S) -> Any:
        """Open a connection. It blocks, so never call this on the training thread."""
        dist = sys.modules["torch.distributed"]
        store = self.shared or dist.TCPStore(
            self.host,
            self.port,
            is_master=False,
            timeout=timedelta(seconds=timeout_s),
            wait_for_workers=False,
        )
        return dist.PrefixStore("otel_train", store)

    def reconnect(self, is_ours: Callable[[Any], bool] = lambda connection: True) -> Any:
        """Open a connection to a store that may be gone, or return None. It blocks."""
        if self.shared is not None:
            return self.connect()
        try:
            # If nobody listens, torch would try again and again, and fill the user's log.
            socket.create_connection((self.host, self.port), _RECONNECT_S).close()
            if not is_ours(connection := self.connect(_RECONNECT_S)):
                return None
        except (OSError, RuntimeError):
            return None
        connection.set_timeout(timedelta(seconds=TIMEOUT_S))
        return connection


def process_group() -> Any:
    """Return `torch.distributed`, if its default group exists."""
    dist = sys.modules.get("torch.distributed")
    ready = dist is not None and hasattr(dist, "is_initialized") and dist.is_initialized()
    return dist if ready else None


def find() -> StoreAddress | None:
    """Return the store of torchrun or of the process group. Looking does no I/O."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and "MASTER_PORT" in os.environ:
        import torch.distributed  # noqa: F401

        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        return StoreAddress(host, port, outlives_group=True)
    if (dist := process_group()) is None:
        return None
    store = dist.distributed_c10d._get_default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    # Only the address: a reference to rank 0's store would keep its server and port in use.
    if isinstance(store, dist.TCPStore):
        return StoreAddress(store.host, store.port)
    return StoreAddress(shared=store) if isinstance(store, dist.FileStore) else None


def socket_of(connection: Any) -> int | None:
    """Return the descriptor of a connection over TCP. Only its `repr` tells it."""
    found = re.search(r"TCPClient\(SocketImpl\(fd=(\d+)", repr(connection.underlying_store))
    return int(found[1]) if found else None


def has_hung_up(descriptor: int) -> bool:
    """Call it between requests, when the only thing that can come is the connection's end."""
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(0))


def interrupt(descriptor: int) -> None:
    """Make a call that waits on that socket raise."""
    with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as same:
        same.shutdown(socket.SHUT_RDWR)


def files_needed(world_size: int) -> int:
    """Return how many files the store's process needs, if each rank keeps our connection."""
    return _FILES_A_RANK * world_size + _OTHER_FILES


def file_limit() -> int:
    """Return this process's limit on open files, which as a rule is the store's too."""
    import resource

    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if soft == resource.RLIM_INFINITY else soft


def group_timeout_s() -> float:
    try:
        return float(_backend().options._timeout.total_seconds())
    except (AttributeError, RuntimeError):
        return float("inf")


def collectives_started() -> int | None:
    """Return how many collectives this rank has started in the default group."""
    try:
        return int(_backend()._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):
        return None


def _backend() -> Any:
    dist = process_group()
    if dist is None or (group := dist.group.WORLD) is None:
        return None
    devices = sorted(group._device_types, key=lambda device: device.type == "cpu")
    return group._get_backend(devices[0]) if devices else None
