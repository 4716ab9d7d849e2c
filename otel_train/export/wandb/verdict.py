"""Writes the verdict to a wandb run's summary, and sends the alerts. None of it takes a step."""

import contextlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from otel_train.base.background import Deadline, start_thread
from otel_train.base.guard import contained
from otel_train.base.text import storable
from otel_train.diagnose.findings import FAILURE, HANG, STATUSES, Statement
from otel_train.diagnose.table.modules import Role
from otel_train.export.alerts import Alerts
from otel_train.export.wandb.run import live_run
from otel_train.record.records import Failure
from otel_train.views.alerts import Alert, inert, of_failure, of_found

if TYPE_CHECKING:
    from otel_train.views.summary import RunReport

REPORT_S = 4.0
"""The longest wait for the report at the end."""
MOST_MODULES = 20
_COLUMNS = ["module", "calls", "forward_seconds", "backward_seconds"]


class VerdictWriter:
    def __init__(self, alerts: Alerts, live_modules: Callable[[], list[Role]]) -> None:
        self.halt: Alert | None = None
        """The hang or the failure that has stopped training. It leads the verdict."""
        self._alerts, self._live_modules = alerts, live_modules
        self._written: tuple[object, ...] = ()

    def is_due(self, run: Any) -> bool:
        alerts = self._alerts
        return bool(alerts.for_wandb) or self._written != (run, alerts.verdict, self.halt)

    def write(self, run: Any) -> None:
        """Write the live verdict, and send the alerts that wait."""
        self._written = _, said, halt = run, self._alerts.verdict, self.halt
        if halt is not None:
            said = [halt.statement, *(each for each in said if each.found is not None)]
        self._send(run, said)

    def write_before_training(self, halt: Alert) -> None:
        """Write to the user's run, if there is one. No sink follows it until the first step."""
        if (run := live_run()) is not None:
            self.halt = halt
            start_thread("wandb", contained("the alert")(lambda: self.write(run)))

    def finish(self, run: Any, folder: Path | None, error: BaseException | None) -> None:
        """Write the last verdict, the modules and the page. The run may end amid an `error`."""
        if isinstance(error, KeyboardInterrupt):
            # The user wants out. Also, an import at exit makes Python forget to die of SIGINT.
            said = [self.halt.statement] if self.halt else []
            self._send(run, [*said, Statement(FAILURE, "The job was interrupted.")])
            return
        from otel_train.views import snapshot, verdict

        report, page = _report(folder) if folder else (None, None)
        said = []
        ending = snapshot.ending(report) if report else None
        if self.halt is None or self.halt.kind == HANG:
            self.halt = ending if ending and ending.kind == FAILURE else _alert_of(error)
        # Without a shared disk, only the live diagnosis has seen all ranks.
        if report is not None and (snapshot.is_whole(report) or not self._alerts.verdict):
            last, found = report.endings[0], report.diagnosis.found
            for alert in of_found(found if len(report.endings) == 1 else ()):
                self._alerts.tell(alert)
            self.halt = ending or self.halt
            said = verdict.statements(report) if last.troubled or not self.halt else []
        if self.halt is not None:
            # The webhook hears of it from the rank that has the verdict, or that failed first.
            self._alerts.tell(self.halt, posts=False)
        if said:
            self._send(run, said)
        else:
            self.write(run)
        wandb, media = sys.modules["wandb"], {}
        if roles := (report.costs.roles if report else []) or self._live_modules():
            rows = [[str(e), e.calls, e.forward_s, e.backward_s] for e in roles[:MOST_MODULES]]
            media["otel_train/modules"] = wandb.Table(columns=_COLUMNS, data=rows)
        if page is not None:
            media["otel_train/report"] = wandb.Html(page, inject=False, data_is_not_path=True)
        run.summary.update(media)

    def _send(self, run: Any, said: list[Statement]) -> None:
        if said:
            status = min((each.status for each in said), key=STATUSES.index)
            verdict = storable(" ".join(each.headline for each in said))
            run.summary.update({"otel_train/status": status, "otel_train/verdict": verdict})
        with contextlib.suppress(IndexError):
            while alert := self._alerts.for_wandb.popleft():
                level = "ERROR" if alert.statement.status in (HANG, FAILURE) else "WARN"
                # wandb drops an alert that has the title of a recent one.
                run.alert(f"otel_train: {alert.subject}", inert(alert.text), level)


def _alert_of(error: BaseException | None) -> Alert | None:
    """Rank 0 may only have lost a peer, so these words blame nobody."""
    failure = Failure.of(error)
    if failure is None or not failure.is_error:
        return None
    what = ": ".join(filter(None, (failure.exception_type, failure.message)))
    return of_failure(Statement(FAILURE, "The job failed.", f"Rank 0 ended with {what}"))


def _report(folder: Path) -> "tuple[RunReport | None, str | None]":
    """Return the report and its page, as far as they can be made in time."""
    from otel_train.views import snapshot

    made: dict[str, Any] = {}
    deadline = Deadline(REPORT_S)

    @contained("the report for wandb")
    def make() -> None:
        from otel_train.views.page import page

        if (report := snapshot.read(folder, deadline, all_ranks=True)) is not None:
            made["report"] = report
            with contextlib.suppress(OSError):
                made["page"] = page.render(report, None)

    try:
        # In a thread, as the disk may not answer.
        start_thread("report", make).join(deadline.left_s)
    except RuntimeError:  # Python 3.12 starts no thread during exit.
        make()
    return made.get("report"), made.get("page")
