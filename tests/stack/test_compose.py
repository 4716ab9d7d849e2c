"""What can be known about the compose files without a Docker engine."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from collector.native import programs
from tests.stack import compose

pytestmark = pytest.mark.stack

CLUSTER = ("-f", "docker-compose.yml", "-f", "collector/compose.cluster.yml")
SERVERS = ("collector", "jaeger", "prometheus", "grafana")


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


def copy_configuration(services, root):
    """Run the `config` service's command on folders under `root` that stand for its mounts, with
    the modes of a clone made under umask 077. Return the folder of each named volume."""
    service, volumes = services["config"], {}
    for mount in service["volumes"]:
        folder = root / mount["target"].lstrip("/")
        if mount["type"] == "bind":
            assert mount["read_only"]
            shutil.copytree(mount["source"], folder, dirs_exist_ok=True)
            for path in [folder, *folder.rglob("*")]:
                path.chmod(0o700 if path.is_dir() else 0o600)
        else:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            volumes[mount["source"]] = folder
    working_dir = root / service["working_dir"].lstrip("/")
    subprocess.run(service["entrypoint"], cwd=working_dir, umask=0o077, check=True)
    return volumes


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.parametrize("files", [(), CLUSTER], ids=["plain", "cluster"])
def test_the_servers_can_read_a_clone_made_under_umask_077(files, tmp_path):
    stack = services(*files, COLLECTOR_TOKEN="secret")
    assert stack["config"]["user"] == "0:0"
    assert stack.keys() == {*SERVERS, "chown", "config"}
    for name in SERVERS:
        assert {mount["type"] for mount in stack[name]["volumes"]} == {"volume"}
        assert stack[name]["depends_on"]["config"]["condition"] == "service_completed_successfully"
    for folder in copy_configuration(stack, tmp_path).values():
        for path in [folder, *folder.rglob("*")]:
            assert path.stat().st_mode & 0o7 == (0o5 if path.is_dir() else 0o4), path


def test_each_start_renews_what_grafana_reads(tmp_path):
    stack = services()
    for folder in copy_configuration(stack, tmp_path).values():
        (folder / "removed.yaml").touch()
    volumes = copy_configuration(stack, tmp_path)
    mounts = {v["target"]: volumes.get(v["source"]) for v in stack["grafana"]["volumes"]}
    for target, source in {
        "/etc/grafana/provisioning/datasources": "collector/grafana/datasources",
        "/etc/grafana/provisioning/dashboards": "collector/grafana/dashboards",
        "/etc/grafana/dashboards": "dashboards/json",
    }.items():
        assert contents(mounts[target]) == contents(compose.ROOT / source)


@pytest.mark.parametrize("files", [(), CLUSTER], ids=["plain", "cluster"])
def test_grafana_downloads_no_plugin_and_needs_none(files):
    grafana = services(*files, COLLECTOR_TOKEN="secret")["grafana"]
    assert {k: v for k, v in grafana["environment"].items() if "PLUGIN" in k} == {
        "GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES": "false",
        "GF_PLUGINS_PREINSTALL_DISABLED": "true",
        "GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED": "true",
    }
    # From 13.2 on, the Jaeger and Prometheus data sources are plugins.
    assert tuple(map(int, grafana["image"].split(":")[1].split("."))) < (13, 2)


def test_every_configuration_file_that_a_container_names_is_mounted(tmp_path):
    stack, checked = services(*CLUSTER, COLLECTOR_TOKEN="secret"), []
    volumes = copy_configuration(stack, tmp_path)
    for service in stack.values():
        mounts = {v["target"]: volumes.get(v["source"]) for v in service["volumes"]}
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
    assert images["config"] == images["jaeger"]
    assert images["prometheus"] == f"v3.{int(prometheus[1]) - 300}.{prometheus[2]}"
