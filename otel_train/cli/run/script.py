"""Runs a script or a module the way that `python` does."""

import builtins
import importlib.machinery
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable
from types import ModuleType

from otel_train.base import settings
from otel_train.runtime import current

_replaced: list[ModuleType] = []
"""Our own `__main__`, which is still running."""


def prepare_module(name: str) -> Callable[[], object]:
    _enter("-m", os.getcwd())
    # Its package may import torch, which starts the run, before Python has found the file.
    name_after_module(name)
    return lambda: runpy._run_module_as_main(name)  # type: ignore[attr-defined]


def name_after_module(name: str) -> None:
    if not os.environ.get(f"{settings.PREFIX}RUN_NAME", "").strip():
        current.defaults["run_name"] = name.removesuffix(".__main__").rpartition(".")[2]


def prepare_path(path: str) -> Callable[[], object]:
    absolute = os.path.join(os.getcwd(), path)
    if os.path.exists(path) and pkgutil.get_importer(absolute) is not None:
        # A folder or a zip file.
        _enter(path, absolute)
        return lambda: runpy._run_module_as_main("__main__", False)  # type: ignore[attr-defined]
    with open(path, "rb") as file:
        source = file.read()
    main = _enter(path, os.path.dirname(os.path.realpath(path)))
    main.__loader__ = importlib.machinery.SourceFileLoader("__main__", absolute)
    vars(main).update(__file__=absolute, __cached__=None)
    return lambda: exec(compile(source, absolute, "exec", dont_inherit=True), vars(main))


def _enter(program: str, folder: str) -> ModuleType:
    sys.argv[0] = program
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = folder
    _replaced.append(sys.modules["__main__"])
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    return main
