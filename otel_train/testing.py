"""Capture spans and metrics as plain data, for tests of your own. It needs no pytest.

with otel_train.testing.capture() as captured:
    train()
assert len(captured.named("forward")) == 10
"""

import json
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from typing_extensions import Unpack

from otel_train.base import guard, schema, settings
from otel_train.base.settings import SettingKeywords
from otel_train.runtime import current
from otel_train.store.journal import reader
from otel_train.store.otlp import attributes

Span = dict[str, Any]


class Spans:
    """Spans as dicts, in the order of their starts.

    Each has `name`, `trace_id`, `span_id` and `parent_id` (hex; None for a root), `start_ns`,
    `end_ns`, `duration_s`, `attributes`, `resource`, `status`, `events` and `links`.
    """

    def __init__(self, requests: Iterable[ExportTraceServiceRequest] = ()) -> None:
        self.spans: list[Span] = sorted(
            (span for request in requests for span in _as_dicts(request)),
            key=lambda span: (span["start_ns"], -span["end_ns"]),
        )

    def named(self, name: str, **wanted: Any) -> list[Span]:
        """The spans of that name; `step=3` keeps those whose `train.step` is 3."""
        return [
            span
            for span in self.spans
            if span["name"] == name
            and all(span["attributes"].get(f"train.{k}") == v for k, v in wanted.items())
        ]

    def parent(self, span: Span) -> Span | None:
        return next((each for each in self.spans if each["span_id"] == span["parent_id"]), None)

    def tree(self, without: Iterable[str] = (schema.GC,), *, modules: bool = False) -> list[Any]:
        """The names as nested lists: a name alone, or `(name, children)`.

        Which `modules` of an inspected step have a span depends on their times.
        """
        children: dict[str | None, list[Span]] = {}
        ids, hidden = {span["span_id"] for span in self.spans}, set(without)
        prefixes = () if modules else (schema.MODULE_PREFIX, schema.HOOK_PREFIX)
        for span in self.spans:
            if span["name"] not in hidden and not span["name"].startswith(prefixes):
                parent_id = span["parent_id"] if span["parent_id"] in ids else None
                children.setdefault(parent_id, []).append(span)

        def below(parent_id: str | None) -> list[Any]:
            return [
                (span["name"], below(span["span_id"]))
                if span["span_id"] in children
                else span["name"]
                for span in children.get(parent_id, ())
            ]

        return below(None)


class Captured(Spans):
    """What the runs in a folder have recorded. `capture` fills it when its block ends."""

    def __init__(self) -> None:
        super().__init__()
        self.rows: list[dict[str, Any]] = []
        """The lines of metrics.jsonl."""

    def load(self, directory: Path) -> "Captured":
        """Read all the runs in `directory`, which is what the `dir` setting was."""
        folders = sorted({path.parent for path in directory.glob("*/*/*.journal")})
        frames = (frame for folder in folders for frame in reader.journal_frames(folder, []))
        self.spans = Spans(frame.request() for frame in frames).spans
        files = sorted(directory.glob("*/metrics.jsonl"), key=lambda path: path.stat().st_mtime_ns)
        self.rows = [json.loads(line) for file in files for line in file.read_text().splitlines()]
        return self


@contextmanager
def capture(**arguments: Unpack[SettingKeywords]) -> Iterator[Captured]:
    """Run the block with these settings, in a temporary folder, and send nothing anywhere.

    A run in progress is set aside until the block ends. A fault inside otel_train, which would
    only be logged in training, is raised here.
    """
    given = settings.check(arguments)
    captured, faults = Captured(), list(guard.faults)
    with tempfile.TemporaryDirectory() as temporary:
        folder = given.pop("dir", Path(temporary))
        previous = current.swap()
        current.defaults = {"wandb": False} | given
        current.overrides = {"dir": folder, "endpoint": given.get("endpoint", "none")}
        try:
            yield captured
        finally:
            current.stop()
            current.swap(previous)
            captured.load(folder)
    for fault in guard.faults:
        if not any(fault is earlier for earlier in faults):
            raise AssertionError("a fault inside otel_train was contained") from fault


def _as_dicts(request: ExportTraceServiceRequest) -> Iterator[Span]:
    for group in request.resource_spans:
        resource = attributes.as_dict(group.resource.attributes)
        scopes = (scope for scope in group.scope_spans if scope.scope.name != schema.STEPS_SCOPE)
        for span in (span for scope in scopes for span in scope.spans):
            yield {
                "name": span.name,
                "trace_id": span.trace_id.hex(),
                "span_id": span.span_id.hex(),
                "parent_id": span.parent_span_id.hex() or None,
                "start_ns": span.start_time_unix_nano,
                "end_ns": span.end_time_unix_nano,
                "duration_s": (span.end_time_unix_nano - span.start_time_unix_nano) / 1e9,
                "attributes": attributes.as_dict(span.attributes),
                "resource": resource,
                "status": ("UNSET", "OK", "ERROR")[span.status.code],
                "events": [
                    {"name": event.name, "attributes": attributes.as_dict(event.attributes)}
                    for event in span.events
                ],
                "links": [
                    {"trace_id": link.trace_id.hex(), "span_id": link.span_id.hex()}
                    for link in span.links
                ],
            }
