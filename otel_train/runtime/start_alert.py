"""Sends the alert for a job that is stuck in its start-up, in the words of the report."""

import math
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from otel_train.base.background import Deadline, start_thread
from otel_train.base.guard import contained
from otel_train.base.identity import Identity
from otel_train.base.settings import Settings
from otel_train.sensors.starting import StartNote

if TYPE_CHECKING:
    from otel_train.views.alerts import Alert

READ_S = 10.0
SETTLE_S = 1.0
"""After a read, numpy's new threads spin for a moment, and the post is under way."""


class StartAlert:
    """One rank cannot tell a stuck job from a slow one, so it reads the journals of all ranks.

    Only the first and the last rank do that, now and then while they stand still.
    """

    def __init__(self) -> None:
        self.to_wandb: Callable[[Alert], None] | None = None
        self.sees_all_ranks = False
        """Whether this disk has the journal of each rank."""
        self.is_reading = False
        """While it is, the CPU time and the memory that the process takes say nothing."""
        self._settled, self._next, self._told = Deadline(0), Deadline(0), False

    def check(self, note: StartNote, own: Identity, folder: Path, settings: Settings) -> None:
        """Take this rank's newest note. `folder` is the run's."""
        if self.is_reading:
            self.is_reading = self._settled.left_s > 0
            self._next = Deadline(max(SETTLE_S, min(note.idle_s / 4, note.timeout_s)))
            return
        if self._told or note.idle_s < note.timeout_s / 2 or 0 < own.rank < own.world_size - 1:
            return
        has_wandb = own.rank == 0 and self.to_wandb is not None and "wandb" in sys.modules
        if not (settings.notify_url or has_wandb):
            return
        if not self.sees_all_ranks:
            journals = list(folder.glob(f"{own.launch_id}-rank*"))
            self.sees_all_ranks = len(journals) >= own.world_size
        # Reading needs numpy, whose variables the script may yet set. So that import comes late.
        awaited = own.world_size > 1 and "numpy" in sys.modules
        if note.is_overdue(awaited=awaited) and not self._next.left_s:
            self.is_reading, self._settled = True, Deadline(math.inf)
            start_thread("start-alert", partial(self._read, own, folder, settings))

    def _read(self, own: Identity, folder: Path, settings: Settings) -> None:
        self._tell(own, folder, settings)
        self._settled = Deadline(SETTLE_S)

    @contained("the alert")
    def _tell(self, own: Identity, folder: Path, settings: Settings) -> None:
        from otel_train.export import webhook
        from otel_train.views import snapshot

        if (alert := snapshot.stuck_start(folder, Deadline(READ_S))) is None:
            return
        self._told = True
        if settings.notify_url:
            post = webhook.Post.of(alert, own, folder, settings.run_name)
            webhook.Webhook(settings.notify_url).put(post)
        if own.rank == 0 and self.to_wandb is not None:
            self.to_wandb(alert)
