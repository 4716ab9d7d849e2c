"""Works out what the user has asked to run: a script, a module, or any other command."""

import os
import re
import shutil
import sys
from collections.abc import Callable

from otel_train.base import settings
from otel_train.cli.run import launch, script
from otel_train.cli.run.program import run_program
from otel_train.cli.run.tracer import tracing

USAGE = """\
usage: otel-train run SCRIPT [ARGS]
       otel-train run -m MODULE [ARGS]
       otel-train run COMMAND [ARGS]

Trace a training script, and every Python process that it starts. COMMAND may be a launcher:
    otel-train run torchrun --nproc-per-node 8 train.py
Settings come from the OTEL_TRAIN_* variables."""

_LOCAL_RANK = re.compile(r"--local[-_]rank=\d+")


def is_run(arguments: list[str]) -> bool:
    return _without_local_rank(arguments)[:1] == ["run"]


def run(arguments: list[str]) -> int:
    """Run the command in `otel-train`'s whole list of arguments, and return its exit status.

    A script's exceptions pass through, so that Python ends as it would have without us.
    """
    words = _without_local_rank(_without_local_rank(arguments)[1:])
    local_rank = list(filter(_LOCAL_RANK.fullmatch, arguments[: len(arguments) - len(words)]))
    words = words[1:] if words[:1] == ["--"] else words
    if words[:1] in (["-h"], ["--help"]):
        print(USAGE)
        return 0
    if (
        len(words) > 1
        and _is_this_python(words[0])
        and (words[1] == "-m" or words[1].endswith(".py"))
    ):
        words = words[1:]
    as_module = words[:1] == ["-m"]
    target, *rest = (words[1:] if as_module else words) or ["-"]
    if target.startswith("-"):
        print(USAGE, file=sys.stderr)
        return 2
    start: Callable[[], object]
    try:
        settings.load({})
        if as_module:
            start = script.prepare_module(target)
        elif (path := _script(target)) is not None:
            start = script.prepare_path(path)
        else:
            launch.begin()
            return run_program(
                [shutil.which(target) or os.path.abspath(target), *local_rank, *rest]
            )
    except (settings.SettingError, OSError) as error:
        print(f"otel-train: {error}", file=sys.stderr)
        return 2
    sys.argv[1:] = [*local_rank, *rest]
    launch.begin()
    with tracing(advise=True, program=target):
        start()
    return 0


def _without_local_rank(arguments: list[str]) -> list[str]:
    """Some launchers put it right after the program that they start, which is us."""
    return arguments[1:] if arguments and _LOCAL_RANK.fullmatch(arguments[0]) else arguments


def _script(target: str) -> str | None:
    """Return the path that this Python is to run, or None for another program."""
    on_path = shutil.which(target)
    # A project often has a folder with the name of its command.
    if os.path.isdir(target) and (on_path is None or os.path.exists(f"{target}/__main__.py")):
        return target
    if os.path.isfile(target):
        interpreter = _interpreter(target)
        is_program = interpreter or os.access(target, os.X_OK) or target.endswith(".sh")
        is_python = target.endswith((".py", ".pyz", ".zip")) or _is_this_python(interpreter)
        return target if is_python or not is_program else None
    if on_path is None:
        raise FileNotFoundError(f"{target!r} is neither a file nor a command on PATH")
    return on_path if _is_this_python(_interpreter(on_path)) else None


def _interpreter(path: str) -> str:
    with open(path, "rb") as file:
        line = file.readline(1000)
    return os.fsdecode(line[2:]).strip() if line.startswith(b"#!") else ""


def _is_this_python(command: str) -> bool:
    # The Pythons of all virtual environments are links to one file, so the folder counts too.
    path = shutil.which(command.removeprefix("/usr/bin/env ")) if command else None
    if path is None or os.path.dirname(os.path.abspath(path)) != os.path.dirname(sys.executable):
        return False
    return os.path.samefile(path, sys.executable)
