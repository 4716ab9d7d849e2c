"""Sends the alert for a job that is stuck in its start-up, in the words of the report."""

import sys
import threading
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


class StartAlert:
    """One rank cannot tell a stuck job from a slow one, so it reads the journals of all ranks.

    Only the first and the last rank do that, now and then while they stand still.
    """

    def __init__(self) -> None:
        self.to_wandb: Callable[[Alert], None] | None = None
        self.sees_all_ranks = False
        """Whether this disk has the journal of each rank."""
        self.reader: threading.Thread | None = None
        """The thread that has read the journals since the last `check`, if one has."""
        self._next, self._told = Deadline(0), False

    def check(self, note: StartNote, own: Identity, folder: Path, settings: Settings) -> None:
        """Take this rank's newest note. `folder` is the run's."""
        if self.reader is not None:
            self.reader = self.reader if self.reader.is_alive() else None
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
            self._next = Deadline(min(note.idle_s / 4, note.timeout_s))
            self.reader = start_thread("start-alert", partial(self._tell, own, folder, settings))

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
