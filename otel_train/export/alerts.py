"""The one source of a job's alerts: passes each event on once, to wandb and to the webhook."""

import math
from collections import deque
from collections.abc import Callable

from otel_train.diagnose.findings import NONFINITE_LOSS, STRAGGLER, Statement
from otel_train.views.alerts import Alert

MOST_OF_A_KIND = {STRAGGLER: 5, NONFINITE_LOSS: 5}
"""Many slow ranks, or bad batches in each epoch, must not flood a channel."""


class Alerts:
    """Any thread may call this. Nothing in it waits."""

    def __init__(self) -> None:
        self.verdict: list[Statement] = []
        """On rank 0, the statements of the latest live diagnosis."""
        self.for_wandb: deque[Alert] = deque(maxlen=100)
        self.post: Callable[[Alert], None] = lambda alert: None
        """Gives an alert to the webhook."""
        self.told: dict[str, str] = {}
        """The kind of each subject that has had its alert."""

    def tell(self, alert: Alert, *, posts: bool = True) -> None:
        """Pass the alert on if it is new. It goes to the webhook only if this rank `posts` it."""
        if alert.subject in self.told:
            return
        if [*self.told.values()].count(alert.kind) < MOST_OF_A_KIND.get(alert.kind, math.inf):
            self.told[alert.subject] = alert.kind
            self.for_wandb.append(alert)
            if posts:
                self.post(alert)
