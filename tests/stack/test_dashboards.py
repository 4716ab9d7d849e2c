"""The dashboards' own queries, against a live job with planted values."""

import json
import math
import os
import re
import socket
import time
from urllib.parse import urlsplit

import pytest

from otel_train.base.phases import WAIT_PHASES, WORK_PHASES
from tests.stack import scenarios
from tests.stack.grafana import BOARDS, FLEET, PANELS, ask, choices, fill, prometheus, shown
from tests.stack.spans import cli, jaeger_get, tags
from tests.stack.stacks import eventually, http

pytestmark = [pytest.mark.stack, pytest.mark.timeout(600)]

RANKS = ["0", "1", "2", "3"]
RUN_ID = r"""today's "run": a\b & more/1"""
OF_ONE_RUN = [title for title in PANELS if title not in FLEET]
OF_FAULTS = ("Stuck ranks", "Silent ranks")
THIS_RUN = "train_run_id=`${run:raw}`"


@pytest.fixture(scope="module")
def run(stack, start_run):
    """A finished job; `at` is a moment at which it was still training."""
    run = start_run(
        scenarios.on_simulated_gpus,
        ranks=4,
        endpoint=stack.url("OTLP_HTTP_PORT"),
        run_id=RUN_ID,
        OTEL_METRIC_EXPORT_INTERVAL="1000",
    )
    run.variables = {"name": run.name, "run": run.run_id}

    def settled():
        at = time.time()
        assert run.running()
        assert shown(stack, "Step", run.variables).get("Step", 0) >= 100
        assert shown(stack, "Last straggler", run.variables)
        return at

    try:
        run.at = eventually(settled, patience_s=300)
    finally:
        run.finish()
    eventually(lambda: has_ended(stack, run))
    run.report = json.loads(cli("report", run.runs, "--json"))
    return run


def has_ended(stack, run):
    assert shown(stack, "Ranks training", run.variables) == {"Ranks training": 0}


@pytest.fixture
def panel(stack, run):
    return lambda title: shown(stack, title, run.variables, run.at)


@pytest.mark.parametrize("title", [title for title in OF_ONE_RUN if title not in OF_FAULTS])
def test_every_query_returns_data(stack, run, title):
    for target in PANELS[title]["targets"]:
        values = ask(stack, target, run.variables, run.at).values()
        assert values and all(map(math.isfinite, values)), target["expr"]


def test_a_stuck_rank_and_a_dead_one_are_named(stack, run, start_run):
    assert [shown(stack, title, run.variables) for title in OF_FAULTS] == [{}, {}]

    variables = {"OTEL_METRIC_EXPORT_INTERVAL": "1000", "OTEL_TRAIN_HANG_TIMEOUT": "3"}
    endpoint = stack.url("OTLP_HTTP_PORT")
    stuck = start_run(scenarios.one_is_stuck, ranks=2, endpoint=endpoint, **variables)
    dead = start_run(scenarios.endless, ranks=2, endpoint=endpoint, **variables)

    def named(job, title):
        found = shown(stack, title, {"name": job.name, "run": job.run_id})
        assert found
        return found

    eventually(lambda: named(dead, "Step time"))
    dead.job.processes[1].kill()
    host = socket.gethostname()
    assert eventually(lambda: named(stuck, "Stuck ranks")) == {f"rank 1 on {host} (stuck)": 1}
    assert eventually(lambda: named(dead, "Silent ranks")) == {f"rank 1 on {host}": 1}
    assert "train_hang_culprit" in prometheus(stack, "label/__name__/values")
    stuck.kill()


def test_no_panel_shows_another_run_whatever_its_id_holds(stack, run):
    other = {"run": 'x\\"} or train_step{job!="'}
    showing = [title for title in OF_ONE_RUN if shown(stack, title, other, run.at)]
    assert showing == ["Collector queue"]


def test_steps_and_ranks_are_counted(stack, run, panel):
    assert 100 <= panel("Step")["Step"] <= run.report["iterations"]
    assert shown(stack, "Step", run.variables) == {"Step": run.report["iterations"]}
    assert panel("Ranks training") == {"Ranks training": 4}
    assert panel("Ranks hung") == {"Ranks hung": 0}
    assert panel("Spans not delivered")["dropped"] == 0


def test_the_phases_are_as_long_as_planted_and_add_up_to_the_step(run, panel):
    phases, step = panel("Step time by phase"), panel("Step time")["Step time"]

    assert phases.keys() == {*WORK_PHASES, *WAIT_PHASES}
    assert sum(phases.values()) == pytest.approx(step, rel=0.05)
    loading_s = (3 * scenarios.LOADING_S + scenarios.SLOW_LOADING_S) / 4
    assert as_planted(phases["dataloading"], loading_s, run, "dataloading")
    assert as_planted(phases["forward"], scenarios.FORWARD_S, run, "forward")
    percentiles = panel("Step time percentiles")
    assert step / 2 < percentiles["p50"] < 2 * step
    assert percentiles["p50"] <= percentiles["p95"] <= percentiles["p99"]


def as_planted(value, planted_s, run, phase):
    """A sleep may overrun, so the upper bound is what the spans measured."""
    return 0.95 * planted_s <= value <= 1.2 * run.report["phases"][phase]["mean"]


def test_the_slow_rank_stands_out_and_the_others_wait(panel):
    slow = str(scenarios.SLOW_RANK)
    loading, waiting = panel("dataloading"), panel("gradient_sync")
    excess_s = scenarios.SLOW_LOADING_S - scenarios.LOADING_S

    assert sorted(loading) == RANKS
    for rank in set(RANKS) - {slow}:
        assert loading[slow] - loading[rank] == pytest.approx(excess_s, rel=0.2)
        assert waiting[rank] > waiting[slow] + excess_s / 2
    assert next(iter(panel("Slowest ranks"))) == f"rank {slow} on {socket.gethostname()}"
    assert panel("Last straggler") == {"Last straggler": scenarios.SLOW_RANK}
    assert panel("Cost of the straggler")["per step"] == pytest.approx(excess_s, rel=0.3)
    assert 0 < panel("Goodput")["Goodput"] < 1


def test_a_phase_with_unseen_waits_is_shown(panel):
    assert panel("Phases with unseen waits") == {"optimizer_step": 1}


def test_ranks_that_share_a_batch_count_once(stack, run, panel):
    steps = "avg(rate(train_iteration_duration_seconds_count{" + THIS_RUN + "}[40s]))"
    target = {"expr": steps, "instant": True, "legendFormat": "steps"}
    batches_per_s = 2 * ask(stack, target, run.variables, run.at)["steps"]

    tokens, samples = panel("Tokens per second")["tokens"], panel("Samples per second")["samples"]
    assert tokens == pytest.approx(scenarios.TOKENS * batches_per_s, rel=0.1)
    assert samples == pytest.approx(scenarios.SAMPLES * batches_per_s, rel=0.1)


def test_loss_and_checkpoints(run, panel):
    assert panel("Loss") == {"train": scenarios.TRAIN_LOSS, "validation": scenarios.VALIDATION_LOSS}
    assert panel("Checkpoint size") == {"last save": scenarios.CHECKPOINT_BYTES}
    assert panel("Checkpoint time")["last save"] >= scenarios.SAVE_S
    outside = panel("Time outside steps")
    assert 0 < outside["validation_loop"] < outside["checkpoint_save"] < 1


def test_gpu_readings_are_those_of_each_ranks_own_device(panel):
    assert panel("GPU temperature") == {rank: 60 + int(rank) for rank in RANKS}
    assert panel("GPU utilisation") == dict.fromkeys(RANKS, 0.9)
    assert panel("GPU power") == dict.fromkeys(RANKS, 350)
    assert panel("GPU memory") == dict.fromkeys(RANKS, 2 << 30)
    assert panel("Throttled GPUs") == {"power": 4, "power_brake": 0, "thermal": 1, "hardware": 0}
    assert panel("Throttled ranks") == {rank: int(rank) == scenarios.SLOW_RANK for rank in RANKS}


@pytest.mark.parametrize("board", [BOARDS["run"], BOARDS["ranks"]], ids=["run", "ranks"])
def test_the_run_can_be_chosen_and_its_links_find_its_traces(stack, run, board):
    variables = {variable["name"]: variable for variable in board["templating"]["list"]}
    assert run.name in choices(stack, variables["name"], {})
    assert run.run_id in choices(stack, variables["run"], run.variables)

    values = run.variables | {
        "jaeger": stack.url("JAEGER_PORT"),
        "__field.labels.train_rank": "3",
        "__from": str(int(run.at - 1800) * 1000),
        "__to": str(int(run.at) * 1000),
    }
    fields = [panel["fieldConfig"]["defaults"] for panel in board["panels"] if "targets" in panel]
    links = [*board["links"], *(link for field in fields for link in field.get("links", []))]
    searches = [urlsplit(fill(link["url"], values)) for link in links if link["type"] == "link"]
    assert searches
    for url in searches:
        # Jaeger's search page hands its parameters to this call.
        traces = jaeger_get(stack, "traces", url.query)
        processes = [process for trace in traces for process in trace["processes"].values()]
        assert {tags(process)["train.run.id"] for process in processes} == {run.run_id}


def test_a_rank_has_60_series_and_10_of_its_host_at_most_with_these_labels(stack, run):
    match = fill("{" + THIS_RUN + ', train_rank="0"}', run.variables)
    found = prometheus(stack, "series", **{"match[]": match})
    series = [each for each in found if ":" not in each["__name__"]]
    of_the_host = [each for each in series if each["__name__"].startswith("train_host_")]

    assert len(of_the_host) == 10
    assert len(series) - len(of_the_host) <= 60
    assert {label for each in series if each["__name__"] != "target_info" for label in each} == {
        *("__name__", "job", "instance", "host_name"),
        *("train_run_id", "train_rank", "train_replica", "train_pipeline_stage"),
        *("train_phase", "train_mode", "le", "hw_id", "hw_type", "train_gpu_throttle_reason"),
        "train_finding_kind",
    }


def test_the_alert_rules_read_series_that_exist(stack, run):
    [group] = prometheus(stack, "rules")["groups"]
    queries = " ".join(rule["query"] for rule in group["rules"])
    names = set(re.findall(r"\(((?:train|hw)_\w+)[{\[]", queries))

    assert len(names) == 12
    # Only a job that hangs has that one.
    assert names - {"train_hang_culprit"} <= set(prometheus(stack, "label/__name__/values"))
    assert {rule["health"] for rule in group["rules"]} == {"ok"}


@pytest.mark.skipif(os.environ.get("STACK") != "compose", reason="Grafana runs in compose only")
def test_grafana_serves_the_dashboards_and_reaches_prometheus_without_a_login(stack, run):
    api = f"{stack.url('GRAFANA_PORT')}/api"
    listed = http("GET", f"{api}/search", params={"tag": "otel_train"}).json()
    assert {each["uid"] for each in listed} == {board["uid"] for board in BOARDS.values()}

    expression = fill("max(last_over_time(train_step{" + THIS_RUN + "}[1h]))", run.variables)
    query = {"refId": "A", "datasource": {"uid": "prometheus"}, "expr": expression, "instant": True}
    body = {"queries": [query], "from": "now-1h", "to": "now"}
    [frame] = http("POST", f"{api}/ds/query", json=body).json()["results"]["A"]["frames"]
    assert frame["data"]["values"][1] == [run.report["iterations"]]
