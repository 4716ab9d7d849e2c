"""The session ends what is still open, as the run or the program ends, or the process forks."""

from dataclasses import dataclass

from otel_train.base import schema
from otel_train.record.forwards import PausedForward
from otel_train.record.loops import OpenLoops
from otel_train.record.recorder import Recorder
from otel_train.record.records import Failure, Record, TraceWindow, now_ns
from otel_train.record.rules import LoopRules
from otel_train.record.startup import Startup


@dataclass(slots=True, eq=False, repr=False)
class EndingEvents:
    _recorder: Recorder
    _loops: OpenLoops
    _rules: LoopRules
    _paused: PausedForward
    _startup: Startup

    def end_captures(self) -> None:
        """The run ends, so no profiler of ours may go on."""
        while self._loops.captures:
            self._loops.captures.pop().run_ended()

    def end_program(self, error: BaseException | None = None) -> None:
        """The program ends. Without an error, the user's open blocks are left for `interrupt`."""
        stack = self._recorder.stack
        failure = Failure.of(error)
        if failure is not None and not stack:
            # Between two loops that the script has marked itself.
            if failure.is_error and self._startup.preparations and not self._loops.has_failed:
                self.fail_outside(failure)
                self._startup.session.loop_ended(failed=True)
        elif failure is not None or all(record.auto for record in stack):
            for record in stack[:]:
                self._rules.end(record, error)

    def interrupt(self, failure: Failure) -> None:
        """End all that is open, and record no more. Any thread may call this."""
        queue, end_ns = self._recorder.disconnect(), now_ns()
        if failure.exception_type:
            self._rules.blame_abandoned(failure)
        ended, stack = [*self._recorder.held, *self._paused.kept()], self._recorder.stack[::-1]
        if self._loops.validation is not None and (part := self._loops.validation.part) is not None:
            part.end_ns = end_ns
            ended.append(part)
        for record in stack:
            record.end_ns, record.failure, record.end_mark = end_ns, failure, None
            if isinstance(record, TraceWindow):
                record.last = True
            elif isinstance(record.parent, TraceWindow):
                # An undecided iteration may be waiting to open the next window.
                record.parent = self._loops.window
        for record in [*ended, *stack]:
            queue.put(record)

    def fail_outside(self, failure: Failure) -> None:
        """The program dies of this while no record is open. Any thread may call this."""
        record = self._recorder.adopt(Record(), None)
        record.name, record.end_ns, record.failure = schema.FAILURE, record.start_ns, failure
        self._recorder.queue.put(record)

    def forked(self) -> None:
        """This is a forked child, which records nothing more for its parent's run."""
        while self._loops.captures:
            self._loops.captures.pop().forked()
        self._recorder.disconnect()
        self._recorder.stack.clear()
        self._recorder.find_opaque()
