"""Reads a file of OTLP JSON: a request to a line, pretty-printed or in an array; packed or not."""

import contextlib
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import IO, Any

import zstandard
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from otel_train.otlp import otlp_json

MAX_CHARACTERS = 256 << 20
"""Of a line, or of a file whose requests are not on a line each."""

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
    rb"(?!.*resourceSpans).*\"(traceEvents|ph)\"\s*:": "a Chrome trace, as torch.profiler writes",
    rb"\s*\{\s*\"data\"\s*:\s*\[.*\"traceID\"": "in Jaeger's own JSON",
    rb"\s*\[\s*\{[^\[]*\"traceId\"": "in Zipkin's JSON",
    rb"(?!.*resourceSpans)\s*\{\s*\"resource(Metrics|Logs)\"": "OTLP metrics or logs",
    rb"[^{\[]{0,8}[\x00\x0a].{0,16}\x0a.{0,400}(service\.name|telemetry\.sdk)\x12": "OTLP protobuf",
}
_DAMAGE = (OSError, EOFError, zlib.error, zstandard.ZstdError)

Requests = Iterator[ExportTraceServiceRequest]


def read(path: Path, notes: list[str]) -> Requests:
    """Yield its requests, and add to `notes` what had to be left out."""
    try:
        with _unpacked(path) as file:
            if (other := _other_format(file.peek(_HEAD_BYTES)[:_HEAD_BYTES])) is not None:
                notes.append(f"{path.name} is {other}. Give OTLP JSON: plain, or as gzip or zstd.")
            else:
                text = io.TextIOWrapper(file, encoding="utf-8-sig", errors="replace")
                yield from _from_text(text, path.name, notes)
    except _DAMAGE as error:
        reason = getattr(error, "strerror", None) or error
        notes.append(f"{path.name} could not be read to its end: {reason}.")


def has_spans(path: Path) -> bool:
    with contextlib.suppress(*_DAMAGE), _unpacked(path) as file:
        return b"resourceSpans" in file.read(_HEAD_BYTES)
    return False


@contextlib.contextmanager
def _unpacked(path: Path) -> Iterator["io.BufferedReader[Any]"]:
    # By its content, as a pipe has no name, and the Collector does not add one for packing.
    with path.open("rb") as file:
        if (magic := file.peek(4)).startswith(_GZIP):
            yield io.BufferedReader(gzip.GzipFile(fileobj=file))
        elif magic.startswith(_ZSTD):
            stream: Any = zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True)
            yield io.BufferedReader(stream)
        else:
            yield file


def _other_format(head: bytes) -> str | None:
    return next((n for start, n in _OTHER_FORMATS.items() if re.match(start, head, re.S)), None)


def _from_text(text: IO[str], name: str, notes: list[str]) -> Requests:
    lines, blank = iter(lambda: text.readline(MAX_CHARACTERS), ""), 0
    for first in lines:
        if first.isspace():
            blank += 1
        elif _SPREAD.match(first):
            yield from _from_whole(first + text.read(MAX_CHARACTERS), name, notes)
            return
        else:
            yield from _from_lines(chain([first], lines), blank, name, notes)
            return
    notes.append(f"{name} is empty.")


def _from_whole(text: str, name: str, notes: list[str]) -> Requests:
    if len(text) > MAX_CHARACTERS:
        notes.append(
            f"{name} is over {MAX_CHARACTERS >> 20} MB, the limit unless each request is on a line "
            "of its own; `jq -c` writes them so."
        )
        return
    decoder, at, bad = json.JSONDecoder(parse_constant=str), 0, 0
    while (gap := _BETWEEN.match(text, at)) and gap.end() < len(text):
        try:
            document, at = decoder.raw_decode(text, gap.end())
        except (ValueError, RecursionError) as error:
            line = getattr(error, "lineno", 1)
            notes.append(f"{name} is not whole JSON at line {line:,}; the rest is left out.")
            break
        try:
            yield otlp_json.from_document(document)
        except ValueError:
            bad += 1
    if bad:
        notes.append(f"{name}: left out {bad:,} of its values as not OTLP spans.")


def _from_lines(lines: Iterator[str], number: int, name: str, notes: list[str]) -> Requests:
    bad, first_problem = 0, ""
    for line in lines:
        number += 1
        try:
            if not line.isspace():
                yield otlp_json.loads(line)
        except ValueError as error:
            bad += 1
            first_problem = first_problem or f"line {number}: {error}"
            yield from _salvage(line)
    if bad:
        notes.append(
            f"{name}: left out {bad:,} of {number:,} lines as not OTLP JSON in UTF-8, one "
            f"request to a line ({first_problem})."
        )


def _salvage(line: str) -> Requests:
    """A Collector that was killed in mid-line goes on writing in the same line."""
    pieces = line.split(_REQUEST_START)[1:]
    for piece in pieces if line.rfind(_REQUEST_START) > 0 else ():
        with contextlib.suppress(ValueError):
            yield otlp_json.loads(_REQUEST_START + piece)
