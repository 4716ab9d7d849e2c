"""Posts the failure of ranks that could not do it themselves, as after a kill."""

import contextlib
from pathlib import Path

from otel_train.base import settings
from otel_train.base.background import Deadline
from otel_train.base.guard import contained
from otel_train.base.identity import Identity

READ_S = 10.0

_looked_at: set[str] = set()


@contained("the alert")
def tell_of_failure(rank: Identity, folder: Path) -> None:
    """The rank has ended. Post what has stopped its launch, if anything has and nobody has yet."""
    url = None
    with contextlib.suppress(settings.SettingError):
        url = settings.load({}).notify_url
    if url is None or rank.launch_id in _looked_at:
        return
    _looked_at.add(rank.launch_id)
    from otel_train.export import webhook
    from otel_train.views import snapshot

    report = snapshot.read(folder, Deadline(READ_S))
    if report and not snapshot.is_hearsay(report) and (alert := snapshot.ending(report)):
        webhook.post_now(url, webhook.Post.of(alert, rank, folder, report.run.name or ""))
