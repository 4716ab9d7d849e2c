"""Each span can also be an NVTX range, which Nsight Systems shows."""

from otel_train.base.guard import pass_on_if_users, warn_once
from otel_train.record.records import Record
from otel_train.sensors import cuda


class NvtxRanges:
    """The open ranges are no stack, because ours can end out of order, or in another thread."""

    def __init__(self) -> None:
        self._handles: dict[int, int] = {}
        self._available = True

    def start(self, record: Record) -> None:
        try:
            if self._available:
                self._handles[record.id] = cuda.driver().nvtx.range_start(record.name)
        except (AttributeError, RuntimeError) as error:
            pass_on_if_users(error)
            self._available = False
            warn_once("nvtx", "nvtx=True needs a build of torch with CUDA; no ranges are emitted")

    def end(self, record: Record) -> None:
        if record.id in self._handles:
            cuda.driver().nvtx.range_end(self._handles.pop(record.id))

    def pass_on(self, ended: Record, following: Record) -> None:
        if ended.id in self._handles:
            self._handles[following.id] = self._handles.pop(ended.id)
