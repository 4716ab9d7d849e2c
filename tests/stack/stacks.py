"""The stack under test: plain processes, or with STACK=compose the containers."""

import contextlib
import os
import shutil
import socket
import subprocess
import time
import uuid

import requests

from collector.native import processes
from tests.stack import compose

PATIENCE_S = 120


def free_ports():
    """A free port for each of the stack's port variables."""
    names = [*processes.PORTS, "GRAFANA_PORT"]
    # Below the range that the kernel hands out, so that nothing takes one while a program restarts.
    ports = (20000 + uuid.uuid4().int % 12000 for _ in range(1000))
    found = {}
    with contextlib.ExitStack() as held:
        for port in ports:
            with contextlib.suppress(OSError):
                held.enter_context(socket.create_server(("127.0.0.1", port)))
                found[names[len(found)]] = str(port)
            if len(found) == len(names):
                return found
    raise OSError("no free ports")


def eventually(check, patience_s=PATIENCE_S):
    """Return what `check` returns, once it stops failing its assertions."""
    deadline = time.monotonic() + patience_s
    while True:
        try:
            return check()
        except AssertionError:
            if time.monotonic() > deadline:
                raise
        time.sleep(0.3)


def http(method, url, **options):
    with requests.Session() as session:
        session.trust_env = False
        return session.request(method, url, timeout=PATIENCE_S, **options)


class Stack:
    def __init__(self):
        self.variables = free_ports()

    def url(self, port_variable):
        return f"http://127.0.0.1:{self.variables[port_variable]}"


class NativeStack(Stack):
    def __init__(self, folder):
        super().__init__()
        self.servers = {
            make.__name__: make(folder / make.__name__, self.variables)
            for make in (processes.prometheus, processes.jaeger, processes.collector)
        }

    def up(self):
        for server in self.servers.values():
            server.start()

    def down(self):
        for server in reversed(self.servers.values()):
            server.stop()

    def start(self, service):
        if self.servers[service].process is None:
            self.servers[service].start()

    def stop(self, service):
        self.servers[service].stop()

    def kill(self, service):
        self.servers[service].kill()

    def copy_span_files(self, target):
        shutil.copytree(self.servers["collector"].folder / "traces", target)


class ComposeStack(Stack):
    def __init__(self):
        super().__init__()
        self.project = f"otel-train-test-{uuid.uuid4().hex[:8]}"

    def up(self):
        self._compose("up", "--detach", "--quiet-pull")
        for service in ("collector", "jaeger", "prometheus", "grafana"):
            self._wait_for(service)

    def down(self):
        self._compose("logs", "--tail=30")
        self._compose("down", "--volumes")

    def start(self, service):
        self._compose("up", "--detach", "--no-deps", service)
        self._wait_for(service)

    def stop(self, service):
        # Removing the container shows that the data is in the volume.
        self._compose("rm", "--stop", "--force", service)

    def kill(self, service):
        self._compose("kill", service)

    def copy_span_files(self, target):
        self._compose("cp", "collector:/data/traces", target)

    def _wait_for(self, service):
        def ready():
            if service == "collector":
                assert processes.answers(self.url("COLLECTOR_HEALTH_PORT"))
            else:
                assert self._compose("ps", "--format={{.Health}}", service).strip() == "healthy"

        eventually(ready)

    def _compose(self, *arguments):
        done = subprocess.run(
            [*compose.command(), "--project-name", self.project, *arguments],
            cwd=compose.ROOT,
            env={**os.environ, **self.variables, "OTLP_BIND": "127.0.0.1", "UI_BIND": "127.0.0.1"},
            stdout=subprocess.PIPE,
            text=True,
            check=True,
        )
        print(done.stdout)
        return done.stdout
