"""A capture runs the profiler for the steps of a plan, and marks the steps that it disturbs."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from otel_train.base.guard import pass_on_if_users
from otel_train.base.profiles import Plan
from otel_train.record.steps import StepCount
from otel_train.sensors import profiler

_STEPS_AFTER = 2
"""The export delays the first of these. A rank that runs ahead waits for it in the second."""
_TRIES = 3
_OWN_PROFILER = "the job runs a profiler of its own"


class Capture:
    """Every rank goes through these states in the same steps, whether or not it is profiled.

    waiting --> recording --> settling --> over
       ^------------+ an error, or validation, which can be too long to record

    The training thread calls the methods. Another thread stores the `trace`.
    """

    def __init__(self, plan: Plan, warm_up_steps: int, *, is_profiled: bool) -> None:
        self.plan, self.is_profiled = plan, is_profiled
        self.first_step: int | None = None
        self.trace: Path | None = None
        self.problem: str | None = None
        self.scratch: str | None = None
        """The trace's first folder is on the local disk, as the run's may be slow or stuck."""
        self.disturbs = self.is_over = False
        self._warm_up_steps = warm_up_steps
        self._profiler: profiler.Profiler | None = None
        self._done = self._tries = 0
        self._is_recording = False

    def after_step(self, steps: StepCount) -> None:
        self._done += 1
        with self._trying():
            if self._is_recording and self._done == self.plan.steps:
                self._export()
            elif self._done >= self.plan.steps + _STEPS_AFTER and self.first_step is not None:
                self.disturbs, self.is_over = False, True
            elif self.first_step is None and (self._tries or self._is_due(steps)):
                self._start(steps.next)
            if self._profiler is not None:
                self._profiler.begin_step(steps.next)

    def interrupt(self) -> None:
        """Something other than a step has come, so begin again after the next one."""
        if self._is_recording and self._tries == _TRIES:
            self._give_up("validation, an error or the loop's end came each time. Try fewer steps")
        elif self._is_recording:
            self._is_recording, self.first_step = False, None
            self._stop()

    def loop_ended(self, *, failed: bool) -> None:
        """If the loop has ended well, the steps so far make the profile."""
        if self._is_recording and self._done and not failed:
            self._done = self.plan.steps
            with self._trying():
                self._export()
        self.interrupt()

    def run_ended(self) -> None:
        if self._is_recording or self.first_step is None:
            self._give_up("the run ended first")
        self.disturbs, self.is_over = False, True

    def forked(self) -> None:
        if self._profiler is not None:
            self._profiler.forked()

    def _is_due(self, steps: StepCount) -> bool:
        plan, first_of_launch = self.plan, steps.next - steps.updates
        if plan.at_update is not None and steps.updates > plan.at_update:
            self.problem, self.is_over = "the request came too late. Ask again", True
            return False
        if plan.at_step is not None and not first_of_launch <= plan.at_step <= steps.next:
            return False
        # The timing checks need one usual step.
        return steps.updates > self._warm_up_steps and steps.updates >= (plan.at_update or 0)

    def _start(self, step: int) -> None:
        self._is_recording = self.disturbs = True
        self._done, self._tries, self.first_step = 0, self._tries + 1, step
        if not self.is_profiled or self.problem:
            return
        if profiler.another_runs():
            self.problem = _OWN_PROFILER
        else:
            self._profiler = profiler.Profiler()
            self._profiler.start()

    def _export(self) -> None:
        self._is_recording = False
        if self._profiler is not None:
            # A `TemporaryDirectory` could be removed at exit before the trace is stored.
            self.scratch = tempfile.mkdtemp(prefix="otel_train-profile-")
            self._profiler.export(path := Path(self.scratch, "trace.json"))
            self._stop()
            self.trace = path

    def _give_up(self, problem: str) -> None:
        self._is_recording, self.problem = False, self.problem or problem
        self._stop()

    def _stop(self) -> None:
        running, self._profiler = self._profiler, None
        if running is not None:
            with self._trying():
                running.stop()

    @contextlib.contextmanager
    def _trying(self) -> Iterator[None]:
        """A fault of the profiler ends the profile, and nothing else."""
        if self._profiler is not None and self._profiler.must_give_way:
            self.problem = _OWN_PROFILER
            self._stop()
        try:
            yield
        except BaseException as error:
            self.problem = self.problem or f"the profiler failed with {error!r}"
            self._stop()
            if not isinstance(error, Exception):
                raise
            pass_on_if_users(error)
