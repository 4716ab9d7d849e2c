"""Posts alerts to `notify_url`, as the JSON that Slack's and Mattermost's webhooks take.

It uses urllib, because urllib3 logs each request's path, and a webhook's path is its password.
"""

import base64
import contextlib
import html
import http.client
import json
import urllib.request
from collections import deque
from pathlib import Path
from typing import Any, NamedTuple
from urllib.error import HTTPError, URLError
from urllib.parse import quote, unquote, urlsplit

from opentelemetry import context

from otel_train.base.background import Background, Deadline
from otel_train.base.guard import warn_once
from otel_train.base.identity import Identity
from otel_train.base.text import storable
from otel_train.store.journal.locations import ALERTS
from otel_train.views.alerts import Alert, inert

EXIT_S = 2.5
"""The longest that all waits for the receiver take together, at a process's end."""
RETRY_S, MOST_TRIES = 15.0, 20
_TIMEOUT_S = 10.0
_TRY_AGAIN = (429, 502, 503)


class Post(NamedTuple):
    body: bytes
    mark: Path
    """The file that says that some process of the launch has posted this."""

    @classmethod
    def of(cls, alert: Alert, identity: Identity, folder: Path, name: str) -> "Post":
        said = alert.statement
        texts = {"run_id": identity.run_id, "run_name": name, "headline": said.headline}
        texts |= {"evidence": said.evidence, "code": said.code, "advice": said.advice}
        fields: dict[str, Any] = {key: storable(text) for key, text in texts.items()}
        fields |= {"status": said.status, "kind": alert.kind}
        fields |= {"ranks": said.ranks, "steps": said.steps}
        text = html.escape(inert(f"{fields['run_id']}: {alert.text}"), quote=False)
        body = json.dumps({"text": text, "mrkdwn": False, **fields}, default=int)
        return cls(body.encode(), mark_of(folder, identity, alert.subject))


class Webhook:
    """Posts from a thread of its own, so that no caller waits for the receiver or the disk."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._waiting: deque[Post] = deque()
        self._tries = 0
        self._ending: Deadline | None = None
        self._job = Background("alerts", self._work)

    def put(self, post: Post) -> None:
        self._waiting.append(post)
        self._job.wake()

    def flush(self) -> None:
        """Wait for the posts that are under way. Call it only when the run is ending."""
        if self._waiting:
            self._ending = self._ending or Deadline(EXIT_S)
            if not self._job.run(self._ending):
                _warn("no answer")

    def close(self) -> None:
        self.flush()
        self._job.stop()

    def _work(self) -> None:
        while self._waiting:
            # Marked only now: a launcher may kill this process, and then post the alert itself.
            if self._tries or claim(self._waiting[0].mark):
                self._tries += 1
                if _send(self._url, self._waiting[0].body) and self._tries < MOST_TRIES:
                    self._job.period_s = RETRY_S
                    return
            self._tries, self._job.period_s = 0, None
            self._waiting.popleft()


def post_now(url: str, post: Post) -> None:
    try:
        webhook = Webhook(url)
    except RuntimeError:  # Python 3.12 starts no thread during exit.
        if claim(post.mark):
            _send(url, post.body, EXIT_S / 2)
        return
    webhook.put(post)
    webhook.close()


def mark_of(folder: Path, identity: Identity, subject: str) -> Path:
    return folder / ALERTS / quote(f"{identity.launch_id} {subject}".replace(" ", "-"), safe=",")


def claim(mark: Path) -> bool:
    """Make the mark, and return False if it was there. Without a disk, the alert still goes."""
    with contextlib.suppress(OSError):
        mark.parent.mkdir()
    try:
        mark.touch(exist_ok=False)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True


class _NoRedirect(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *args: Any, **kwargs: Any) -> None:
        """A redirect would lose the body, and could hand the login to another host."""


def _send(address: str, body: bytes, timeout_s: float = _TIMEOUT_S) -> bool:
    """Return whether to try again. That is only so if the alert has surely not arrived."""
    # The user's instrumentation of urllib would put the URL into a span.
    quiet = context.attach(context.set_value(context._SUPPRESS_INSTRUMENTATION_KEY, True))
    try:
        url, headers = urlsplit(address), {"Content-Type": "application/json"}
        login, _, host = url.netloc.rpartition("@")
        if login:
            headers["Authorization"] = f"Basic {base64.b64encode(unquote(login).encode()).decode()}"
        request = urllib.request.Request(url._replace(netloc=host).geturl(), body, headers)
        urllib.request.build_opener(_NoRedirect).open(request, timeout=timeout_s).close()
    except HTTPError as error:
        error.close()
        _warn(f"HTTP {error.code}")
        return error.code in _TRY_AGAIN
    except URLError:
        _warn("no connection")
        return True
    except (OSError, ValueError, http.client.HTTPException):
        _warn("no answer")
    finally:
        context.detach(quiet)
    return False


def _warn(reason: str) -> None:
    """Never with an error's text, which can hold the URL."""
    warn_once("webhook", f"notify_url has not taken an alert ({reason})")
