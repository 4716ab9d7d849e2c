"""The journal's unit: one OTLP request, compressed and checksummed. See docs/journal.md."""

import os
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

import zstandard
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

VERSION = 2
MAX_BYTES = 64 << 20
"""No frame is near this size, so a header that claims more is damaged."""

_MAGIC = b"\x89OTJ"
_CHECKSUM = struct.Struct("<4sI")
_FIELDS = {1: struct.Struct("<QIQI"), 2: struct.Struct("<QIQII")}
_SCAN_BYTES = 1 << 16
_SMALL_BYTES = 16 << 10

# Each frame repeats the resource so that it can be read alone; these words make that cheap.
# They are part of the format: changing one byte needs a new VERSION.
_WORDS_1 = (
    b"telemetry.sdk.language python telemetry.sdk.name opentelemetry telemetry.sdk.version "
    b"service.name service.instance.id host.name process.pid train.process.start_time "
    b"train.run.id train.launch.id train.local_rank train.world_size train.replica "
    b"train.pipeline_stage train.layout_known train.device train.trace_every "
    b"train.skip_first_steps gpu.index gpu.uuid gpu.name NVIDIA gpu.memory.total gpu.memory.peak "
    b"gpu.temperature wandb.run.id wandb.run.url https://wandb.ai/ otel_train training_loop "
    b"validation_loop training_iterations profiler/avg_iteration_time profiler/data_loading_time "
    b"profiler/avg_forward_pass_time profiler/backward_pass_time profiler/optimizer_step_time "
    b"profiler/gradient_sync_time profiler/ranks_reporting profiler/tokens_per_second "
    b"profiler/goodput train.host_duration train.microbatch train.tokens train.samples train.loss "
    b"train.epoch train.mode train.rank train.step dataloading forward backward gradient_sync "
    b"optimizer_step iteration"
)
_WORDS_2 = _WORDS_1 + (
    b" otel_train.steps train.steps.columns train.steps.first_row train.steps.data "
    b"train.first_step dataloading,forward,backward,optimizer_step,other,between_iterations,"
    b"gradient_sync,collective,validation_loop,checkpoint_save,checkpoint_load,compile,gc,"
    b"startup,idle,outside_steps,validation_loop/count,checkpoint_save/count,train.tokens"
)
_WORDS = {
    version: zstandard.ZstdCompressionDict(words, dict_type=zstandard.DICT_TYPE_RAWCONTENT)
    for version, words in {1: _WORDS_1, 2: _WORDS_2}.items()
}


class Frame(NamedTuple):
    """A serialized request, and its place among all the spans of its rank's launch."""

    payload: bytes
    first: int
    """How many spans came before this frame. A gap between two frames is a loss."""
    count: int  # type: ignore[assignment]
    dropped: int = 0
    """Spans that, so far, were dropped before they could get into any frame."""
    head: int = 0
    """If not 0, this many first bytes are a request too, with all that the report needs."""

    @classmethod
    def of(cls, request: ExportTraceServiceRequest, first: int, dropped: int = 0) -> "Frame":
        return cls(request.SerializeToString(), first, count_spans(request), dropped)

    @property
    def end(self) -> int:
        return self.first + self.count

    def request(self) -> ExportTraceServiceRequest:
        return ExportTraceServiceRequest.FromString(self.payload)


def count_spans(request: ExportTraceServiceRequest) -> int:
    return sum(len(scope.spans) for group in request.resource_spans for scope in group.scope_spans)


class Packer:
    """Turns frames into the bytes that are stored. For one thread at a time."""

    def __init__(self) -> None:
        self._quick = zstandard.ZstdCompressor(level=1, dict_data=_WORDS[VERSION])
        self._thorough = zstandard.ZstdCompressor(level=9, dict_data=_WORDS[VERSION])

    def pack(self, frame: Frame) -> bytes:
        # A second of ordinary training is so small that the effort costs next to nothing.
        small = len(frame.payload) < _SMALL_BYTES
        body = (self._thorough if small else self._quick).compress(frame.payload)
        fields = (frame.first, frame.count, frame.dropped, len(body), frame.head)
        checked = _FIELDS[VERSION].pack(*fields) + body
        return _CHECKSUM.pack(_MAGIC, zlib.crc32(checked)) + checked


def unpack(
    file: BinaryIO, on_damage: Callable[[int, bool], None], version: int = VERSION
) -> Iterator[Frame]:
    """Yield every sound frame of `file`.

    `on_damage` gets the size of each stretch that was passed over, and whether it ends the file.
    """
    decompressor = zstandard.ZstdDecompressor(dict_data=_WORDS[version])
    size = file.seek(0, os.SEEK_END)
    offset = sound_until = 0
    while offset < size:
        file.seek(offset)
        frame = _read_frame(file, size - offset, _FIELDS[version], decompressor)
        if frame is None:
            offset = _next_magic(file, offset + 1, size)
            continue
        if offset > sound_until:
            on_damage(offset - sound_until, False)
        offset = sound_until = file.tell()
        yield frame
    if size > sound_until:
        on_damage(size - sound_until, True)


def _read_frame(
    file: BinaryIO, available: int, fields: struct.Struct, decompressor: zstandard.ZstdDecompressor
) -> Frame | None:
    header = file.read(_CHECKSUM.size + fields.size)
    if len(header) < _CHECKSUM.size + fields.size:
        return None
    magic, checksum = _CHECKSUM.unpack_from(header)
    first, count, dropped, length, *head = fields.unpack_from(header, _CHECKSUM.size)
    if magic != _MAGIC or length > min(MAX_BYTES, available - len(header)):
        return None
    body = file.read(length)
    if zlib.crc32(body, zlib.crc32(header[_CHECKSUM.size :])) != checksum:
        return None
    try:
        if zstandard.frame_content_size(body) > MAX_BYTES:
            return None
        return Frame(decompressor.decompress(body), first, count, dropped, *head)
    except zstandard.ZstdError:
        return None


def _next_magic(file: BinaryIO, offset: int, size: int) -> int:
    while offset < size:
        file.seek(offset)
        found = file.read(_SCAN_BYTES + len(_MAGIC)).find(_MAGIC)
        if found >= 0:
            return offset + found
        offset += _SCAN_BYTES
    return size
