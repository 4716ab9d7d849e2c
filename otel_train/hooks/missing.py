"""Keeps the names that we would hook and that the installed torch, or another package, lacks.

This module imports nothing of torch, so it also works when no hook can be imported.
"""

import re

from otel_train.base import schema
from otel_train.base.guard import warn_once
from otel_train.runtime import current

names: set[str] = set()


def note(name: str) -> None:
    """Warn that the hook on `name` is off, and store that with the run, for its verdict."""
    names.add(name)
    warn_once(name, f"cannot hook {name}, which this version lacks; some spans may be missing")
    if current.session is not None:
        current.session.resource.attributes[schema.MISSING_HOOKS] = ", ".join(sorted(names))


def note_failed_import(error: ImportError) -> None:
    """Note a private module or name of torch that cannot be imported."""
    name = re.search(r"cannot import name '(\w+)'", str(error))
    note(f"{error.name}.{name[1]}" if name else str(error.name))
