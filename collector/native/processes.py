"""The Collector, Jaeger and Prometheus as plain processes, from the containers' configuration."""

import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from collector.native.programs import StackError, program

CONFIG = Path(__file__).resolve().parents[1]
START_TIMEOUT_S = 120
STOP_TIMEOUT_S = 20

PORTS = {
    "OTLP_GRPC_PORT": 4317,
    "OTLP_HTTP_PORT": 4318,
    "COLLECTOR_HEALTH_PORT": 13133,
    "COLLECTOR_METRICS_PORT": 8889,
    "COLLECTOR_TELEMETRY_PORT": 8888,
    "JAEGER_OTLP_PORT": 14317,
    "JAEGER_PORT": 16686,
    "JAEGER_GRPC_PORT": 16685,
    "PROMETHEUS_PORT": 9090,
}
"""The variable that sets each port, and its default."""


@dataclass(kw_only=True)
class Server:
    """One program, which can be stopped and started again on the same ports and data."""

    name: str
    command: Sequence[str | Path]
    folder: Path
    """Holds its data and its log."""
    variables: Mapping[str, str] = field(repr=False)
    ready_url: str
    process: subprocess.Popen[bytes] | None = None

    @property
    def log(self) -> Path:
        return self.folder / f"{self.name}.log"

    def start(self) -> None:
        """Start it, and return when it answers."""
        self.folder.mkdir(parents=True, exist_ok=True)
        # A trainer's OTEL_* variables would redirect these programs' own telemetry.
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("OTEL_")}
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self.command,
                env={**inherited, **self.variables, "STACK_DATA": str(self.folder)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # Ctrl-C must reach us alone, so that we can stop the programs in order.
                start_new_session=True,
            )
        deadline = time.monotonic() + START_TIMEOUT_S
        while not answers(self.ready_url):
            self.check()
            if time.monotonic() > deadline:
                raise StackError(f"{self.name} did not answer in time: see {self.log}")
            time.sleep(0.1)

    def check(self) -> None:
        """Raise, with the end of its log, if it has ended by itself."""
        if self.process is not None and (status := self.process.poll()) is not None:
            tail = "\n".join(self.log.read_text(errors="replace").splitlines()[-5:])
            raise StackError(f"{self.name} ended with status {status}. From {self.log}:\n{tail}")

    def stop(self) -> None:
        if self.process is None:
            return
        self.process.terminate()
        try:
            self.process.wait(STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self.kill()
        self.process = None

    def kill(self) -> None:
        if self.process is not None:
            self.process.kill()
            self.process.wait()
            self.process = None


def collector(
    folder: Path, variables: Mapping[str, str], configs: Sequence[str | Path] = ("collector.yaml",)
) -> Server:
    """Return a Collector with these files, each a path or the name of one in collector/."""
    return Server(
        name="collector",
        command=[program("otelcol-contrib"), *(f"--config={CONFIG / name}" for name in configs)],
        folder=folder,
        variables=variables,
        ready_url=f"http://127.0.0.1:{variables['COLLECTOR_HEALTH_PORT']}/",
    )


def jaeger(folder: Path, variables: Mapping[str, str]) -> Server:
    return Server(
        name="jaeger",
        command=[program("jaeger"), f"--config={CONFIG / 'jaeger.yaml'}"],
        folder=folder,
        variables=variables,
        ready_url=f"http://127.0.0.1:{variables['JAEGER_PORT']}/api/services",
    )


def prometheus(folder: Path, variables: Mapping[str, str]) -> Server:
    """Return a Prometheus, having copied its configuration into `folder` with our targets."""
    shutil.copytree(CONFIG / "prometheus", folder, dirs_exist_ok=True)
    ports = variables["COLLECTOR_METRICS_PORT"], variables["COLLECTOR_TELEMETRY_PORT"]
    targets = [{"targets": [f"127.0.0.1:{port}" for port in ports]}]
    (folder / "targets.yml").write_text(json.dumps(targets))
    address = f"127.0.0.1:{variables['PROMETHEUS_PORT']}"
    return Server(
        name="prometheus",
        command=[
            program("prometheus"),
            f"--config.file={folder / 'prometheus.yml'}",
            f"--storage.tsdb.path={folder / 'data'}",
            f"--web.listen-address={address}",
        ],
        folder=folder,
        variables=variables,
        ready_url=f"http://{address}/-/ready",
    )


def require_free(variable: str, port: str) -> None:
    """Raise unless the port is free: another program's answer would pass for that of ours."""
    try:
        socket.create_server(("127.0.0.1", int(port))).close()
    except (OSError, ValueError, OverflowError) as error:
        raise StackError(f"cannot listen on port {port}; set {variable}: {error}") from None


def answers(url: str) -> bool:
    # Clusters often set http_proxy, and a proxy cannot reach our loopback.
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        opener.open(url, timeout=5).close()
    except OSError:
        return False
    return True
