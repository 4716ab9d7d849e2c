"""`make stack-native`, as a user runs it."""

import os
import signal
import socket
import subprocess
import sys

import pytest

from collector.native.processes import answers
from tests.stack.compose import ROOT
from tests.stack.stacks import free_ports

pytestmark = pytest.mark.stack


@pytest.fixture
def launch(tmp_path):
    launched = []

    def launch(variables, *arguments):
        process = subprocess.Popen(
            [sys.executable, "-m", "collector.native", "--data", tmp_path, *arguments],
            cwd=ROOT,
            env={**os.environ, **variables},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        launched.append(process)
        return process

    yield launch
    for process in launched:
        process.terminate()
        process.wait()
        process.stdout.close()


def answering(ports):
    paths = {
        "COLLECTOR_HEALTH_PORT": "",
        "JAEGER_PORT": "api/services",
        "PROMETHEUS_PORT": "-/ready",
    }
    return [answers(f"http://127.0.0.1:{ports[name]}/{path}") for name, path in paths.items()]


def test_it_starts_all_three_and_stops_them_however_often_it_is_told_to(launch):
    ports = free_ports()
    process = launch(ports)
    assert any(line.startswith("Ready") for line in process.stdout)
    assert answering(ports) == [True] * 3

    process.send_signal(signal.SIGINT)
    process.send_signal(signal.SIGTERM)

    assert process.wait() == 0
    assert answering(ports) == [False] * 3


def test_a_port_that_is_taken_is_named(launch):
    ports = free_ports()
    with socket.create_server(("127.0.0.1", int(ports["JAEGER_PORT"]))):
        process = launch(ports)
        assert f"port {ports['JAEGER_PORT']}; set JAEGER_PORT" in process.stdout.read()
    assert process.wait() == 1


def test_a_program_that_fails_is_quoted_and_takes_the_others_with_it(launch):
    ports = free_ports()
    variables = {**ports, "OTLP_HOST": "127.0.0.1", "COLLECTOR_TOKEN": ""}
    process = launch(variables, "--config", "collector/token.yaml")

    assert "no bearer token provided" in process.stdout.read()
    assert process.wait() == 1
    assert answering(ports) == [False] * 3
