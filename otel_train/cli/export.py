"""`otel-train export`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import orjson

from otel_train.base.settings import SettingError
from otel_train.store.journal.frames import count_spans
from otel_train.store.journal.segments import Unreadable
from otel_train.store.otlp import otlp_json
from otel_train.store.reader import stored
from otel_train.store.reader.run import read_run
from otel_train.views.timeline import Timeline


def export(path: Path, output: Path, kind: str = "otlp", steps: range | None = None) -> None:
    if steps is not None and kind != "chrome":
        raise SettingError("--steps is for --format chrome")
    notes: list[str] = []
    with _replacing(output) as file:
        spans = _chrome(path, steps, file, notes) if kind == "chrome" else _otlp(path, file, notes)
    for note in notes:
        print(note, file=sys.stderr)
    print(f"Wrote {spans:,} spans to {output}.", file=sys.stderr)


def _otlp(path: Path, file: BinaryIO, notes: list[str]) -> int:
    spans = 0
    for request in stored.read(path, notes):
        file.write(f"{otlp_json.dumps(request)}\n".encode())
        spans += count_spans(request)
    return spans


def _chrome(path: Path, steps: range | None, file: BinaryIO, notes: list[str]) -> int:
    run = read_run(path)
    timeline, separator = Timeline(run, steps), b""
    notes += run.notes
    file.write(b'{"displayTimeUnit":"ms","traceEvents":[\n')
    for event in timeline.events():
        file.write(separator + orjson.dumps(event))
        separator = b",\n"
    file.write(b"\n]}\n")
    if not timeline.spans:
        raise Unreadable(
            "No spans were kept of those steps: see trace_every and detail. Also, a timeline "
            "cannot be made from a pipe."
        )
    return timeline.spans


@contextmanager
def _replacing(output: Path) -> Iterator[BinaryIO]:
    """Replace the file only once the export has succeeded, as it may even be the input."""
    partial = output.with_name(f"{output.name}.partial")
    target = partial if output.is_file() or not output.exists() else output
    try:
        with target.open("wb") as file:
            yield file
        if target is partial:
            partial.replace(output.resolve())
    finally:
        partial.unlink(missing_ok=True)
