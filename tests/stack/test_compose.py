"""What can be known about the compose files without a Docker engine."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import yaml

from collector.native import programs
from tests.stack import compose

pytestmark = pytest.mark.stack

CLUSTER = ("-f", "docker-compose.yml", "-f", "collector/compose.cluster.yml")


def config(*files, **variables):
    return subprocess.run(
        [*compose.command(), "--env-file", os.devnull, *files, "config", "--format=json"],
        cwd=compose.ROOT,
        env={"PATH": os.environ["PATH"], "HOME": str(Path.home()), **variables},
        capture_output=True,
        text=True,
    )


def services(*files, **variables):
    done = config(*files, **variables)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


def published(services):
    ports = [port for service in services.values() for port in service.get("ports", [])]
    return sorted((int(port["published"]), port["host_ip"]) for port in ports)


def test_every_port_is_on_loopback():
    assert published(services()) == [
        (port, "127.0.0.1") for port in (3000, 4317, 4318, 9090, 13133, 16686)
    ]


def test_opening_the_pages_does_not_open_the_collector():
    ports = published(services(UI_BIND="0.0.0.0"))
    assert [port for port, host in ports if host != "127.0.0.1"] == [3000, 9090, 16686]


def test_the_cluster_variant_opens_otlp_alone_and_needs_a_token():
    cluster = services(*CLUSTER, COLLECTOR_TOKEN="secret")
    assert [port for port, host in published(cluster) if host != "127.0.0.1"] == [4317, 4318]
    assert len(published(cluster)) == len(published(services()))
    assert "--config=/etc/otel-train/token.yaml" in cluster["collector"]["command"]

    refused = config(*CLUSTER)
    assert refused.returncode != 0
    assert "COLLECTOR_TOKEN" in refused.stderr


def test_every_configuration_file_that_a_container_names_is_mounted():
    checked = []
    for service in services(*CLUSTER, COLLECTOR_TOKEN="secret").values():
        mounts = {v["target"]: Path(v["source"]) for v in service["volumes"] if v["type"] == "bind"}
        assert all(folder.is_dir() for folder in mounts.values())
        for text in [*(service.get("command") or []), *service.get("environment", {}).values()]:
            if "/etc/" in text:
                path = Path(text.rpartition("=")[2])
                assert (mounts[str(path.parent)] / path.name).is_file()
                checked.append(path.name)
    assert sorted(checked) == [
        "collector.yaml",
        "jaeger.yaml",
        "prometheus.yml",
        "run.json",
        "token.yaml",
    ]


def test_the_images_are_the_versions_that_are_built_natively():
    images = {name: service["image"].split(":")[1] for name, service in services().items()}
    collector = yaml.safe_load(programs.MANIFEST.read_text())["dist"]["version"]
    jaeger, prometheus = (
        programs.GO_PACKAGES[name].split("@v")[1].split(".") for name in ("jaeger", "prometheus")
    )
    assert images["collector"] == collector
    # Jaeger released 2.n together with 1.(n + 63); Prometheus 3.n is the module 0.(300 + n).
    assert images["jaeger"] == images["chown"] == f"2.{int(jaeger[1]) - 63}.{jaeger[2]}"
    assert images["prometheus"] == f"v3.{int(prometheus[1]) - 300}.{prometheus[2]}"
