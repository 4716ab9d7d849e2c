"""Reads a file of OTLP JSON: a request to a line, pretty-printed or in an array; packed or not."""

import contextlib
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import zstandard
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from otel_train.store.journal.frames import count_spans
from otel_train.store.journal.limits import Expansion, ExpansionCheck, Unreadable
from otel_train.store.otlp import otlp_json

EXPANSION = Expansion(packed_bytes=32 << 10, most_bytes=16 << 20, most_values=500_000)
MAX_PIECES_WITHOUT_SPANS = 100_000
MAX_CHARACTERS_WITHOUT_SPANS = 256 << 20
"""These two count lines or JSON values in a row, and end the reading of an endless pipe."""

_PACKED_READ_BYTES = 4096
_CHUNK_CHARACTERS = 1 << 20
_REQUEST_START = '{"resourceSpans"'
_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
_HEAD_BYTES = 4096
_SPREAD = re.compile(r"\s*(\[|\{[^\n]{0,100}[\[{]\s*$|\{\s*$)")
_BETWEEN = re.compile(r"[\s,\[\]]*")
_OTHER_FORMATS = {
    rb"PK\x03\x04": "a ZIP archive",
    rb"BZh": "packed with bzip2",
    rb"\xfd7zXZ": "packed with xz",
    rb".{257}ustar": "a tar archive",
    rb"PAR1": "a Parquet file",
    rb"SQLite format": "an SQLite database",
    rb"\xff\xfe|\xfe\xff": "text in UTF-16",
    rb"\s*<": "HTML or XML",
    rb"(?!.*resourceSpans).*\"(traceEvents|ph)\"\s*:": (
        "a Chrome trace, which only `report` reads: from a file, and if torch.profiler wrote it"
    ),
    rb"\s*\{\s*\"data\"\s*:\s*\[.*\"traceID\"": "in Jaeger's own JSON",
    rb"\s*\[\s*\{[^\[]*\"traceId\"": "in Zipkin's JSON",
    rb"(?!.*resourceSpans)\s*\{\s*\"resource(Metrics|Logs)\"": "OTLP metrics or logs",
    rb"[^{\[]{0,8}[\x00\x0a].{0,16}\x0a.{0,400}(service\.name|telemetry\.sdk)\x12": "OTLP protobuf",
}
DAMAGE = (OSError, EOFError, zlib.error, zstandard.ZstdError)

Requests = Iterator[ExportTraceServiceRequest]


def read(path: Path, notes: list[str]) -> Requests:
    """Yield its requests, and add to `notes` what had to be left out.

    Raises Unreadable for a file that is over one of the limits.
    """
    try:
        with unpacked(path) as file:
            if (other := _other_format(file.peek(_HEAD_BYTES)[:_HEAD_BYTES])) is not None:
                notes.append(f"{path.name} is {other}. Give OTLP JSON: plain, or as gzip or zstd.")
            else:
                text = io.TextIOWrapper(file, encoding="utf-8-sig", errors="replace")
                yield from _Reader(text, path.name, notes).requests()
    except DAMAGE as error:
        reason = getattr(error, "strerror", None) or error
        notes.append(f"{path.name} could not be read to its end: {reason}.")


def has_spans(path: Path) -> bool:
    with contextlib.suppress(*DAMAGE), unpacked(path) as file:
        return b"resourceSpans" in file.read(_HEAD_BYTES)
    return False


@contextlib.contextmanager
def unpacked(path: Path, *, checked: bool = True) -> Iterator["io.BufferedReader[Any]"]:
    """Open a file that may be packed. Without `checked`, the caller must limit what it reads."""
    # By its content, as a pipe has no name, and the Collector does not add one for packing.
    with path.open("rb") as file:
        magic, packed = file.peek(4), _Counted(file)
        stream: Any
        if magic.startswith(_GZIP):
            stream = gzip.GzipFile(fileobj=packed)
        elif magic.startswith(_ZSTD):
            source: Any = packed
            stream = zstandard.ZstdDecompressor().stream_reader(source, read_across_frames=True)
        else:
            yield file
            return
        yield io.BufferedReader(_Checked(stream, packed, path.name) if checked else stream)


class _Counted(io.RawIOBase):
    """Hands out a packed file in small pieces, and counts their bytes."""

    def __init__(self, file: "io.BufferedReader[Any]") -> None:
        self.bytes_read = 0
        self._file = file

    def read(self, size: int = -1) -> bytes:
        data = self._file.read(size if 0 <= size < _PACKED_READ_BYTES else _PACKED_READ_BYTES)
        self.bytes_read += len(data)
        return data


class _Checked(io.RawIOBase):
    """Reads an unpacking stream, and raises Unreadable as soon as it expands too far."""

    def __init__(self, stream: io.BufferedIOBase, packed: _Counted, name: str) -> None:
        self._stream, self._packed = stream, packed
        self._check = ExpansionCheck(
            EXPANSION,
            f"{name} is refused: it unpacks to far more than real spans do. If you trust it, "
            "unpack it first.",
        )

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        before = self._packed.bytes_read
        data = self._stream.read(len(buffer))
        values = otlp_json.count_values(data.decode("latin-1")) + data.count(b"\n")
        self._check.add(self._packed.bytes_read - before, len(data), values)
        buffer[: len(data)] = data
        return len(data)


def _other_format(head: bytes) -> str | None:
    return next((n for start, n in _OTHER_FORMATS.items() if re.match(start, head, re.S)), None)


class _Reader:
    """Parses the text of one file, and holds about one request of it at a time."""

    def __init__(self, text: IO[str], name: str, notes: list[str]) -> None:
        self._text, self._name, self._notes = text, name, notes
        self._lines = 0
        self._pieces_without_spans = self._characters_without_spans = 0

    def requests(self) -> Requests:
        # Only the beginning of a line, as an array can have a whole file in one.
        while (start := self._text.readline(_HEAD_BYTES)).isspace():
            self._lines += start.endswith("\n")
            self._count(len(start))
        if not start:
            self._notes.append(f"{self._name} is empty.")
        elif _SPREAD.match(start):
            yield from self._from_values(start)
        else:
            yield from self._from_lines(start)

    def _from_lines(self, start: str) -> Requests:
        bad, first_problem = 0, ""
        line = start if start.endswith("\n") else self._next_line(start)
        while line:
            self._lines += 1
            try:
                request = None if line.isspace() else otlp_json.loads(line)
            except ValueError as error:
                bad += 1
                first_problem = first_problem or f"line {self._lines}: {error}"
                self._count(len(line))
                yield from self._salvage(line)
            else:
                self._count(len(line), request)
                if request is not None:
                    yield request
            line = self._next_line()
        if bad:
            self._notes.append(
                f"{self._name}: left out {bad:,} of {self._lines:,} lines as not OTLP JSON in "
                f"UTF-8, one request to a line ({first_problem})."
            )

    def _next_line(self, start: str = "") -> str:
        line = start + self._text.readline(otlp_json.MAX_CHARACTERS + 1 - len(start))
        if len(line) > otlp_json.MAX_CHARACTERS:
            raise Unreadable(
                f"{self._name} is refused: line {self._lines + 1:,} is over "
                f"{otlp_json.MAX_CHARACTERS >> 20} MiB."
            )
        return line

    def _salvage(self, line: str) -> Requests:
        """Yield the whole requests in a torn line, in which a restarted Collector has gone on."""
        pieces = line.split(_REQUEST_START)[1:] if line.rfind(_REQUEST_START) > 0 else ()
        for piece in pieces:
            try:
                request = otlp_json.loads(_REQUEST_START + piece)
            except ValueError:
                self._count(0)
            else:
                self._count(0, request)
                yield request

    def _from_values(self, start: str) -> Requests:
        bad = 0
        for document, source in self._values(start):
            try:
                otlp_json.check_cost(source)
                request = otlp_json.from_document(document)
            except ValueError:
                bad += 1
                self._count(len(source))
            else:
                self._count(len(source), request)
                yield request
        if bad:
            self._notes.append(f"{self._name}: left out {bad:,} of its values as not OTLP spans.")

    def _values(self, text: str) -> Iterator[tuple[Any, str]]:
        """Yield each JSON value with its text, whether or not they stand in an array."""
        decoder, at = json.JSONDecoder(parse_constant=str), 0
        while True:
            gap = _BETWEEN.match(text, at)
            at = gap.end() if gap else at
            try:
                document, end = decoder.raw_decode(text, at)
            except (ValueError, RecursionError) as error:
                line = self._lines + getattr(error, "lineno", 1)
            else:
                yield document, text[at:end]
                at = end
                continue
            # Most often the value only goes on in what has not been read yet.
            self._lines += text.count("\n", 0, at)
            if at == len(text):
                self._count(len(text))
            text, at = text[at:], 0
            if not (more := self._more_of(text, line)):
                break
            text += more
        if text:
            self._notes.append(
                f"{self._name} is not whole JSON at line {line:,}; the rest is left out."
            )

    def _more_of(self, text: str, line: int) -> str:
        """Read as much again as `text`, which is the beginning of a value, within the limits."""
        characters, values, chunks = len(text), otlp_json.count_values(text), []
        while characters <= otlp_json.MAX_CHARACTERS and values <= otlp_json.MAX_VALUES:
            chunks.append(chunk := self._text.read(_CHUNK_CHARACTERS))
            characters += len(chunk)
            values += otlp_json.count_values(chunk)
            if not chunk or characters >= 2 * len(text):
                break
        if not chunks:
            raise Unreadable(
                f"{self._name} is refused: near line {line:,} it is not whole JSON, or a request "
                f"has over {otlp_json.MAX_CHARACTERS >> 20} MiB or {otlp_json.MAX_VALUES:,} values."
            )
        return "".join(chunks)

    def _count(self, characters: int, request: ExportTraceServiceRequest | None = None) -> None:
        """Count a piece of the text, and refuse a file that goes on and on without a span."""
        if request is not None and count_spans(request):
            self._pieces_without_spans = self._characters_without_spans = 0
            return
        self._pieces_without_spans += 1
        self._characters_without_spans += characters
        if self._pieces_without_spans > MAX_PIECES_WITHOUT_SPANS:
            amount = f"{MAX_PIECES_WITHOUT_SPANS:,} lines or values"
        elif self._characters_without_spans > MAX_CHARACTERS_WITHOUT_SPANS:
            amount = f"{MAX_CHARACTERS_WITHOUT_SPANS >> 20} MiB"
        else:
            return
        raise Unreadable(f"{self._name} is refused: it has {amount} in a row without a span.")
