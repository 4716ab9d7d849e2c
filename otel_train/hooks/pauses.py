"""Hooks for what stops the interpreter: garbage collection."""

import gc
from typing import Any

from otel_train import schema
from otel_train.hooks.finder import Finder
from otel_train.record.records import Record, now_ns

_SHORTEST_NS = 1_000_000


class Collections:
    """Gives a span to each long collection. Whichever thread starts one, it stops them all."""

    def __init__(self, finder: Finder) -> None:
        self._recorder = finder.recorder
        self._start_ns = 0
        gc.callbacks.append(self._on_collection)

    def close(self) -> None:
        gc.callbacks.remove(self._on_collection)

    def _on_collection(self, phase: str, info: dict[str, Any]) -> None:
        if phase == "start":
            self._start_ns = now_ns()
        elif self._start_ns and (end_ns := now_ns()) - self._start_ns >= _SHORTEST_NS:
            for parent in self._recorder.stack[-1:]:
                # It may not have started yet: this can interrupt any line of the recorder.
                if 0 < parent.start_ns <= self._start_ns:
                    record = self._recorder.adopt(Record(), parent)
                    record.name, record.start_ns, record.end_ns = schema.GC, self._start_ns, end_ns
                    self._recorder.publish(record)
