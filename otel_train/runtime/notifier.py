"""Tells of a hang or a failure, which any rank may be the first to know of, once for the job."""

import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from otel_train.base import schema
from otel_train.base.background import Deadline
from otel_train.base.guard import contained
from otel_train.base.identity import Identity
from otel_train.base.settings import Settings, run_folder
from otel_train.diagnose.findings import FAILURE
from otel_train.export import webhook
from otel_train.export.metrics.summary import RankSummary
from otel_train.export.resource import Resource
from otel_train.runtime.pipeline import MetricsPipeline
from otel_train.runtime.ranks import identity
from otel_train.runtime.ranks.membership import Membership
from otel_train.runtime.start import Start
from otel_train.views.alerts import Alert

READ_S = 2.0
"""The longest that a failed rank reads the run, to learn which rank failed first."""
RELAY_S = 1.0
"""Rank 0 gets this long to pass a failure on to wandb, as the launcher kills it once we exit."""
_STORE_S = 0.5


class Notifier:
    """The rank that knows of an event posts it itself, as rank 0 may be frozen or dead. It also
    relays it to rank 0, which has the wandb run."""

    def __init__(
        self,
        settings: Settings,
        membership: Membership,
        resource: Resource,
        metrics: MetricsPipeline,
        start: Start | None,
    ) -> None:
        self.program_goes_on = False
        """The run ends for a new model, so the program has caught what ended its last loop."""
        self._settings, self._membership, self._resource = settings, membership, resource
        self._metrics, self._exchange = metrics, metrics.exchange
        self._webhook = webhook.Webhook(settings.notify_url) if settings.notify_url else None
        self._announced, self._start = False, start
        metrics.alerts.post = self._post
        if start is not None:
            start.alert.to_wandb = metrics.on_halt

    def tick(self) -> None:
        """Let the other ranks know once that rank 0 has a wandb run."""
        has_run = schema.WANDB_RUN_ID in self._resource.attributes
        if has_run and not self._announced and self._exchange.connected:
            self._announced, key = True, self._key("wandb")
            self._exchange.submit_store_call(lambda store: store.add(key, 1), Deadline(0))

    @contained("the alert")
    def on_hang(self, alert: Alert) -> None:
        # In a start-up, the journals show what the ranks that have not met cannot tell each other.
        start = self._start
        if alert.statement.ranks or start is None or start.over or not start.alert.sees_all_ranks:
            self._tell(alert)

    @contained("the alert")
    def on_failure(self, store_journal: Callable[[Deadline], bool]) -> None:
        """This rank ends badly. `store_journal` gets that onto the disk, within a deadline."""
        # Ctrl-C is no failure. Also, an import at exit makes Python forget to die of SIGINT.
        by_key = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
        if by_key or self.program_goes_on or self._membership.identity is None:
            return
        relays = self._membership.rank > 0 and bool(self._count("wandb", 0))
        if self._webhook is None and not relays:
            return
        from otel_train.views import snapshot

        own, deadline = self._identity(), Deadline(READ_S)
        folder = run_folder(self._settings.dir, own.run_id)
        place = self._count("failed", 1)
        stored = store_journal(deadline)
        if place is not None and place > 1:
            # The launcher would answer our exit by killing the rank that is about to post.
            if deadline.wait_for(lambda: self._count("told", 0) != 0) and self._count("told", 0):
                webhook.claim(webhook.mark_of(folder, own, FAILURE))
            return
        report = snapshot.read(folder, deadline) if stored else None
        if report is None or (place is None and snapshot.is_hearsay(report)):
            return
        if alert := snapshot.ending(report):
            relayed = Deadline(RELAY_S if relays else 0)
            self._tell(alert)
            self.flush()
            self._count("told", 1)
            time.sleep(relayed.left_s)

    def flush(self) -> None:
        """The process is about to exit."""
        if self._webhook is not None:
            self._webhook.flush()

    def close(self) -> None:
        if self._webhook is not None:
            self._webhook.close()

    def _tell(self, alert: Alert) -> None:
        self._post(alert)
        if self._membership.rank == 0:
            self._metrics.on_halt(alert)
        else:
            self._exchange.put(RankSummary(rank=self._membership.rank, alert=alert.pack()))
            self._exchange.wake()

    def _post(self, alert: Alert) -> None:
        if self._webhook is not None:
            own, name = self._identity(), self._resource.attributes[schema.SERVICE_NAME]
            folder = run_folder(self._settings.dir, own.run_id)
            self._webhook.put(webhook.Post.of(alert, own, folder, name))

    def _identity(self) -> Identity:
        if known := self._membership.identity or (self._start and self._start.identity):
            return known
        # The ranks have not met, so the run may have no id yet.
        settings = self._settings
        return replace(identity.propose(settings), run_id=settings.run_id or settings.run_name)

    def _key(self, name: str) -> str:
        return f"{self._identity().launch_id}/alerts/{name}"

    def _count(self, name: str, more: int) -> int | None:
        """Add to one of the job's counters, and return it; None if the store does not answer."""
        key, answers = self._key(name), list[int]()

        def add(store: Any) -> None:
            # Adding 0 would leave a key behind.
            answers.append(store.add(key, more) if more or store.check([key]) else 0)

        self._exchange.submit_store_call(add, Deadline(_STORE_S))
        return answers[0] if answers else None
