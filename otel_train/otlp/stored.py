"""Finds and reads the spans that a path holds: journals, or OTLP JSON lines."""

import contextlib
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from otel_train.journal import reader
from otel_train.journal.segments import Unreadable
from otel_train.otlp import otlp_json

_MAX_LINE_CHARACTERS = 256 << 20
_REQUEST_START = '{"resourceSpans"'
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")


class Input:
    """Some paths, each a run's folder, a folder above it, a file of OTLP JSON lines or a folder of
    such files. Of the journals it takes those of one run: that of `run_id`, or else the newest."""

    def __init__(self, paths: Sequence[Path], notes: list[str], run_id: str | None = None) -> None:
        self.name = ", ".join(map(str, paths))
        folders = {path: reader.folders_below(path) for path in paths}
        runs = reader.by_run(dict.fromkeys(each for found in folders.values() for each in found))
        chosen = run_id if run_id in runs else next(iter(runs), "")
        self.journals = runs.get(chosen or "", [])
        self.lines = [f for path in paths if not folders[path] for f in _json_files(path, notes)]
        for path in paths if paths[1:] else ():
            if folders[path] and set(self.journals).isdisjoint(folders[path]):
                notes.append(f"{path} holds nothing of the run {chosen}.")

    @property
    def rereadable(self) -> bool:
        """A pipe can be read only once."""
        return all(path.is_file() for path in self.lines)

    def read(self, notes: list[str], *, heads: bool = False) -> Iterator[ExportTraceServiceRequest]:
        """Yield the requests, and add to `notes` what had to be left out. Raises Unreadable if
        there are none. With `heads`, a journal gives only what the report needs."""
        empty = True
        for request in chain(
            _from_journals(self.journals, notes, heads), _from_json(self.lines, notes)
        ):
            empty = False
            yield request
        if empty:
            raise Unreadable(" ".join([f"{self.name} holds no spans.", *notes[:3]]))


def read(path: Path, notes: list[str]) -> Iterator[ExportTraceServiceRequest]:
    yield from Input([path], notes).read(notes)


def _from_journals(
    folders: list[Path], notes: list[str], heads: bool
) -> Iterator[ExportTraceServiceRequest]:
    for folder in folders:
        for frame in reader.journal_frames(folder, notes, heads=heads):
            try:
                yield frame.request()
            except DecodeError:
                notes.append(f"{folder.name} has a frame that is not OTLP.")


def _json_files(path: Path, notes: list[str]) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = sorted(file for file in path.iterdir() if file.suffix.lower() in _JSON_SUFFIXES)
    if not files:
        notes.append(f"{path} has neither journals nor files of OTLP JSON lines.")
    return files


def _from_json(files: list[Path], notes: list[str]) -> Iterator[ExportTraceServiceRequest]:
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
