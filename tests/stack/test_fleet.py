"""The Fleet dashboard's own queries, against three live jobs with a host for each rank."""

import time
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import pytest

from tests.stack import scenarios
from tests.stack.grafana import BOARDS, FLEET, PANELS, choices, fill, prometheus, shown
from tests.stack.stacks import eventually

pytestmark = [pytest.mark.stack, pytest.mark.timeout(600)]

NAME, SLOW_ID, STUCK_ID, ALIKE_ID = 'a "b" \\', 'x\\"} or up{a="&c#', "stuck one", "all`stuck"


@pytest.fixture(scope="module")
def fleet(stack, start_run):
    """`at` is a moment at which one job had a straggler, and two hung."""
    options = {
        "endpoint": stack.url("OTLP_HTTP_PORT"),
        "name": NAME,
        "OTEL_METRIC_EXPORT_INTERVAL": "1000",
    }
    slow = start_run(scenarios.slow_on_host_2, ranks=4, run_id=SLOW_ID, **options)
    options["OTEL_TRAIN_HANG_TIMEOUT"] = "3"
    hung = [
        start_run(scenarios.stuck_on_host_1, run_id=STUCK_ID, **options),
        start_run(scenarios.stuck_on_all_hosts, run_id=ALIKE_ID, **options),
    ]

    def settled():
        at = time.time()
        culprits = prometheus(stack, "query", query="train_hang_culprit")["result"]
        assert {STUCK_ID, ALIKE_ID} <= {each["metric"]["train_run_id"] for each in culprits}
        assert shown(stack, "Step", {"run": SLOW_ID}, at).get("Step", 0) >= 100
        assert shown(stack, "Last straggler", {"run": SLOW_ID}, at)
        return at

    try:
        eventually(settled, patience_s=300)
        time.sleep(10)  # Until every rank's last words have been scraped.
        return SimpleNamespace(at=eventually(settled))
    finally:
        for run in (slow, *hung):
            run.kill()


def test_every_query_runs(stack, fleet):
    # Only a slow machine gives these jobs a finding, and other modules' jobs may be seen too.
    empty = {title for title in FLEET if not shown(stack, title, {}, fleet.at)}
    assert empty <= {"Findings of each run"}
    assert shown(stack, "Runs training", {}, fleet.at)["Runs training"] >= 3
    assert shown(stack, "Hosts training", {}, fleet.at)["Hosts training"] >= 8


def test_each_run_has_its_own_figures(stack, fleet):
    slow, steps = f"{NAME}: {SLOW_ID}", shown(stack, "Step time of each run", {}, fleet.at)
    assert steps[slow] >= 0.95 * (scenarios.SLOW_LOADING_S + scenarios.FORWARD_S)
    assert 0 < shown(stack, "Goodput of each run", {}, fleet.at)[slow] < 1
    hung = shown(stack, "Hung runs", {}, fleet.at)
    assert [hung.get(f"{NAME}: {each}") for each in (SLOW_ID, STUCK_ID, ALIKE_ID)] == [None, 2, 2]


@pytest.mark.parametrize("later_s", [0, 600], ids=["live", "after the jobs"])
def test_only_the_hosts_to_blame_are_named(stack, fleet, later_s):
    def ours(title):
        found = shown(stack, title, {}, fleet.at + later_s).items()
        return {host: runs for host, runs in found if host.startswith(("slow", "stuck", "alike"))}

    assert ours("Hosts of stragglers") == {f"slow{scenarios.SLOW_RANK}": 1}
    assert ours("Hosts of stuck ranks") == {"stuck1": 1}


def test_hosts_have_their_own_readings(stack, fleet):
    hottest = shown(stack, "Hottest GPU of each host", {}, fleet.at)
    assert [hottest[f"slow{rank}"] for rank in range(4)] == [60, 61, 62, 63]
    assert shown(stack, "Ranks on each host", {}, fleet.at)["slow0"] == 1


def followed(stack, title, run_id, at):
    """Click a run's bar, and return the variables that the Run dashboard gets."""
    [target], [link] = PANELS[title]["targets"], PANELS[title]["fieldConfig"]["defaults"]["links"]
    query = fill(target["expr"], {"__rate_interval": "40s", "__range": "1800s"})
    found = (each["metric"] for each in prometheus(stack, "query", query=query, time=at)["result"])
    [labels] = [each for each in found if each["train_run_id"] == run_id]
    values = {f"__field.labels.{name}": value for name, value in labels.items()}
    url = urlsplit(fill(link["url"], values | {"datasource": "p", "__from": "1", "__to": "2"}))
    assert url.path == f"/d/{BOARDS['run']['uid']}"
    return {name.removeprefix("var-"): value for name, value in parse_qsl(url.query)}


def test_a_link_opens_its_own_run_whatever_the_name_holds(stack, fleet):
    variables = followed(stack, "Step time of each run", SLOW_ID, fleet.at)
    assert (variables["name"], variables["run"]) == (NAME, SLOW_ID)
    offered = {each["name"]: each for each in BOARDS["run"]["templating"]["list"]}
    assert NAME in choices(stack, offered["name"], {})
    assert set(choices(stack, offered["run"], variables)) == {SLOW_ID, STUCK_ID}
    assert shown(stack, "Ranks training", variables, fleet.at) == {"Ranks training": 4}

    variables = followed(stack, "Hung runs", ALIKE_ID, fleet.at)
    assert shown(stack, "Ranks training", variables, fleet.at) == {}
