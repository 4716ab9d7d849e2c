"""`otel-train push`."""

import sys
from pathlib import Path

from rich.console import Console

from otel_train.base import settings
from otel_train.export.otlp.endpoint import resolve
from otel_train.export.otlp.push import push_run


def push(path: Path, endpoint: str | None, everything: bool) -> int:
    target = resolve(settings.load({"endpoint": endpoint}).endpoint, "traces")
    if target is None:
        raise settings.SettingError(
            "the endpoint is 'none', so there is nowhere to push to: pass --endpoint"
        )
    with Console(stderr=True).status("Sending") as status:

        def show(sent: int) -> None:
            status.update(f"Sent {sent:,} spans")

        result = push_run(path, target, everything=everything, progress=show)
    for note in result.notes:
        print(note, file=sys.stderr)
    before = f"; it already had {result.skipped:,}" if result.skipped else ""
    print(f"Sent {result.sent:,} spans to {target}{before}.")
    if result.problem is None:
        return 0
    what = f"{result.refused:,} spans were refused" if result.refused else "gave up"
    print(f"otel-train: {what} ({result.problem}). The journals are unchanged.", file=sys.stderr)
    return 1
