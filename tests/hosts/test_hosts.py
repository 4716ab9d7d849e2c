"""Multi-node torchrun. Each host has its own name and `dir`, and one has a clock that is wrong."""

import itertools
import json
import re
import signal
import sys
import time
from pathlib import Path

import pytest

from otel_train.cli import main
from otel_train.store.otlp import otlp_json
from otel_train.store.reader import stored
from tests import jobs
from tests.hosts import network
from tests.receiver import eventually

pytestmark = [pytest.mark.hosts, pytest.mark.timeout(300)]

HOSTS = ["alder", "birch", "cedar"]
CLOCKS_AHEAD_S = {"cedar": 3600}
STEP_S = 0.1
TIMEOUT_S = 4


class Cluster:
    def __init__(self, hosts, capsys):
        self.network, self.receiver, self._capsys = hosts, hosts.receiver(), capsys

    def start(self, steps, *, slow="none", elastic=False):
        script = Path(__file__).with_name("train.py")
        for number, host in enumerate(HOSTS):
            options = ["--nnodes=3", f"--node-rank={number}", "--master-addr=alder"]
            if elastic:
                options = ["--nnodes=2:3", "--max-restarts=3", "--rdzv-backend=c10d"]
                options += ["--rdzv-endpoint=alder", "--rdzv-conf=last_call_timeout=10"]
            command = [sys.executable, "-m", "torch.distributed.run", *options, script]
            variables = {
                "CLOCK_AHEAD_S": str(CLOCKS_AHEAD_S.get(host, 0)),
                "PYTHONPATH": str(jobs.ROOT),
                "OTEL_TRAIN_DIR": f"disks/{host}/otel_runs",
                "OTEL_TRAIN_ENDPOINT": self.receiver.url,
                "OTEL_TRAIN_HANG_TIMEOUT": str(TIMEOUT_S),
                "OTEL_TRAIN_LOG_EVERY": "10",
            }
            self.network.start(host, [*command, str(steps), slow], variables)

    def steps(self):
        """What rank 0 has noted of each step: the ranks, the step, and the time."""
        lines = Path("steps").read_text().split("\n")[:-1] if Path("steps").exists() else []
        return [tuple(map(float, line.split())) for line in lines]

    def wait_for_step(self, step):
        def ended():
            return any(each.poll() is not None for each in self.network.processes.values())

        eventually(lambda: len(self.steps()) > step or ended(), 120)
        assert len(self.steps()) > step, self.log()

    def statuses(self, hosts=HOSTS):
        return [self.network.processes[host].wait(150) for host in hosts]

    def log(self, *hosts):
        return "".join(Path(f"{host}.log").read_text() for host in hosts or HOSTS)

    def report(self, *paths):
        assert main(["report", "--json", *(paths or ["disks"])]) == 0
        return json.loads(self._capsys.readouterr().out)

    def collected(self):
        lines = (otlp_json.dumps(request) + "\n" for request in list(self.receiver.requests))
        Path("traces.jsonl").write_text("".join(lines))
        return "traces.jsonl"

    def assert_all_arrived(self, hosts=HOSTS):
        """Every span in those hosts' journals is at the collector, and no journal has a gap."""
        notes = []
        written = ids(r for host in hosts for r in stored.read(Path("disks", host), notes))
        assert (notes, written - ids(self.receiver.requests)) == ([], set())
        assert "internal error" not in self.log()


def ids(requests):
    scopes = (scope for r in requests for group in r.resource_spans for scope in group.scope_spans)
    return {(span.trace_id, span.span_id) for scope in scopes for span in scope.spans}


def rows():
    [path] = Path("disks").glob("*/*/*/metrics.jsonl")
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def cluster(capsys):
    if reason := network.why_not():
        pytest.skip(reason)
    with network.Network(HOSTS) as hosts:
        yield Cluster(hosts.build(), capsys)


def assert_useful(report, steps):
    goodput = report["goodput"]
    assert steps * STEP_S <= goodput["useful_seconds"] < steps * STEP_S * 1.5, goodput
    assert goodput["wall_seconds"] < 300, goodput


def test_a_straggler(cluster):
    cluster.start(60, slow="birch")
    cluster.wait_for_step(15)
    assert cluster.report()["state"] == "running"
    assert cluster.statuses() == [0, 0, 0], cluster.log()

    report = cluster.report()
    named = [(each["rank"], each["host"], each["phase"]) for each in report["stragglers"]]
    assert named == [(1, "birch", "dataloading")]
    assert (report["state"], report["iterations"], report["notes"]) == ("finished", 60, [])
    assert_useful(report, 60)
    assert report["goodput"]["lost_seconds"]["stragglers"] == pytest.approx(6, rel=0.15)
    assert "Rank 1 on birch is slow in dataloading" in cluster.log("alder")
    assert cluster.report(cluster.collected()) == report
    assert cluster.report(*(f"disks/{host}" for host in HOSTS)) == report
    cluster.assert_all_arrived()

    partial = cluster.report("disks/alder", "disks/cedar/otel_runs")
    assert (partial["missing_ranks"], partial["stragglers"]) == ([1], [])
    assert partial["status"] != "healthy"
    assert "nothing of rank 1" in partial["notes"][0]


def test_a_killed_node(cluster):
    cluster.start(1000)
    cluster.wait_for_step(40)
    cluster.network.send("cedar", signal.SIGKILL)
    assert 0 not in cluster.statuses()

    done = len(cluster.steps())
    for report in (cluster.report(), cluster.report(cluster.collected())):
        assert (report["state"], report["status"]) == ("silent", "failure")
        first = report["failures"][0]
        assert (first["rank"], first["host"], first["kind"]) == (2, "cedar", "vanished")
        assert report["verdict"][0] == f"Rank 2 on cedar vanished at about step {first['step']}."
        assert abs(first["step"] - done) <= 1
        assert abs(report["iterations"] - done) <= 1
        assert [each["kind"] for each in report["failures"][1:]] == ["exception"] * 2
        # What it had not written yet is at most two seconds' steps, and the report counts them.
        lost = report["iterations"] - report["ranks"][2]["iterations"]
        assert 0 <= lost <= 2 / STEP_S
        assert not lost or f"lacks its last {lost} step" in first["message"]
        assert_useful(report, done - 1)
    cluster.assert_all_arrived(HOSTS[:2])


def test_a_frozen_store_host(cluster):
    cluster.start(1000)
    cluster.wait_for_step(30)
    cluster.network.send("alder", signal.SIGSTOP)
    for host in HOSTS[1:]:
        eventually(lambda host=host: "store at alder does not answer" in cluster.log(host), 20)
    eventually(lambda: len(cluster.receiver.received().named("hang")) == 2)

    report = eventually(lambda: (each := cluster.report())["state"] == "silent" and each, 60)
    [hang] = report["hangs"]
    assert (report["status"], hang["rank"], hang["host"]) == ("hang", 0, "alder")
    assert (hang["kind"], hang["operation"], report["failures"]) == ("silent", "all_reduce", [])
    assert abs(hang["step"] - len(cluster.steps())) <= 1
    assert_useful(report, len(cluster.steps()) - 1)

    for host in HOSTS[1:]:
        cluster.network.processes[host].terminate()
    cluster.assert_all_arrived(HOSTS[1:])


def test_a_partition_that_heals(cluster):
    cluster.start(80)
    cluster.wait_for_step(30)
    with cluster.network.cut_off("cedar"):
        eventually(lambda: "otel_train: hang:" in cluster.log(), 20)
        time.sleep(1)
    assert cluster.statuses() == [0, 0, 0], cluster.log()

    assert len(re.findall("otel_train: hang: ", cluster.log())) == 1
    assert "hang: Rank 2 on cedar is silent" in cluster.log("alder", "birch")
    report = cluster.report()
    assert [(each["host"], each["ended"]) for each in report["hangs"]] == [("cedar", True)]
    assert (report["state"], report["iterations"], report["stragglers"]) == ("finished", 80, [])
    times = [each[2] for each in cluster.steps()]
    outage_s = max(later - earlier for earlier, later in itertools.pairwise(times))
    assert report["goodput"]["lost_seconds"]["stalls"] == pytest.approx(outage_s, abs=0.5)
    assert_useful(report, 80)
    cluster.assert_all_arrived()


def test_three_nodes_restart_as_two(cluster):
    cluster.start(100, slow="birch", elastic=True)
    cluster.wait_for_step(44)
    cluster.network.send("cedar", signal.SIGKILL)
    assert cluster.statuses(HOSTS[:2]) == [0, 0], cluster.log()

    report, steps = cluster.report(), cluster.steps()
    assert {each[0] for each in steps} == {3, 2}
    assert (report["state"], report["launches"], report["world_size"]) == ("finished", 2, 2)
    assert abs(report["iterations"] - len(steps)) <= 1
    assert report["verdict"][0] == "The run finished, after 1 restart."
    assert (report["failures"][0]["host"], report["failures"][0]["kind"]) == ("cedar", "vanished")
    assert [(each["host"], each["phase"]) for each in report["stragglers"]] == [
        ("birch", "dataloading")
    ]
    assert_useful(report, 100)
    lost = report["goodput"]["lost_seconds"]
    assert lost["repeated_steps"] == pytest.approx((len(steps) - 100) * 2 * STEP_S, abs=0.5)
    apart_s = min(t for ranks, _, t in steps if ranks == 2) - max(t for n, _, t in steps if n == 3)
    assert 0 < lost["downtime"] < apart_s
    assert [row["profiler/ranks_reporting"] for row in rows()][-5:] == [2] * 5
    cluster.assert_all_arrived(HOSTS[:2])
