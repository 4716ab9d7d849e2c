"""Spans as comparable values, from a journal, the Collector's files or Jaeger's API."""

import json
import subprocess
import sys
import time
from typing import NamedTuple

from otel_train.store.reader import stored
from tests.stack.stacks import http


class Span(NamedTuple):
    trace: str
    id: str
    parent: str | None
    name: str
    rank: int | None
    step: int | None


def stored_spans(path, *, with_table=True):
    """The spans of a run's folder, or of a folder of the Collector's files."""
    try:
        requests = list(stored.read(path, []))
    except stored.Unreadable:
        return set()
    found = set()
    for resource in (resource for request in requests for resource in request.resource_spans):
        for span in (span for scope in resource.scope_spans for span in scope.spans):
            if span.name == "otel_train.steps" and not with_table:
                continue
            numbers = {pair.key: pair.value.int_value for pair in span.attributes}
            ids = span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex() or None
            found.add(Span(*ids, span.name, numbers.get("train.rank"), numbers.get("train.step")))
    return found


def search(stack, name, rank, tags, operation=None):
    """The traces that Jaeger's search page would list."""
    now_us = int(time.time() * 1e6)
    query = {
        "service": f"{name}/rank-{rank}",
        "operation": operation,
        "tags": json.dumps({key: str(value) for key, value in tags.items()}),
        "start": now_us - 3600 * 10**6,
        "end": now_us,
        "limit": 1000,
    }
    return jaeger_get(stack, "traces", query)


def jaeger_get(stack, path, query=None):
    response = http("GET", f"{stack.url('JAEGER_PORT')}/api/{path}", params=query)
    assert response.status_code == 200, response.text
    return response.json()["data"] or []


def tags(span):
    return {tag["key"]: tag["value"] for tag in span["tags"]}


def jaeger_spans(traces):
    """A sorted list, so that a span which came twice shows."""
    found = []
    for span in (span for trace in traces for span in trace["spans"]):
        parents = [link["spanID"] for link in span["references"] if link["refType"] == "CHILD_OF"]
        ids = span["traceID"].zfill(32), span["spanID"], parents[0] if parents else None
        rank, step = tags(span)["train.rank"], tags(span).get("train.step")
        found.append(Span(*ids, span["operationName"], rank, step))
    return sorted(found)


def whole_in_jaeger(stack, run):
    """Assert that Jaeger has exactly the spans of the job's journals, and return its traces."""
    traces = search(stack, run.name, 0, {"train.run.id": run.run_id})
    recorded = stored_spans(run.runs, with_table=False)
    assert recorded
    assert jaeger_spans(traces) == sorted(recorded)
    return traces


def cli(*arguments):
    command = [sys.executable, "-m", "otel_train", *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
