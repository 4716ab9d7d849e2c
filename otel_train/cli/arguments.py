"""Reads the arguments of `otel-train`, and calls the command that they name."""

import argparse
import contextlib
import importlib
import math
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from otel_train.base import profiles
from otel_train.base.settings import SettingError
from otel_train.sensors.software import own_version
from otel_train.store.journal.locations import locate
from otel_train.store.journal.segments import Unreadable

_PATH = "a run's id or folder, or the folder above it for the newest run (default: otel_runs)"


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
        if "path" in options:
            options["path"] = locate(options["path"])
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
    parser.add_argument("--version", action="version", version=f"otel-train {own_version()}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")

    commands.add_parser("run", help="trace a script, a module or any command that trains")

    report = commands.add_parser("report", help="say why a job is slow, stuck or dead")
    report.add_argument(
        "paths",
        nargs="*",
        metavar="PATH",
        type=_path,
        help=f"{_PATH}; or OTLP JSON, traces of torch.profiler, or torch's hang dumps. "
        "Give one for each disk.",
    )
    report.add_argument("--json", dest="as_json", action="store_true", help="print JSON")
    report.add_argument("--html", type=_path, metavar="FILE", help="also write a page")
    report.add_argument(
        "--baseline",
        type=_path,
        action="append",
        default=[],
        metavar="OTHER",
        help="compare with another run; repeat it with reruns of that one, to measure the noise",
    )
    report.add_argument(
        "--run", dest="run_id", metavar="ID", help="the run to take, if PATH holds several"
    )

    report.add_argument(
        "--fail-on",
        type=_words,
        action="extend",
        default=[],
        metavar="KINDS",
        help="exit with 3 for any of these statuses or kinds of finding, or for `any`",
    )
    report.add_argument(
        "--tolerance",
        type=_percent,
        default=argparse.SUPPRESS,
        metavar="PERCENT",
        help="how much slower than the baseline is no regression yet (default: 5)",
    )

    watch = commands.add_parser("watch", help="follow a running job in the terminal")
    watch.add_argument("path", nargs="?", type=_path, help=_PATH)
    watch.add_argument("--once", action="store_true", help="print the view once, and exit")
    watch.add_argument(
        "--json", dest="as_json", action="store_true", help="print JSON once, and exit"
    )

    profile = commands.add_parser("profile", help="run torch.profiler in a running job")
    profile.add_argument("path", nargs="?", type=_path, help=_PATH)
    profile.add_argument(
        "--steps",
        type=_checked_by(profiles.check_steps),
        default=profiles.STEPS,
        metavar="N",
        help=f"how many steps (default: {profiles.STEPS})",
    )
    profile.add_argument(
        "--ranks",
        type=_checked_by(profiles.check_ranks),
        metavar="LIST",
        help=f"such as 0,4-7 (default: the first {profiles.RANKS})",
    )

    runs = commands.add_parser("runs", help="list the runs in a folder")
    runs.add_argument("path", nargs="?", metavar="DIR", type=_path, help="default: otel_runs")
    runs.add_argument("--json", dest="as_json", action="store_true", help="print JSON")
    runs.add_argument("--hosts", action="store_true", help="rank the hosts that the runs blame")

    push = commands.add_parser("push", help="send a run's journals to a collector")
    push.add_argument("path", nargs="?", type=_path, help=_PATH)
    push.add_argument("--endpoint", metavar="URL", help="default: as in training")
    push.add_argument(
        "--all", dest="everything", action="store_true", help="also what it already has"
    )

    export = commands.add_parser("export", help="write a run's spans as OTLP JSON, or for Perfetto")
    export.add_argument("path", nargs="?", type=_path, help=_PATH)
    export.add_argument("-o", "--output", type=_path, metavar="FILE", required=True)
    export.add_argument(
        "--format",
        dest="kind",
        type=lambda text: text.strip().lower(),
        choices=("otlp", "chrome"),
        default="otlp",
        help="OTLP JSON lines (the default), or a timeline for Perfetto",
    )
    export.add_argument(
        "--steps", type=_steps, metavar="A:B", help="for a timeline: from step A until before B"
    )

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


def _checked_by(check: Callable[[str], object]) -> Callable[[str], object]:
    def parse(text: str) -> object:
        try:
            return check(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{text!r} {error}") from None

    return parse


def _words(text: str) -> list[str]:
    if not (words := text.lower().replace("-", "_").replace(",", " ").split()):
        raise argparse.ArgumentTypeError("name a status, a kind of finding, or `any`")
    return words


def _percent(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (percent := float(text.strip().removesuffix("%"))) < math.inf:
            return percent
    raise argparse.ArgumentTypeError(f"{text!r} is not a percentage, such as 5")


def _steps(text: str) -> range:
    if found := re.fullmatch(r"(\d*)(:?)(\d*)", text.replace(" ", "")):
        first = int(found[1] or 0)
        stop = int(found[3] or sys.maxsize) if found[2] else first + 1
        if text.strip() and first < stop:
            return range(first, stop)
    raise argparse.ArgumentTypeError(f"{text!r} holds no steps; 100:120 is steps 100 to 119")
