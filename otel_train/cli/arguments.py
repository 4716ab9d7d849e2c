"""Reads the arguments of `otel-train`, and calls the command that they name."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from pathlib import Path

from otel_train.journal.segments import Unreadable
from otel_train.settings import SettingError

_PATH = "a run's folder, or the folder above it for the newest run"


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    if "run" in arguments[:2]:
        from otel_train.cli.run.command import is_run, run

        # Outside the `try`, and past argparse: the script's arguments and errors are its own.
        if is_run(arguments):
            return run(arguments)
    options = vars(_parser().parse_args(arguments))
    # Each command is the function of its name in the module of its name, imported when needed.
    name = options.pop("command")
    command = getattr(importlib.import_module(f"otel_train.cli.{name}"), name)
    try:
        return int(command(*options.pop("paths", ()), **options) or 0)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        return 141
    except (Unreadable, SettingError, OSError) as error:
        print(f"otel-train: {error}", file=sys.stderr)
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="otel-train", description="Trace PyTorch training.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")

    commands.add_parser("run", help="trace a script, a module or any command that trains")

    report = commands.add_parser("report", help="say why a job is slow, stuck or dead")
    report.add_argument(
        "paths",
        nargs="+",
        metavar="PATH",
        type=_path,
        help=f"{_PATH}; or OTLP JSON lines. Give one for each disk.",
    )
    report.add_argument("--json", dest="as_json", action="store_true", help="print JSON")
    report.add_argument("--html", type=_path, metavar="FILE", help="also write a page")
    report.add_argument("--baseline", type=_path, metavar="OTHER", help="compare with another run")
    report.add_argument(
        "--run", dest="run_id", metavar="ID", help="the run to take, if PATH holds several"
    )

    push = commands.add_parser("push", help="send a run's journals to a collector")
    push.add_argument("path", type=_path, help=_PATH)
    push.add_argument("--endpoint", metavar="URL", help="default: as in training")
    push.add_argument(
        "--all", dest="everything", action="store_true", help="also what it already has"
    )

    export = commands.add_parser("export", help="write a run's spans as OTLP JSON lines")
    export.add_argument("path", type=_path, help=_PATH)
    export.add_argument("-o", "--output", type=_path, metavar="FILE", required=True)

    for name, about in (
        ("demo", "train a small model on two ranks, one of them slow"),
        ("doctor", "check on this hardware that the answers are right; also under torchrun"),
    ):
        command = commands.add_parser(name, help=about)
        command.add_argument(
            "--dir", dest="directory", metavar="DIR", type=_path, help="default: otel_runs"
        )
        command.add_argument("--endpoint", metavar="URL", help="default: as in training")
    return parser


def _path(text: str) -> Path:
    return Path(text).expanduser()
