"""Finds and reads the spans that a path holds: journals, or OTLP JSON lines."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from otel_train.journal.reader import journal_frames, journals
from otel_train.journal.segments import Unreadable
from otel_train.otlp import otlp_json

_MAX_LINE_CHARACTERS = 256 << 20
_REQUEST_START = '{"resourceSpans"'
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")


def read(
    path: Path, notes: list[str], *, heads: bool = False
) -> Iterator[ExportTraceServiceRequest]:
    """Yield the requests stored at `path`, and add to `notes` what had to be left out.

    `path` is a run's folder, the folder above it (then the newest run), a file of OTLP JSON lines
    or a folder of such files. Raises Unreadable if it holds no spans. With `heads`, a journal
    gives only what the report needs.
    """
    folders = journals(path)
    empty = True
    for request in _from_journals(folders, notes, heads) if folders else _from_json(path, notes):
        empty = False
        yield request
    if empty:
        raise Unreadable(" ".join([f"{path} holds no spans.", *notes[:3]]))


def _from_journals(
    folders: list[Path], notes: list[str], heads: bool
) -> Iterator[ExportTraceServiceRequest]:
    for folder in folders:
        for frame in journal_frames(folder, notes, heads=heads):
            try:
                yield frame.request()
            except DecodeError:
                notes.append(f"{folder.name} has a frame that is not OTLP.")


def _from_json(path: Path, notes: list[str]) -> Iterator[ExportTraceServiceRequest]:
    files = [path]
    if path.is_dir():
        files = sorted(file for file in path.iterdir() if file.suffix.lower() in _JSON_SUFFIXES)
    if not files:
        notes.append("It has neither journals nor files of OTLP JSON lines.")
    for file in files:
        try:
            yield from _from_lines(file, notes)
        except OSError as error:
            notes.append(f"{file.name} could not be read: {error.strerror}.")


def _salvage(line: str) -> Iterator[ExportTraceServiceRequest]:
    """A Collector that was killed in mid-line goes on writing in the same line."""
    pieces = line.split(_REQUEST_START)[1:]
    for piece in pieces if line.rfind(_REQUEST_START) > 0 else ():
        with contextlib.suppress(ValueError):
            yield otlp_json.loads(_REQUEST_START + piece)


def _from_lines(path: Path, notes: list[str]) -> Iterator[ExportTraceServiceRequest]:
    bad, first_problem, number = 0, "", 0
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        while line := file.readline(_MAX_LINE_CHARACTERS):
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
            f"{path.name}: left out {bad:,} of {number:,} lines as not OTLP JSON in UTF-8, one "
            f"request to a line ({first_problem})."
        )
    elif not number:
        notes.append(f"{path.name} is empty.")
