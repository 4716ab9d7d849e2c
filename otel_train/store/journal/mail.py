"""`otel-train profile` and a running rank leave each other small files in its journal's folder.

So only somebody who can write to the run can ask, and no later launch finds an old request.
"""

import contextlib
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from otel_train.base import profiles
from otel_train.base.profiles import Plan

REQUEST, ANSWER = ".request", ".answer"
_MOST_BYTES = 1 << 20


@dataclass(frozen=True, kw_only=True, slots=True)
class Answer:
    """Says how far one rank has come with a request."""

    ranks: list[int]
    """All ranks that are profiled."""
    first_step: int | None = None
    """This is known once the steps have begun."""
    is_stored: bool = False
    problem: str | None = None


def dumps(content: Plan | Answer) -> str:
    return json.dumps(asdict(content))


def plan_of(text: str | bytes) -> Plan:
    """Raises ValueError."""
    try:
        given = json.loads(text)
        return Plan(
            steps=profiles.check_steps(given["steps"]),
            ranks=None if given["ranks"] is None else profiles.check_ranks(given["ranks"]),
            at_update=None if given["at_update"] is None else int(given["at_update"]),
        )
    except (LookupError, TypeError) as error:
        raise ValueError(repr(error)) from None


def write(path: Path, content: Plan | Answer) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(dumps(content))
    # The job may be another user's. The folder's own mode keeps strangers out.
    partial.chmod(0o644)
    partial.replace(path)


def take_requests(folder: Path) -> dict[str, Plan]:
    """Remove the requests from a folder, and return the sound ones by their names."""
    found = {}
    with contextlib.suppress(OSError):
        # Over NFS, a listing shows a new file at once, and a look-up of its name may not.
        for path in [folder / name for name in os.listdir(folder) if name.endswith(REQUEST)]:
            text = _read(path)
            path.unlink()
            with contextlib.suppress(ValueError):
                found[path.stem] = plan_of(text)
    return found


def read_answer(folder: Path, name: str) -> Answer | None:
    with contextlib.suppress(OSError, ValueError, TypeError):
        if name + ANSWER in os.listdir(folder):
            given: dict[str, Any] = json.loads(_read(folder / (name + ANSWER)))
            return Answer(**given)
    return None


def _read(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() and path.stat().st_size < _MOST_BYTES else b""
