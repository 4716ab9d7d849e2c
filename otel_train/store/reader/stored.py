"""The input of a reader: the journals and the files of OTLP JSON that some paths hold."""

import contextlib
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from urllib.parse import unquote

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from otel_train.store.journal import last_words, reader
from otel_train.store.journal.limits import Unreadable
from otel_train.store.journal.locations import later_runs
from otel_train.store.journal.segments import Tail
from otel_train.store.otlp import exits, files, otlp_json
from otel_train.store.reader.collect import RankInput

_MOST_NAMES = 5
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")

Requests = Iterator[ExportTraceServiceRequest]


class Input:
    """Journals, files of OTLP JSON, or requests in memory. Each `read` yields what is new."""

    def __init__(
        self,
        name: str,
        journals: Iterable[Path] = (),
        json_files: Iterable[Path] = (),
        requests: Sequence[ExportTraceServiceRequest] = (),
    ) -> None:
        self.name = name
        self.journals: dict[Path, _JournalTail] = {}
        self.files = [_FileTail(path) for path in json_files]
        self.can_grow = not requests and all(each.path.is_file() for each in self.files)
        """False for a pipe, which can be read only once."""
        self._requests, self._unread = requests, iter(requests)
        self._by_owner: dict[tuple[str, int] | None, list[Tail]] = {}
        self._last_words: dict[Path, last_words.LastWords] = {}
        self._notes: list[str] = []
        self._empty = True
        self.add_journals(journals)

    @classmethod
    def at(cls, paths: Sequence[Path], run_id: str | None = None) -> "Input":
        """Each path is a run's folder, a folder above it, a file of OTLP JSON or a folder of such
        files. Only the journals of one run are taken: that of `run_id`, or else the newest."""
        notes: list[str] = []
        folders = {path: reader.folders_below(path) for path in paths}
        runs = reader.by_run(dict.fromkeys(each for found in folders.values() for each in found))
        chosen = run_id if run_id in runs else next(iter(runs), "")
        journals = runs.get(chosen or "", [])
        json_files = [f for path in paths if not folders[path] for f in _json_files(path, notes)]
        for path in (path for path in paths if folders[path] and path.is_dir()):
            _note_beside_journals(path, sorted({*journals} & {*folders[path]}), notes)
        for path in paths if paths[1:] else ():
            if folders[path] and set(journals).isdisjoint(folders[path]):
                notes.append(f"{path} holds nothing of the run {chosen}.")
        if journals and (later := later_runs(journals[0].parent)):
            names = " to ".join(dict.fromkeys(unquote(each.name) for each in (later[0], later[-1])))
            notes.append(
                f"This is the first of {len(later) + 1:,} models with the id {chosen}. The others "
                f"have runs of their own: {names}. `otel-train runs {chosen}` lists them all."
            )
        found = cls(", ".join(map(str, paths)), journals, json_files)
        found._notes = notes
        return found

    @property
    def notes(self) -> list[str]:
        """What has been left out so far, and why."""
        tails: list[Tail | _FileTail] = [*self.journals.values(), *self.files]
        return [*self._notes, *(note for each in tails for note in each.notes)]

    @property
    def was_read_whole(self) -> bool:
        """False after damage or an error of the disk, which the next read may not meet."""
        return all(each.changed_s and not each.had_problem for each in self.journals.values())

    def add_journals(self, folders: Iterable[Path]) -> None:
        for folder in folders:
            if folder not in self.journals:
                self.journals[folder] = _JournalTail(folder)
                self._by_owner.setdefault(reader.owner(folder), []).append(self.journals[folder])

    def read(self, *, heads: bool = False, skipped_launches: Collection[str] = ()) -> Requests:
        """With `heads`, a journal gives only what the verdict needs."""
        journals = (
            self._with_last_words(tail, heads)
            for owner, tails in self._by_owner.items()
            if owner is None or owner[0] not in skipped_launches
            for tail in tails
        )
        parts = chain(journals, (each.requests() for each in self.files), [self._unread])
        for request in chain.from_iterable(parts):
            self._empty = False
            yield request

    def read_again(self) -> Requests:
        """Yield all requests from the beginning, with all their spans. A pipe gives none."""
        json_files = [each.path for each in self.files if self.can_grow]
        return Input(self.name, self.journals, json_files, self._requests).read()

    def check_not_empty(self) -> None:
        if self._empty:
            raise Unreadable(" ".join([f"{self.name} holds no spans.", *self.notes[:3]]))

    def is_torn(self, rank: RankInput) -> bool:
        return any(each.torn for each in self._by_owner.get((rank.launch_id, rank.rank), []))

    def changed_s(self, rank: RankInput) -> float:
        """Return the last change of a file that the rank may write to, by the disk's clock."""
        own, unnamed = (self._by_owner.get(key, []) for key in ((rank.launch_id, rank.rank), None))
        tails: list[Tail | _FileTail] = [*own, *unnamed, *self.files]
        return max((each.changed_s for each in tails), default=0.0)

    def _with_last_words(self, journal: Tail, heads: bool) -> Requests:
        """Yield what is new, and a span if the process has not ended in the ordinary way."""
        # First, so that we get all that the rank has written before them.
        words = last_words.read(folder := journal.folder)
        yield from _requests_of(journal, heads)
        if words and (words.status or words.abrupt) and words != self._last_words.get(folder):
            self._last_words[folder] = words
            if (end := exits.JournalEnd.of(folder)) and not end.explains(words.status):
                yield end.exit_span(words.status, end.time_of(words), words)


def read(path: Path, notes: list[str]) -> Requests:
    """Yield all requests at `path`, and add to `notes` what was left out. Raises Unreadable."""
    source = Input.at([path])
    yield from source.read()
    source.check_not_empty()
    notes += source.notes


def _requests_of(journal: Tail, heads: bool) -> Requests:
    for frame in journal.frames(heads=heads):
        try:
            if frame.payload:
                yield frame.request()
        except DecodeError:
            journal.note(f"{journal.folder.name} has a frame that is not OTLP.")


class _JournalTail(Tail):
    had_problem = False

    def note(self, problem: str) -> None:
        self.had_problem = True
        super().note(problem)


class _FileTail:
    """Reads a file of OTLP JSON, and after that the lines that a Collector has added to it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.notes: list[str] = []
        self.changed_s = 0.0
        self._offset: int | None = None

    def requests(self) -> Requests:
        if self._offset is None:
            self._offset = 0
            # Before the reading, so that no line falls between this call and the next.
            with contextlib.suppress(OSError):
                status = self.path.stat()
                self._offset, self.changed_s = status.st_size, status.st_mtime
            yield from files.read(self.path, self.notes)
            return
        with contextlib.suppress(OSError), self.path.open("rb") as file:
            # A file that has shrunk is a new one: the Collector has moved the old one aside.
            file.seek(self._offset if self._offset <= file.seek(0, os.SEEK_END) else 0)
            while (line := file.readline(otlp_json.MAX_CHARACTERS)).endswith(b"\n"):
                self._offset = file.tell()
                with contextlib.suppress(ValueError):
                    yield otlp_json.loads(line.decode())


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
    """Note the files with spans that are left out. A run's folder has other files of its own."""
    others = [each for each in path.glob("*") if each.is_file() and files.has_spans(each)]
    _note_left_out(others, f"as {path} holds journals; name a file to read it", notes)
    packed = [each for folder in journals for each in folder.glob("*.journal?*")]
    _note_left_out(packed, "as a journal is read only unpacked, under its own name", notes)


def _note_left_out(paths: list[Path], why: str, notes: list[str]) -> None:
    if paths:
        more = f" and {len(paths) - _MOST_NAMES:,} more" if paths[_MOST_NAMES:] else ""
        names = ", ".join(each.name for each in paths[:_MOST_NAMES])
        notes.append(f"Left out {names}{more}, {why}.")
