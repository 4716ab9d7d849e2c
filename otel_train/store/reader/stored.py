"""Finds and reads the spans that a path holds: journals, or OTLP JSON."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from otel_train.store.journal import reader
from otel_train.store.journal.segments import Unreadable
from otel_train.store.otlp import files

_MOST_NAMES = 5
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")


class Input:
    """Some paths, each a run's folder, a folder above it, a file of OTLP JSON or a folder of
    such files. Of the journals it takes those of one run: that of `run_id`, or else the newest."""

    def __init__(self, paths: Sequence[Path], notes: list[str], run_id: str | None = None) -> None:
        self.name = ", ".join(map(str, paths))
        folders = {path: reader.folders_below(path) for path in paths}
        runs = reader.by_run(dict.fromkeys(each for found in folders.values() for each in found))
        chosen = run_id if run_id in runs else next(iter(runs), "")
        self.journals = runs.get(chosen or "", [])
        self.lines = [f for path in paths if not folders[path] for f in _json_files(path, notes)]
        for path in (path for path in paths if folders[path] and path.is_dir()):
            _note_beside_journals(path, sorted({*self.journals} & {*folders[path]}), notes)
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
            _from_journals(self.journals, notes, heads),
            *(files.read(each, notes) for each in self.lines),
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
    entries = sorted(path.iterdir())
    found = [
        each for each in entries if each.is_file() and (_is_json(each) or files.has_spans(each))
    ]
    if not found:
        notes.append(f"{path} has neither journals nor files of OTLP JSON.")
    _note_left_out(sorted({*entries} - {*found}), "as not OTLP JSON", notes)
    return found


def _is_json(path: Path) -> bool:
    return any(suffix.lower() in _JSON_SUFFIXES for suffix in path.suffixes)


def _note_beside_journals(path: Path, journals: list[Path], notes: list[str]) -> None:
    """A run's folder has files of its own, so only those with spans are missed."""
    others = [each for each in path.glob("*") if each.is_file() and files.has_spans(each)]
    _note_left_out(others, f"as {path} holds journals; name a file to read it", notes)
    packed = [each for folder in journals for each in folder.glob("*.journal?*")]
    _note_left_out(packed, "as a journal is read only unpacked, under its own name", notes)


def _note_left_out(paths: list[Path], why: str, notes: list[str]) -> None:
    if paths:
        more = f" and {len(paths) - _MOST_NAMES:,} more" if paths[_MOST_NAMES:] else ""
        names = ", ".join(each.name for each in paths[:_MOST_NAMES])
        notes.append(f"Left out {names}{more}, {why}.")
