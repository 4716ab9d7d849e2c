"""Calls a function once a module has been imported, which may be never."""

import sys
from collections.abc import Callable
from typing import Any

import wrapt


def is_imported(name: str) -> bool:
    return name in sys.modules and not _is_running(sys.modules[name])


def after_import(name: str, listener: Callable[[Any], object]) -> None:
    """wrapt alone would hand over a half-made module, such as the one that is importing torch."""
    module: Any = sys.modules.get(name)
    if not _is_running(module):
        wrapt.register_post_import_hook(listener, name)
        return
    plain: Any = type(module.__spec__)

    def set_and_tell(spec: Any, attribute: str, value: Any) -> None:
        plain.__setattr__(spec, attribute, value)
        # Python's import clears this as its last step, also after a failure.
        if attribute == "_initializing" and not value:
            spec.__class__ = plain
            after_import(name, listener)

    module.__spec__.__class__ = type(plain.__name__, (plain,), {"__setattr__": set_and_tell})


def _is_running(module: Any) -> bool:
    return bool(getattr(getattr(module, "__spec__", None), "_initializing", False))
