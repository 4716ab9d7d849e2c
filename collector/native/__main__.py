"""Run the Collector, Jaeger and Prometheus on loopback, without Docker, until interrupted."""

import argparse
import os
import signal
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from collector.native import processes
from collector.native.programs import GO_PACKAGES, StackError, program

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def serve(data: Path, additions: list[Path]) -> None:
    ports = {name: os.environ.get(name) or str(port) for name, port in processes.PORTS.items()}
    for name, port in ports.items():
        processes.require_free(name, port)
    servers = [
        processes.prometheus(data / "prometheus", ports),
        processes.jaeger(data / "jaeger", ports),
        # Last to start and so first to stop, while Jaeger can still take what it holds.
        processes.collector(data / "collector", ports, ["collector.yaml", *additions]),
    ]
    with ExitStack() as running:
        for server in servers:
            running.callback(server.stop)
            server.start()
        print(
            f"OTLP        port {ports['OTLP_HTTP_PORT']} (HTTP), {ports['OTLP_GRPC_PORT']} (gRPC)\n"
            f"Jaeger      http://127.0.0.1:{ports['JAEGER_PORT']}\n"
            f"Prometheus  http://127.0.0.1:{ports['PROMETHEUS_PORT']}\n"
            f"Span files  {data / 'collector' / 'traces'}\n"
            "Ready. Ctrl-C stops the stack.",
            flush=True,
        )
        while True:
            for server in servers:
                server.check()
            time.sleep(1)


def leave(*_: object) -> None:
    # A second signal, as make passes on, must not cut the stopping short and leave programs behind.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    sys.exit(0)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m collector.native", description=__doc__)
    parser.add_argument(
        "--data", type=Path, default=Path("build/stack"), help="for data and logs (%(default)s)"
    )
    parser.add_argument(
        "--config",
        type=Path,
        action="append",
        default=[],
        help="a file to add to the Collector's configuration, such as collector/token.yaml",
    )
    parser.add_argument("--build", action="store_true", help="only get the programs, and list them")
    arguments = parser.parse_args()
    try:
        if arguments.build:
            for name in ("otelcol-contrib", *GO_PACKAGES):
                print(program(name), flush=True)
            return
        for number in STOP_SIGNALS:
            # Under nohup, a hang-up stays ignored.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, leave)
        serve(arguments.data.resolve(), [path.resolve() for path in arguments.config])
    except StackError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
