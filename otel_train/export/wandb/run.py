"""Finds the live wandb run, and tracks its step and keys without making training wait.

Only wandb's service knows a run's step and keys, and `run.step` waits up to 30 s for it. So we
note the user's calls as they pass, and a background thread asks the service for the rest.
"""

import contextlib
import sys
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from otel_train.base.background import Deadline, start_thread
from otel_train.base.guard import contained
from otel_train.export.metrics.rows import Row
from otel_train.export.wandb.keys import UserKeys

CONFIG_KEY = "otel_train"
MAX_UNCONFIRMED = 32
"""The most rows to write before the service answers again. `log` blocks once its socket is full."""

_POLL_S = 1.0


@dataclass(slots=True)
class PendingRow:
    """Our values in the run's uncommitted step."""

    iteration: int
    keys: set[str]


class TrackedRun:
    """One wandb run, with what we know of it. Get it from `track`."""

    def __init__(self, run: Any) -> None:
        self.run = run
        self.shared = run.settings.mode == "shared"
        """In shared mode wandb has no step to ask for, and none to get wrong."""
        self.step = 0
        """The run's step is at least this."""
        self.advanced = False
        """Whether the step has moved while we tracked the run."""
        self.axis_end = 0
        """How far our x-axis has come."""
        self.queued: list[Row] = []
        """The rows that a run of ours has left for the next one to write."""
        self.pending: PendingRow | None = None
        self.user_logs = self.written = 0
        """The number of the user's calls of `log`, and of ours."""
        self.user_sets_steps = False
        self.user_keys = UserKeys()
        self.knows_keys = False
        """Whether `user_keys` has those from before we tracked the run."""
        self.error: Exception | None = None
        """Why the service cannot be asked."""
        self.may_take_verdict = False
        """Whether the service has answered since we last wrote the verdict."""
        self.sink: object = None
        """The sink of our latest run, which has the last word on the verdict."""
        self._answer: tuple[int, int] | None = None
        """The value of `written` when the service was last asked, and the step that it gave."""
        self._asker: threading.Thread | None = None
        self._next_poll = Deadline(0)
        self._writer: int | None = None
        self._axes: dict[str, str | None] = {}
        self._hidden: set[str] = set()
        # The summary of a run that we wrote to in an earlier launch has our keys too.
        earlier = run.config.get(CONFIG_KEY)
        self._summary_is_users = not isinstance(earlier, dict)
        if isinstance(earlier, dict):
            self.user_keys.add(earlier.get("user_keys", ()))
        # Not `log` and `define_metric`, of which `wandb` and the user already hold bound copies.
        self._send_row, self._send_metric = run._partial_history_callback, run._metric_callback
        run._partial_history_callback, run._metric_callback = self._on_row, self._on_metric

    @property
    def writable(self) -> bool:
        """Whether the service has answered recently enough for `log` not to block."""
        return self._answer is not None and self.written - self._answer[0] < MAX_UNCONFIRMED

    @property
    def needs_answer(self) -> bool:
        if self._answer is None or (self.advanced and not self.knows_keys):
            return True
        return self.written - self._answer[0] >= MAX_UNCONFIRMED // 2

    def log(self, values: dict[str, Any], **options: Any) -> None:
        self.written += 1
        with self._writing():
            self.run.log(values, **options)

    def define(self, name: str, axis: str | None, *, hidden: bool = False) -> None:
        was_hidden = name in self._hidden
        if name not in self._axes or self._axes[name] != axis or hidden != was_hidden:
            self._axes[name] = axis
            (self._hidden.add if hidden else self._hidden.discard)(name)
            options = {"step_sync": False if axis else None, "hidden": hidden or None}
            with self._writing():
                self.run.define_metric(name, axis, overwrite=was_hidden or None, **options)

    def is_hidden(self, name: str) -> bool:
        return name in self._hidden

    def ask_in_background(self) -> None:
        """Ask the service if an answer is needed. Otherwise ask once a second at most, to notice
        the steps of other processes and of TensorBoard."""
        if self._asker is not None and self._asker.is_alive():
            return
        if self.needs_answer or not self._next_poll.left_s:
            self._next_poll = Deadline(_POLL_S)
            # Python 3.12 starts no thread during exit. `ask_now` follows then.
            with contextlib.suppress(RuntimeError):
                self._asker = start_thread("wandb", self._ask_or_note_error)

    def ask_now(self) -> None:
        """Wait for the service. This is for the run's end, where wandb waits for it too."""
        if self._asker is not None:
            self._asker.join()
        self._ask()

    def _ask_or_note_error(self) -> None:
        try:
            self._ask()
        except TimeoutError:
            pass
        except Exception as error:
            self.error = error

    def _ask(self) -> None:
        written, advanced, keys = self.written, self.advanced, []
        if self.shared or not self.knows_keys:
            deadline = Deadline(self.run.settings.summary_timeout)
            keys = self.run.summary.keys()
            if not deadline.left_s:
                # After a timeout wandb returns an empty summary.
                raise TimeoutError
        step = 0 if self.shared else self.run.step
        if self._summary_is_users and not (self.knows_keys or self.written):
            self.user_keys.add(keys)
        # The keys of a step reach the summary only once it is committed.
        self.knows_keys |= advanced or self.shared
        if self._answer is not None and self._answer[0] == self.written and step > self._answer[1]:
            self._advance(step)
        self.step = max(self.step, step)
        self._answer, self.may_take_verdict = (written, step), True

    def _advance(self, step: int) -> None:
        self.step, self.advanced, self.pending = max(self.step, step), True, None

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        self._writer = threading.get_ident()
        try:
            yield
        finally:
            self._writer = None

    def _on_row(
        self, data: Mapping[str, Any], step: int | None = None, commit: bool | None = None
    ) -> None:
        with contained("following wandb"):
            if self._writer != threading.get_ident():
                self.user_logs += 1
                self.user_sets_steps |= step is not None
                self._hand_over(list(data))
            # Before it is sent, or the service's answer and this count could both include it.
            self._count_step(step, commit)
        self._send_row(data, step, commit)

    def _count_step(self, step: int | None, commit: bool | None) -> None:
        if step is None:
            if commit is None or commit:
                self._advance(self.step + 1)
        elif isinstance(step, Integral) and (after := int(step) + bool(commit)) > self.step:
            self._advance(after)

    def _on_metric(self, record: Any) -> None:
        with contained("following wandb"):
            if self._writer != threading.get_ident():
                self._hand_over([record.name, record.glob_name, record.step_metric])
        self._send_metric(record)

    def _hand_over(self, keys: list[str]) -> None:
        """Note the user's keys, and take our axis off any that we have used until now."""
        self.user_keys.add(keys)
        for key in self.user_keys.contested.intersection(keys):
            if self._axes.pop(key, None) is not None:
                with self._writing():
                    self.run.define_metric(key, overwrite=True)


_tracked: list[TrackedRun] = []


def track(run: Any) -> TrackedRun:
    """Return the one tracker of `run`. A wandb run can outlast several runs of ours."""
    _tracked[:] = [each for each in _tracked if is_live(each.run)]
    if (found := next((each for each in _tracked if each.run is run), None)) is None:
        _tracked.append(found := TrackedRun(run))
    return found


def live_run() -> Any:
    """Return `wandb.run`, or else the oldest unfinished run, or None. It never imports wandb."""
    if is_live(run := getattr(sys.modules.get("wandb"), "run", None)):
        return run
    # A run made with `reinit="create_new"` is only in this list.
    setup = getattr(sys.modules.get("wandb.sdk.wandb_setup"), "_singleton", None)
    for run in getattr(setup, "_active_runs", ()):
        if is_live(run):
            return run
    return None


def is_live(run: Any) -> bool:
    return run is not None and not getattr(run, "_is_finished", False) and not run.disabled
