"""Writes rank 0's rows to wandb, from the training thread, as `log` is not thread-safe.

A plain `log` advances wandb's step, after which the user's rows with a lower step are dropped. So
as a guest we never advance it: one uncommitted row rides on each of the user's steps, against an
x-axis of our own, and the rest wait until the run finishes.
"""

import atexit
import json
import os
import sys
from collections import deque
from collections.abc import Callable
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from otel_train import schema
from otel_train.metrics.rows import X_AXIS, Row
from otel_train.metrics.sinks import wandb_charts
from otel_train.metrics.totals import Totals
from otel_train.otlp import endpoint
from otel_train.runtime.guard import pass_on_if_users, warn_once

MAX_QUEUED = 10_000
_NAG_AT = 10
_MAX_PAUSE = 64
# Patterns only where the names are ours alone: a pattern would also move the user's own charts.
_PATTERNS = ("profiler/", "data_stats_", "val/loss_per_dataset/")


class WandbSink:
    def __init__(self, totals: Totals, before_finish: Callable[[], list[Row]]) -> None:
        """`before_finish` brings the rows up to date, and returns those of the open window."""
        self.only: frozenset[str] | None = None
        """If set, the only keys to write."""
        self._totals = totals
        self._drives = self._may_start = totals.settings.wandb is True
        self._before_finish: Callable[[], list[Row]] | None = before_finish
        self._rows: deque[Row] = deque(maxlen=MAX_QUEUED)
        self._run: Any = None
        self._own_run: Any = None
        self._user_logs = False
        self._configured = self._over = False
        """Over: the run has finished or failed, and gets no more rows."""
        self._defined: set[str] = set()
        self._rider: tuple[int, int, set[str]] | None = None
        """The step that our uncommitted row is on, its iteration and its keys."""
        self._pause = self._skips = 0
        self._pid = os.getpid()

    def put(self, row: Row) -> None:
        """Any thread may call this."""
        if self._run is not None or self._may_start or _live_run() is not None:
            self._rows.append(row)
            self._skips = 0

    def pump(self) -> None:
        """Follow the live run, and write what is safe now. Cheap when there is nothing to do."""
        if self._skips:
            self._skips -= 1
        elif self._rows or self._may_start or _live_run() is not self._run:
            self._safely(self._pump)

    def flush(self) -> None:
        self._skips = 0
        self.pump()

    def close(self, *, exiting: bool) -> None:
        """What is still queued in a run of the user's is written when that run finishes."""
        self._before_finish, self._may_start = None, False
        self.flush()
        if self._own_run is not None and self._own_run is self._run and not self._over:
            self._safely(self._own_run.finish)
        elif exiting:
            self._finishing(self._run)

    def _pump(self) -> None:
        if self._may_start:
            self._may_start = False
            if _live_run() is None:
                import wandb

                self._own_run = wandb.init(name=self._totals.settings.run_name)
        if (run := _live_run()) is not self._run:
            self._follow(run)
        if run is None or self._over:
            self._rows.clear()
            return
        if not self._configured and (run_id := self._totals.resource.attributes.get(schema.RUN_ID)):
            self._configured = True
            config = {"run_id": run_id, "traces": self._link(run_id)}
            run.config.update({"otel_train": config}, allow_val_change=True)
        if self._drives or _shared(run):
            self._commit(run)
        elif self._rows:
            self._ride(run)

    def _follow(self, run: Any) -> None:
        self._run, self._rider, self._user_logs = run, None, False
        self._configured = self._over = False
        self._defined.clear()
        if run is None:
            return
        from wandb.sdk.wandb_run import TeardownHook, TeardownStage

        run._teardown_hooks.append(TeardownHook(lambda: self._finishing(run), TeardownStage.EARLY))
        # At exit wandb skips those hooks. Ours is registered after its handler, so runs before it.
        atexit.unregister(self._at_exit)
        atexit.register(self._at_exit)
        url = None if run.offline else run.url
        self._totals.wandb_run = {"id": run.id, "name": run.name, "url": url}
        self._totals.resource.attributes |= {schema.WANDB_RUN_ID: run.id, schema.WANDB_RUN_URL: url}

    def _link(self, run_id: str) -> str:
        if template := self._totals.settings.trace_url:
            return template.replace("{run_id}", quote(run_id, safe=""))
        target = endpoint.resolve(self._totals.settings.endpoint, "metrics")
        host = (urlsplit(target.url).hostname if target else None) or "localhost"
        service = f"{self._totals.resource.attributes[schema.SERVICE_NAME]}/rank-0"
        query = urlencode({"service": service, "tags": json.dumps({schema.RUN_ID: run_id})})
        return f"http://{f'[{host}]' if ':' in host else host}:16686/search?{query}&lookback=2d"

    def _at_exit(self) -> None:
        self._finishing(self._run)

    def _finishing(self, run: Any) -> None:
        if run is not None and run is self._run and not self._over and os.getpid() == self._pid:
            self._safely(lambda: self._finish(run))
            self._over = True

    def _finish(self, run: Any) -> None:
        if self._before_finish is not None:
            self._rows.extend(self._before_finish())
        if not self._over and not getattr(run, "_is_finished", False):
            self._pump()
            resumable = run.settings.resume not in (None, False, "never")
            if resumable and self._user_logs and len(self._rows) >= _NAG_AT:
                # Each would take a step, and wandb would drop as many of a resumed job's rows.
                warn_once("resume", f"{len(self._rows)} rows are only in metrics.jsonl, not wandb")
                self._rows.clear()
            self._commit(run)

    def _ride(self, run: Any) -> None:
        step, wrote = run.step, False
        while self._rows:
            row = self._rows[0]
            if self._rider is None or self._rider[0] != step:
                self._user_logs |= self._rider is not None
                self._rider = (step, row.iteration, set())
            _, iteration, keys = self._rider
            if iteration != row.iteration or not keys.isdisjoint(row.values):
                break
            keys.update(row.values.keys() - {X_AXIS})
            run.log(self._prepare(run, self._rows.popleft()), commit=False)
            wrote = True
        # Asking for the step is a round trip to wandb's service, so ask less and less often.
        self._pause = 0 if wrote else min(2 * self._pause + 1, _MAX_PAUSE)
        self._skips = self._pause if self._rows else 0
        if len(self._rows) >= _NAG_AT:
            warn_once(
                "guest",
                "metrics reach wandb only as often as you log to it, and the rest when the run "
                "finishes. If you log nothing yourself, pass wandb=True to see them live.",
            )

    def _commit(self, run: Any) -> None:
        if not self._rows:
            return
        if _shared(run):
            while self._rows:
                run.log(self._prepare(run, self._rows.popleft()))
            return
        step = run.step
        if self._rider is not None and self._rider[0] == step:
            step += 1
        while self._rows:
            row = self._rows.popleft()
            step = max(step, row.iteration) if self._drives else step
            run.log(self._prepare(run, row), step=step, commit=True)
            step += 1

    def _prepare(self, run: Any, row: Row) -> dict[str, Any]:
        values: dict[str, Any] = {**row.values, **wandb_charts.media(row, sys.modules["wandb"])}
        if self.only is not None:
            values = {k: v for k, v in values.items() if k in self.only or k == X_AXIS}
        for key in row.values.keys() & values.keys():
            name = next((f"{start}*" for start in _PATTERNS if key.startswith(start)), key)
            if name not in self._defined:
                self._defined.add(name)
                axis = {} if name == X_AXIS else {"step_metric": X_AXIS, "step_sync": False}
                run.define_metric(name, **axis)
        return values

    def _safely(self, call: Callable[[], object]) -> None:
        try:
            call()
        except Exception as error:
            pass_on_if_users(error)
            self._over = True
            # Not the error's text, which can hold the API key.
            warn_once("wandb", f"wandb fails ({type(error).__name__}); see metrics.jsonl instead")


def _live_run() -> Any:
    run = getattr(sys.modules.get("wandb"), "run", None)
    return None if run is None or run.disabled or getattr(run, "_is_finished", False) else run


def _shared(run: Any) -> bool:
    """In shared mode wandb has no step to ask for, and none to get wrong."""
    return bool(run.settings.mode == "shared")
