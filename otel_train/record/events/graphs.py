"""The hooks report the capture and the replays of CUDA graphs."""

from dataclasses import dataclass

from otel_train.base import schema
from otel_train.record.events.forwards import ForwardEvents
from otel_train.record.events.optimizers import OptimizerEvents
from otel_train.record.events.waits import WaitEvents
from otel_train.record.forwards import PausedForward
from otel_train.record.graphs import GraphContent, Graphs
from otel_train.record.loops import OpenLoops
from otel_train.record.recorder import Recorder
from otel_train.record.records import Record
from otel_train.record.rules import LoopRules
from otel_train.record.startup import Startup


@dataclass(slots=True, eq=False, repr=False)
class GraphEvents:
    _recorder: Recorder
    _loops: OpenLoops
    _rules: LoopRules
    _paused: PausedForward
    _startup: Startup
    _graphs: Graphs
    _forwards: ForwardEvents
    _optimizers: OptimizerEvents
    _waits: WaitEvents

    def begin_capture(self, content: GraphContent) -> Record | None:
        """A CUDA graph is captured, until `end_capture`. That runs nothing, so it is no step."""
        recorder, iteration = self._recorder, self._loops.iteration
        if recorder.inside is None and iteration is not None and iteration.found:
            self._paused.end()
            self._loops.cut(iteration)
        self._graphs.captured = content
        if recorder.innermost(schema.COMPILE):
            return None
        self._loops.ensure_loop()
        return recorder.open(Record(), schema.COMPILE, auto=True)

    def end_capture(self, record: Record | None) -> None:
        self._graphs.captured = None
        if record is not None:
            self._rules.end(record)

    def begin_replay(self, graph: int, content: GraphContent) -> Record | None:
        """A CUDA graph is replayed, which counts for all that was captured in it."""
        if self._recorder.inside is not None or self._recorder.innermost(schema.OPTIMIZER_STEP):
            record = None
        elif content.trains:
            record = self._open_replay(graph, content)
        elif content.steps:
            record = self._optimizers.open_step(graph)
        else:
            record = self._forwards.begin(graph, evaluates=True)
        if content.has_collectives:
            self._waits.hide()
        return record

    def _open_replay(self, graph: int, content: GraphContent) -> Record:
        self._paused.end()
        if (last := self._loops.iteration) is not None and last.found and graph in last.optimizers:
            self._rules.start_next(last)
        self._startup.wake(self._loops.iteration)
        self._rules.before_forward()
        self._rules.decide_training()
        if content.steps:
            self._rules.before_step(graph)
        self._graphs.replayed = content
        record = self._recorder.open(Record(), schema.GRAPH_REPLAY, auto=True)
        if (iteration := self._loops.iteration) is not None:
            iteration.backwards, iteration.unused_batch = iteration.backwards + 1, False
            iteration.stepped = record if content.steps else iteration.stepped
        return record
