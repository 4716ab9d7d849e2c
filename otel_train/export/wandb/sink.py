"""Writes rank 0's rows to wandb, from the training thread, as `log` is not thread-safe.

A plain `log` advances wandb's step, after which the user's rows with a lower step are dropped. So
as a guest we never advance it: one uncommitted row is attached to each of the user's steps,
against an x-axis of our own, and the rest wait until the run finishes.
"""

import atexit
import contextlib
import json
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from otel_train.base import schema
from otel_train.base.background import start_thread
from otel_train.base.guard import pass_on_if_users, warn_once
from otel_train.base.settings import Settings
from otel_train.diagnose.findings import HANG
from otel_train.export.files import FileSink
from otel_train.export.metrics.rows import X_AXIS, Row
from otel_train.export.otlp import endpoint
from otel_train.export.resource import Resource
from otel_train.export.wandb import charts as wandb_charts
from otel_train.export.wandb import keys as wandb_keys
from otel_train.export.wandb.run import (
    CONFIG_KEY,
    PendingRow,
    TrackedRun,
    is_live,
    live_run,
    track,
)
from otel_train.export.wandb.verdict import VerdictWriter
from otel_train.views.alerts import Alert

MAX_QUEUED = 10_000
_LONG_BACKLOG = 10
_HALT_S = 0.5
_INTERRUPTED = 255
"""The exit code that wandb gives a run after Ctrl-C."""


class WandbSink:
    def __init__(
        self,
        settings: Settings,
        resource: Resource,
        files: FileSink,
        verdict: VerdictWriter,
        before_finish: Callable[[], list[Row]],
        *,
        is_later: bool = False,
    ) -> None:
        """`before_finish` brings the rows up to date, and returns those of the open window. A run
        that `is_later` than the process's first model counts its steps from 0 again."""
        self._is_later, self._verdict = is_later, verdict
        self.only: frozenset[str] | None = None
        """If set, the only keys to write, by the names that they have in our files."""
        self._settings, self._resource, self._files = settings, resource, files
        self._owns_steps = self._may_start = settings.wandb is True
        self._before_finish: Callable[[], list[Row]] | None = before_finish
        self._rows: deque[Row] = deque(maxlen=MAX_QUEUED)
        self._tracked: TrackedRun | None = None
        self._own_run: Any = None
        self._ended = False
        """The run has finished or failed, and gets no more rows."""
        self._configured: frozenset[str] | None = None
        """The user's keys as they were when we last wrote the run's config."""
        self._exit_code = 0
        """Not 0 if an exception has ended the loop, and training has not gone on since."""
        self._follows = True
        """Whether we go on to the next wandb run that the user starts."""
        self._shift = self._last_iteration = 0
        """What is added to a row's iteration on wandb's axis, and the last one that was written."""
        self._pid = os.getpid()

    def put(self, row: Row) -> None:
        """Queue a row. Any thread may call this."""
        if self._tracked is not None or self._may_start or live_run() is not None:
            self._rows.append(row)

    def pump(self) -> None:
        """Write what is safe now. Call it after each iteration: it never waits for wandb's
        service, and is cheap when there is nothing to do."""
        self._exit_code, self._verdict.halt = 0, self._failure()
        if self._tracked is not None or self._may_start or live_run() is not None:
            self._safely(self._pump)

    def halt(self, alert: Alert) -> None:
        """Write a hang or a failure now. The training thread may never come back to do it."""
        self._verdict.halt = alert
        if (tracked := self._tracked) is not None and not self._ended and is_live(tracked.run):
            write = partial(self._safely, partial(self._verdict.write, tracked.run))
            # Python 3.12 starts no thread during exit. The run's end follows then.
            with contextlib.suppress(RuntimeError):
                start_thread("wandb", write).join(_HALT_S)

    def _failure(self) -> Alert | None:
        """Training goes on, which ends a hang. Another rank's failure stays."""
        halt = self._verdict.halt
        return None if halt is None or halt.kind == HANG else halt

    def flush(self) -> None:
        """Write what is safe now. At a loop's end, this also notes the exception that ends it."""
        self._exit_code = _exit_code_of(sys.exc_info()[1]) or self._exit_code
        self._safely(self._pump)

    def stay_with_run(self) -> None:
        """Our run is about to end. A wandb run that has begun since is the next one's."""
        self._follows = False

    def close(self, *, exiting: bool) -> None:
        """What is still queued in a run of the user's is written when that run finishes."""
        self._before_finish, self._may_start = None, False
        self.flush()
        if not self._follows and not self._in_own_run():
            self._pass_on()
        elif not threading.main_thread().is_alive():
            self._at_exit()
        elif self._in_own_run() and not self._ended:
            self._finish_own_run()
        elif exiting:
            self._finishing(self._tracked)

    def _pass_on(self) -> None:
        """Leave the user's wandb run, with the rows that still wait, to our next run."""
        atexit.unregister(self._at_exit)
        if (tracked := self._tracked) is not None and self._rows:
            tracked.queued = [_shifted(row, self._shift) for row in self._rows]
            tracked.axis_end = tracked.queued[-1].iteration
        self._tracked = None

    def _at_exit(self) -> None:
        """Python tells exit handlers no exit status. wandb has hooks that learn it, so we leave
        our run for wandb to finish unless we know of a failure."""
        usable = not self._ended
        self._finishing(self._tracked)
        if usable and self._exit_code and self._in_own_run():
            self._finish_own_run()

    def _in_own_run(self) -> bool:
        ours = self._tracked is not None and self._tracked.run is self._own_run
        return ours and os.getpid() == self._pid

    def _finish_own_run(self) -> None:
        # With an exit code of 0, wandb deletes the file that `resume="auto"` needs.
        self._safely(lambda: self._own_run.finish(exit_code=self._exit_code))

    def _pump(self) -> None:
        if self._may_start:
            self._may_start = False
            if live_run() is None:
                import wandb

                self._own_run = wandb.init(name=self._settings.run_name)
        if (run := live_run()) is not (self._tracked and self._tracked.run):
            self._follow(run if self._follows else None)
        if (tracked := self._tracked) is None or self._ended:
            self._rows.clear()
            return
        if tracked.error is not None:
            raise tracked.error
        if self._configured is not tracked.user_keys.contested:
            self._configure(tracked)
        if self._rows:
            self._write(tracked)
        if (due := self._verdict.is_due(tracked.run)) and tracked.may_take_verdict:
            due = tracked.may_take_verdict = False
            self._verdict.write(tracked.run)
        if due or self._rows or tracked.needs_answer:
            tracked.ask_in_background()

    def _follow(self, run: Any) -> None:
        self._tracked, self._configured, self._ended = None, None, False
        if run is None:
            return
        from wandb.sdk.wandb_run import TeardownHook, TeardownStage

        self._tracked = tracked = track(run)
        tracked.sink = self
        # The axis starts anew with each wandb run, and never goes back within one.
        self._shift = tracked.axis_end if self._is_later else 0
        self._shift -= 0 if run.resumed else self._last_iteration
        earlier, tracked.queued = tracked.queued, []
        self._rows.extendleft(_shifted(row, -self._shift) for row in reversed(earlier))
        hook = TeardownHook(lambda: self._finishing(tracked), TeardownStage.EARLY)
        run._teardown_hooks.append(hook)
        # At exit wandb skips those hooks. Ours is registered after its handler, so runs before it.
        atexit.unregister(self._at_exit)
        atexit.register(self._at_exit)
        url = None if run.offline else run.url
        self._files.wandb_run = {"id": run.id, "name": run.name, "url": url}
        self._resource.attributes |= {schema.WANDB_RUN_ID: run.id, schema.WANDB_RUN_URL: url}

    def _configure(self, tracked: TrackedRun) -> None:
        # A later launch takes a run with our config to hold a full list of the user's keys.
        if tracked.writable and (run_id := self._resource.attributes.get(schema.RUN_ID)):
            self._configured = user_keys = tracked.user_keys.contested
            config: dict[str, Any] = {"run_id": run_id}
            if link := self._link(run_id):
                config["traces"] = link
            if user_keys:
                config["user_keys"] = sorted(user_keys)
            tracked.run.config.update({CONFIG_KEY: config}, allow_val_change=True)

    def _link(self, run_id: str) -> str | None:
        if template := self._settings.trace_url:
            return template.replace("{run_id}", quote(run_id, safe=""))
        if (target := endpoint.resolve(self._settings.endpoint, "traces")) is None:
            return None
        host = urlsplit(target.url).hostname or "localhost"
        service = f"{self._resource.attributes[schema.SERVICE_NAME]}/rank-0"
        query = urlencode({"service": service, "tags": json.dumps({schema.RUN_ID: run_id})})
        return f"http://{f'[{host}]' if ':' in host else host}:16686/search?{query}&lookback=2d"

    def _write(self, tracked: TrackedRun) -> None:
        if self._owns_steps or tracked.shared:
            while self._rows and tracked.writable:
                self._commit(tracked)
            return
        if tracked.knows_keys:
            self._attach(tracked)
        if len(self._rows) >= _LONG_BACKLOG:
            warn_once(
                "guest",
                "metrics reach wandb only as often as you log to it, and the rest when the run "
                "finishes. If you log nothing yourself, pass wandb=True to see them live.",
            )

    def _finishing(self, tracked: TrackedRun | None) -> None:
        ours = tracked is self._tracked and os.getpid() == self._pid
        if tracked is not None and ours and not self._ended:
            self._safely(lambda: self._write_the_rest(tracked))
            if not self._ended and tracked.sink is self and is_live(tracked.run):
                self._safely(lambda: self._write_the_verdict(tracked))
            self._ended = True

    def _write_the_verdict(self, tracked: TrackedRun) -> None:
        # An interactive session keeps the last of its errors in `last_value`, too.
        exiting = not (threading.main_thread().is_alive() or hasattr(sys, "ps1"))
        error = sys.exc_info()[1] or (getattr(sys, "last_value", None) if exiting else None)
        folder = self._files.folder if schema.RUN_ID in self._resource.attributes else None
        self._verdict.finish(tracked.run, folder, error)

    def _write_the_rest(self, tracked: TrackedRun) -> None:
        if self._before_finish is not None:
            self._rows.extend(self._before_finish())
        if self._ended or not is_live(tracked.run):
            return
        tracked.ask_now()
        self._configure(tracked)
        if not (self._owns_steps or tracked.shared):
            if self._would_take_users_steps(tracked):
                self._attach_newest(tracked)
                return
            self._attach(tracked)
            if self._rows and tracked.pending is not None:
                tracked.log({}, commit=True)
        while self._rows:
            self._commit(tracked)

    def _would_take_users_steps(self, tracked: TrackedRun) -> bool:
        """Each row that we commit takes a step, and wandb drops a resumed job's row for that step.
        We allow that only for a few rows, where the user logs often and has not set `resume`."""
        if not tracked.user_sets_steps:
            return False
        resumable = tracked.run.settings.resume not in (None, False, "never")
        logs_rarely = tracked.user_logs < tracked.written + len(self._rows)
        return resumable or logs_rarely or len(self._rows) >= _LONG_BACKLOG

    def _attach_newest(self, tracked: TrackedRun) -> None:
        queued = list(self._rows)
        while self._rows and self._rows[0].iteration != queued[-1].iteration:
            self._rows.popleft()
        written = tracked.written
        self._attach(tracked)
        self._rows.clear()
        if left := len(queued) - (tracked.written - written):
            warn_once(
                "resume",
                f"{left} of our rows are only in metrics.jsonl: in wandb they would take steps "
                "that you may need after a resume",
            )

    def _attach(self, tracked: TrackedRun) -> None:
        """Add rows to the uncommitted step for as long as none overwrites another."""
        while self._rows and tracked.writable:
            row = self._rows[0]
            pending = tracked.pending = tracked.pending or PendingRow(row.iteration, set())
            if pending.iteration != row.iteration or not pending.keys.isdisjoint(row.values):
                return
            pending.keys.update(row.values.keys() - {X_AXIS})
            tracked.log(self._prepare(tracked, self._rows.popleft()), commit=False)

    def _commit(self, tracked: TrackedRun) -> None:
        row = self._rows.popleft()
        # Without a step, wandb uses the run's current one, and so never drops the row.
        step = row.iteration + self._shift
        ahead = self._owns_steps and not tracked.shared and step > tracked.step
        tracked.log(self._prepare(tracked, row), step=step if ahead else None, commit=True)

    def _prepare(self, tracked: TrackedRun, row: Row) -> dict[str, Any]:
        """Return the row as it goes to wandb, having put its keys on our x-axis."""
        values: dict[str, Any] = {**row.values, **wandb_charts.media(row, sys.modules["wandb"])}
        if row.iteration + self._shift < 0:
            self._shift = 0  # The user has set the step back.
        self._last_iteration = row.iteration
        values[X_AXIS] = tracked.axis_end = row.iteration + self._shift
        if self.only is not None:
            values = {k: v for k, v in values.items() if k in self.only or k == X_AXIS}
        names = {
            key: key if self._owns_steps else tracked.user_keys.guest_name(key) for key in values
        }
        tracked.define(axis := names[X_AXIS], None)
        for key in row.values.keys() & values.keys() - {X_AXIS}:
            hidden = wandb_charts.is_hidden(key, row)
            by_name = hidden or tracked.is_hidden(key) or not self._owns_steps
            tracked.define(
                names[key] if by_name else wandb_keys.pattern_of(key), axis, hidden=hidden
            )
        return {names[key]: value for key, value in values.items()}

    def _safely(self, call: Callable[[], object]) -> None:
        try:
            call()
        except Exception as error:
            pass_on_if_users(error)
            self._ended = True
            # Not the error's text, which can hold the API key.
            warn_once("wandb", f"wandb fails ({type(error).__name__}); see metrics.jsonl instead")


def _shifted(row: Row, steps: int) -> Row:
    return replace(row, values=row.values | {X_AXIS: row.iteration + steps})


def _exit_code_of(error: BaseException | None) -> int:
    if error is None or isinstance(error, StopIteration | GeneratorExit):
        return 0
    if isinstance(error, SystemExit):
        return error.code if isinstance(error.code, int) else int(error.code is not None)
    return _INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
