"""The `otel-train` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from otel_train.settings import SettingError

_PATH = "a run's folder, or the folder above it for the newest run"


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    if arguments[:1] == ["run"]:
        # Outside the `try`, and past argparse: the script's arguments and errors are its own.
        from otel_train.runner import run

        return run(arguments[1:])
    options = _parser().parse_args(arguments)
    from otel_train.export.stored import Unreadable

    try:
        return int(options.command(options) or 0)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        return 141
    except (Unreadable, SettingError, OSError) as error:
        print(f"otel-train: {error}", file=sys.stderr)
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="otel-train", description="Trace PyTorch training.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    commands.add_parser(
        "run", help="run a script with tracing: run SCRIPT [ARGS], or run -m MODULE"
    )

    report = commands.add_parser("report", help="say which rank is slow, where, and at what cost")
    report.add_argument("path", type=_path, help=f"{_PATH}; or OTLP JSON lines")
    report.add_argument("--json", action="store_true", help="print JSON")
    report.add_argument("--html", type=_path, metavar="FILE", help="also write a page")
    report.add_argument("--baseline", type=_path, metavar="OTHER", help="compare with another run")
    report.add_argument("--run", metavar="ID", help="the run to take, if PATH holds several")
    report.set_defaults(command=_report)

    push = commands.add_parser("push", help="send a run's journals to a collector")
    push.add_argument("path", type=_path, help=_PATH)
    push.add_argument("--endpoint", metavar="URL", help="default: as in training")
    push.add_argument("--all", action="store_true", help="also what it has acknowledged before")
    push.set_defaults(command=_push)

    export = commands.add_parser("export", help="write a run's spans as OTLP JSON lines")
    export.add_argument("path", type=_path, help=_PATH)
    export.add_argument("-o", "--output", type=_path, metavar="FILE", required=True)
    export.set_defaults(command=_export)

    demo = commands.add_parser("demo", help="train a small model on two ranks, one of them slow")
    demo.add_argument("--dir", type=_path, help="default: otel_runs")
    demo.add_argument("--endpoint", metavar="URL", help="default: as in training")
    demo.set_defaults(command=_demo)
    return parser


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _report(options: argparse.Namespace) -> None:
    from otel_train.report.command import report

    report(
        options.path,
        as_json=options.json,
        html=options.html,
        baseline=options.baseline,
        run_id=options.run,
    )


def _push(options: argparse.Namespace) -> int:
    from rich.console import Console

    from otel_train import settings
    from otel_train.export import endpoint
    from otel_train.export.push import push

    target = endpoint.resolve(settings.load({"endpoint": options.endpoint}).endpoint, "traces")
    if target is None:
        raise SettingError(
            "the endpoint is 'none', so there is nowhere to push to: pass --endpoint"
        )
    with Console(stderr=True).status("Sending") as status:
        result = push(
            options.path,
            target,
            everything=options.all,
            progress=lambda sent: status.update(f"Sent {sent:,} spans"),
        )
    _print_notes(result.notes)
    before = f"; it already had {result.skipped:,}" if result.skipped else ""
    print(f"Sent {result.sent:,} spans to {target}{before}.")
    if result.problem is None:
        return 0
    what = f"{result.refused:,} spans were refused" if result.refused else "gave up"
    print(f"otel-train: {what} ({result.problem}). The journals are unchanged.", file=sys.stderr)
    return 1


def _export(options: argparse.Namespace) -> None:
    from otel_train.export import otlp_json, stored
    from otel_train.export.frames import count_spans

    notes: list[str] = []
    spans, output = 0, options.output
    # A failed export must not cost the file that was there, which may even be the input.
    partial = output.with_name(f"{output.name}.partial")
    target = partial if output.is_file() or not output.exists() else output
    try:
        with target.open("w") as file:
            for request in stored.read(options.path, notes):
                file.write(otlp_json.dumps(request) + "\n")
                spans += count_spans(request)
        if target is partial:
            partial.replace(output.resolve())
    finally:
        partial.unlink(missing_ok=True)
    _print_notes(notes)
    print(f"Wrote {spans:,} spans to {output}.", file=sys.stderr)


def _demo(options: argparse.Namespace) -> None:
    from otel_train.demo import demo

    demo(options.dir, options.endpoint)


def _print_notes(notes: list[str]) -> None:
    for note in notes:
        print(note, file=sys.stderr)
