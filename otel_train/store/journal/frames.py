"""The journal's unit: one OTLP request, compressed and checksummed. See docs/journal.md."""

import contextlib
import os
import struct
import zlib
from collections.abc import Callable, Iterator
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

import zstandard

from otel_train.store.journal.limits import Expansion, ExpansionCheck

if TYPE_CHECKING:
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

VERSION = 2
MAX_BYTES = 64 << 20
"""No frame is near this size, so a header that claims more is damaged."""
EXPANSION = Expansion(packed_bytes=16 << 10, most_bytes=MAX_BYTES, most_values=2_000_000)

_MAGIC = b"\x89OTJ"
_CHECKSUM = struct.Struct("<4sI")
_FIELDS = {1: struct.Struct("<QIQI"), 2: struct.Struct("<QIQII?")}
_SCAN_BYTES = 1 << 16
_SMALL_BYTES = 16 << 10
_MOST_SEARCHED_BYTES = 1 << 30
"""False headers can overlap, so that checking all of them would read a file over and over."""
_NOT_CONTROL = bytes(range(0x20, 0x100))

# Each frame repeats the resource so that it can be read alone; the dictionaries make that cheap.
# They are part of the format: changing one byte needs a new VERSION.
_DICTIONARIES = {
    n: zstandard.ZstdCompressionDict((files(__package__) / f"format-{n}.dictionary").read_bytes())
    for n in _FIELDS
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
    interim: bool = False
    """The next frame that is not interim repeats what the report needs of this one."""

    @classmethod
    def of(cls, request: "ExportTraceServiceRequest", first: int, dropped: int = 0) -> "Frame":
        return cls(request.SerializeToString(), first, count_spans(request), dropped)

    @property
    def end(self) -> int:
        return self.first + self.count

    def request(self) -> "ExportTraceServiceRequest":
        # A journal is begun before the script, which may yet choose how protobuf is imported.
        from opentelemetry.proto.collector.trace.v1 import trace_service_pb2

        return trace_service_pb2.ExportTraceServiceRequest.FromString(self.payload)


def count_spans(request: "ExportTraceServiceRequest") -> int:
    return sum(len(scope.spans) for group in request.resource_spans for scope in group.scope_spans)


class Packer:
    """Turns frames into the bytes that are stored. For one thread at a time."""

    def __init__(self) -> None:
        self._quick = zstandard.ZstdCompressor(level=1, dict_data=_DICTIONARIES[VERSION])
        self._thorough = zstandard.ZstdCompressor(level=9, dict_data=_DICTIONARIES[VERSION])

    def pack(self, frame: Frame) -> bytes:
        # A second of ordinary training is so small that the effort costs next to nothing.
        small = len(frame.payload) < _SMALL_BYTES
        body = (self._thorough if small else self._quick).compress(frame.payload)
        fields = (frame.first, frame.count, frame.dropped, len(body), frame.head, frame.interim)
        checked = _FIELDS[VERSION].pack(*fields) + body
        return _CHECKSUM.pack(_MAGIC, zlib.crc32(checked)) + checked


def unpack(
    file: BinaryIO,
    on_damage: Callable[[int, bool], None],
    version: int = VERSION,
    *,
    heads: bool = False,
    check: ExpansionCheck | None = None,
) -> Iterator[Frame]:
    """Yield the sound frames from the position of `file` on, and leave it after the last of them.

    With `heads`, a payload is only what the report needs, and is empty if a later frame repeats
    that. `on_damage` gets the size of each stretch that was passed over, and whether it ends the
    file. With `check`, frames that expand too far raise Unreadable.
    """
    decompressor = zstandard.ZstdDecompressor(dict_data=_DICTIONARIES[version])

    def opened(frame: Frame) -> Frame:
        with contextlib.suppress(zstandard.ZstdError):
            if (size := zstandard.frame_content_size(frame.payload)) <= MAX_BYTES:
                if check is not None:
                    # Beforehand, as a body can fail after it has been unpacked.
                    check.add(0, max(size, 0), 0)
                end = frame.head if heads and frame.head else None
                payload = decompressor.decompress(frame.payload)[:end]
                if check is not None:
                    check.add(len(frame.payload), 0, _count_values(payload))
                return Frame(payload, *frame[1:])
        on_damage(len(frame.payload), False)
        return frame._replace(payload=b"", count=0)

    held: list[Frame] = []
    for frame in _packed_frames(file, on_damage, version):
        # After a gap, the frame that repeats the held ones may be among the lost.
        if held and frame.first != held[-1].end:
            yield from map(opened, held)
            held.clear()
        if heads and frame.interim:
            held.append(frame)
            continue
        yield from (Frame(b"", each.first, each.count, each.dropped) for each in held)
        held.clear()
        yield opened(frame)
    yield from map(opened, held)


def expansion_check(folder: Path) -> ExpansionCheck:
    """Return the check for one reading of the journal in `folder`."""
    return ExpansionCheck(
        EXPANSION, f"{folder} is refused: its frames unpack to far more than real spans do."
    )


def _count_values(payload: bytes) -> int:
    """Estimate the fields of a protobuf message without parsing it.

    Each short field has a byte below 0x20 for its length, and text has few such bytes. Zeros in a
    row belong to numbers, of which the table of steps is full.
    """
    return len(payload.translate(None, _NOT_CONTROL)) - 2 * payload.count(b"\0\0")


def _packed_frames(
    file: BinaryIO, on_damage: Callable[[int, bool], None], version: int
) -> Iterator[Frame]:
    """Yield the sound frames, still compressed."""
    fields, start = _FIELDS[version], file.tell()
    size, header_bytes = file.seek(0, os.SEEK_END), _CHECKSUM.size + fields.size
    offset = sound_until = file.seek(start)
    searched_bytes = 0
    while offset + header_bytes <= size and len(header := file.read(header_bytes)) == header_bytes:
        magic, checksum = _CHECKSUM.unpack_from(header)
        first, count, dropped, length, *more = fields.unpack_from(header, _CHECKSUM.size)
        if magic == _MAGIC and length <= MAX_BYTES and offset + header_bytes + length <= size:
            body = file.read(length)
            if zlib.crc32(body, zlib.crc32(header[_CHECKSUM.size :])) == checksum:
                if offset > sound_until:
                    on_damage(offset - sound_until, False)
                offset = sound_until = offset + header_bytes + length
                yield Frame(body, first, count, dropped, *more)
                continue
            searched_bytes += length
        searched_bytes += _SCAN_BYTES
        if searched_bytes > _MOST_SEARCHED_BYTES:
            break
        offset = file.seek(_next_magic(file, offset + 1, size))
    if size > sound_until:
        on_damage(size - sound_until, True)
        file.seek(sound_until)


def _next_magic(file: BinaryIO, offset: int, size: int) -> int:
    while offset < size:
        file.seek(offset)
        found = file.read(_SCAN_BYTES + len(_MAGIC)).find(_MAGIC)
        if found >= 0:
            return offset + found
        offset += _SCAN_BYTES
    return size
