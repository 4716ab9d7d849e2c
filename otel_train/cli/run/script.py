"""Runs a script or a module the way that `python` does."""

import builtins
import importlib.machinery
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable
from types import ModuleType

from otel_train import settings
from otel_train.cli.run.tracer import tracing
from otel_train.runtime import current

_USAGE = """\
usage: otel-train run SCRIPT [ARGS]
       otel-train run -m MODULE [ARGS]

Run a training script with tracing. Settings come from the OTEL_TRAIN_* variables.
With torchrun: torchrun --nproc-per-node 8 -m otel_train run SCRIPT [ARGS]"""

_replaced: list[ModuleType] = []
"""Our own `__main__`, which is still running."""


def run(arguments: list[str]) -> int:
    """The script's exceptions pass through, so that Python ends as it would have without us."""
    arguments = arguments[1:] if arguments[:1] == ["--"] else arguments
    if arguments[:1] in (["-h"], ["--help"]):
        print(_USAGE)
        return 0
    as_module = arguments[:1] == ["-m"]
    target, *rest = (arguments[1:] if as_module else arguments) or ["-"]
    if target.startswith("-"):
        print(_USAGE, file=sys.stderr)
        return 2
    try:
        settings.load({})
        start = _prepare_module(target) if as_module else _prepare_path(target)
    except (settings.SettingError, OSError) as error:
        print(f"otel-train: {error}", file=sys.stderr)
        return 2
    sys.argv[1:] = rest
    with tracing(advise=True):
        start()
    return 0


def _prepare_module(name: str) -> Callable[[], object]:
    _enter("-m", os.getcwd())
    if not os.environ.get(f"{settings.PREFIX}RUN_NAME", "").strip():
        # Its package may import torch, which starts the run, before Python has found the file.
        current.defaults["run_name"] = name.removesuffix(".__main__").rpartition(".")[2]
    return lambda: runpy._run_module_as_main(name)  # type: ignore[attr-defined]


def _prepare_path(path: str) -> Callable[[], object]:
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
