"""Real ranks over gloo: ids, traces and the wait for the others."""

import os
import random
import time

import pytest
import torch
import torch.distributed as dist
from opentelemetry.sdk.trace import TracerProvider
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import otel_train as ot
from otel_train.base import settings
from otel_train.base.identity import Identity
from otel_train.export.otlp.trace_ids import TraceIds
from otel_train.record.records import Loop, TraceWindow
from otel_train.runtime.ranks import identity
from otel_train.runtime.ranks.mesh import place_in
from tests import jobs
from tests.models import Slow, loader, setup, update, weights


def of_rank(spans, rank):
    return [span for span in spans if span["attributes"]["train.rank"] == rank]


def seeded(rank, traced, endpoint=None):
    def train():
        random.seed(42)
        dist.init_process_group("gloo")
        model, optimizer = setup()
        model = DistributedDataParallel(model)
        drawn = []
        for _ in range(2):
            random.seed(42)
            for batch in loader(12, shuffle=True):
                drawn += [update(model, optimizer, batch + rank).item(), random.random()]
            ot.flush()
        dist.destroy_process_group()
        return drawn, weights(model), torch.get_rng_state().tolist()

    return ot.instrument(endpoint=endpoint)(train)() if traced else train()


def test_seeded_ranks_share_traces_but_no_ids_and_train_the_same(receiver):
    results = [jobs.run(seeded, 2, on, receiver.url, group=False) for on in (True, True, False)]
    assert results[0].results == results[1].results == results[2].results
    assert not any("c10d" in job.output(rank) for job in results for rank in (0, 1))
    received = receiver.received()
    assert len({span["span_id"] for span in received.spans}) == len(received.spans)
    assert len({span["resource"]["train.run.id"] for span in received.spans}) == 2
    roots = received.named("training_loop")
    assert len({root["trace_id"] for root in roots}) == len(roots) == 4
    for root, steps in zip(roots, [range(20), range(20, 24)] * 2, strict=True):
        found = [
            (span["attributes"]["train.step"], span["resource"]["train.rank"])
            for span in received.named("iteration")
            if (span["trace_id"], span["parent_id"]) == (root["trace_id"], root["span_id"])
        ]
        assert sorted(found) == [(step, rank) for step in steps for rank in (0, 1)]
    rows = jobs.recorded().rows
    assert [(row["iteration"], row["profiler/ranks_reporting"]) for row in rows] == [(24, 2)] * 2


@ot.instrument
def slow_backward(rank):
    model, optimizer = setup()
    model = DistributedDataParallel(model.append(Slow(backward_s=0.3 * rank)))
    for index, batch in enumerate(loader(6)):
        if index % 2 == 0:
            with model.no_sync():
                model(batch).mean().backward()
            dist.barrier()
        else:
            update(model, optimizer, batch)


def test_the_wait_for_a_slow_rank_is_split_off_backward():
    jobs.run(slow_backward, 2)
    captured = jobs.recorded()
    waits = [of_rank(captured.named("gradient_sync"), rank) for rank in (0, 1)]
    assert [captured.parent(s)["attributes"]["train.microbatch"] for s in waits[0]] == [1, 1, 1]
    assert min(span["duration_s"] for span in waits[0]) > 0.15
    assert all(captured.parent(s)["duration_s"] - s["duration_s"] >= 0.3 for s in waits[1])
    barriers = of_rank(captured.named("collective", **{"collective.op": "barrier"}), 0)
    assert [captured.parent(span)["name"] for span in barriers] == ["iteration"] * 3


@ot.instrument
def chatty(rank):
    model, optimizer = setup()
    for count, batch in zip((8, 9), loader(2), strict=True):
        update(model, optimizer, batch)
        time.sleep(0.2 * rank)
        for _ in range(count):
            dist.all_reduce(torch.ones(1))


def test_more_than_eight_collectives_become_one_total():
    jobs.run(chatty, 2)
    captured = jobs.recorded()
    assert [s["attributes"]["train.step"] for s in of_rank(captured.named("collective"), 0)] == [
        0
    ] * 8
    first, second = of_rank(captured.named("iteration"), 0)
    assert "train.wait" not in first["attributes"]
    assert 0.05 < second["attributes"]["train.wait"] < second["duration_s"]


def lopsided(rank, traced):
    if rank not in traced:
        os.environ["OTEL_SDK_DISABLED"] = "true"

    @ot.instrument(log_every=2)
    def train():
        model, optimizer = setup()
        model = DistributedDataParallel(model)
        for batch in loader(4, size=3 + rank):
            ot.log(loss=update(model, optimizer, batch), tokens=[5] * len(batch))
            if rank == 0:
                with ot.span("only here"):
                    torch.save(model.state_dict(), "model.pt")
                ot.flush(0.1)
        return weights(model)

    return train()


def test_ranks_may_differ_in_what_they_do_and_in_being_traced():
    plain = jobs.run(lopsided, 2, []).results
    for name, traced in {"both": [0, 1], "first": [0], "second": [1]}.items():
        assert jobs.run(lopsided, 2, traced, env={"OTEL_TRAIN_DIR": name}).results == plain
        assert len(jobs.recorded(name).named("iteration")) == 4 * len(traced)
    for name, ranks in (("both", 2), ("first", 1)):
        rows = [row for row in jobs.recorded(name).rows if "profiler/loss" in row]
        assert [row["profiler/ranks_reporting"] for row in rows] == [ranks] * 2


def own_spans(rank):
    provider = TracerProvider()
    provider.add_span_processor(ot.span_processor())
    with ot.training_loop(), ot.iteration():
        provider.get_tracer("mine").start_span("mine").end()


def test_the_users_span_in_the_very_first_iteration_has_its_parent():
    jobs.run(own_spans, 2)
    assert jobs.recorded().tree() == [("training_loop", [("iteration", ["mine"])] * 2)]


def fails_on_rank_1(rank):
    with ot.training_loop():
        with ot.iteration():
            pass
        assert rank == 0


def test_a_failure_between_iterations_is_kept_on_any_rank():
    with jobs.Job(fails_on_rank_1, 2) as job:
        assert job.wait() == [0, 1]
    [failure] = jobs.recorded().named("failure", rank=1)
    assert failure["events"][0]["attributes"]["exception.type"] == "AssertionError"


def rank_0_dies(rank):
    with ot.training_loop():
        for step in ot.iterations(range(120)):
            if step == 60:
                ot.flush()
                dist.barrier()
                if rank == 0:
                    os._exit(9)
                time.sleep(0.5)


def test_the_others_outlive_rank_0_and_its_store():
    with jobs.Job(rank_0_dies, 2) as job:
        assert job.wait() == [9, 0]
    assert len(jobs.recorded().named("iteration", rank=1)) == 120
    assert "internal error" not in job.output(1)


@pytest.mark.slow
def test_an_elastic_restart_is_a_new_launch_of_the_same_run():
    done = jobs.script(
        """
        import os, time, pathlib
        import otel_train as ot

        attempt, rank = os.environ["TORCHELASTIC_RESTART_COUNT"], os.environ["RANK"]
        with ot.training_loop():
            list(ot.iterations(range(3)))
        pathlib.Path(f"done-{attempt}-{rank}").touch()
        while not pathlib.Path(f"done-{attempt}-0").exists():
            time.sleep(0.05)
        raise SystemExit(attempt == "0" and rank == "1")
        """,
        launcher=jobs.torchrun(2, "--max-restarts=1"),
    )
    assert done.returncode == 0, done.stderr
    iterations = jobs.recorded().named("iteration")
    assert len({span["span_id"] for span in iterations}) == 12
    assert len({span["resource"]["train.run.id"] for span in iterations}) == 1
    assert len({span["resource"]["train.launch.id"] for span in iterations}) == 2
    assert len({span["trace_id"] for span in iterations}) == 2


@pytest.mark.parametrize(
    ("rank", "shared", "requeued"),
    [
        (
            "SLURM_PROCID",
            {"SLURM_STEP_NUM_TASKS": "4", "SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0"},
            {"SLURM_RESTART_COUNT": "1"},
        ),
        ("OMPI_COMM_WORLD_RANK", {"OMPI_COMM_WORLD_SIZE": "4", "PMIX_NAMESPACE": "job@1"}, {}),
    ],
)
def test_a_scheduler_names_the_ranks_and_the_job(rank, shared, requeued, monkeypatch):
    def identify(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        loaded = settings.load({})
        return identity.from_scheduler(identity.propose(loaded), loaded, 0)

    first, second = identify(**shared, **{rank: "0"}), identify(**{rank: " 3 "})
    assert (first.rank, second.rank, second.world_size) == (0, 3, 4)
    assert (first.run_id, first.launch_id) == (second.run_id, second.launch_id)
    again = identify(**requeued)
    assert (again.run_id, again.launch_id != first.launch_id) == (first.run_id, bool(requeued))


def test_a_batch_script_is_one_process(monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "0")
    monkeypatch.setenv("SLURM_NTASKS", "8")
    assert identity.propose(settings.load({})).world_size == 1


def test_a_trace_holds_sixteen_ranks():
    window = TraceWindow()
    window.loop = Loop(0, counted=True)
    fields = {"run_id": "r", "launch_id": "l", "local_rank": 0, "world_size": 40, "host": "h"}
    layouts = [TraceIds(Identity(rank=rank, **fields), settings.load({})) for rank in range(40)]
    ids = [layout.trace_id(window) for layout in layouts]
    assert [ids.count(each) for each in dict.fromkeys(ids)] == [16, 16, 8]
    assert [rank for rank, layout in enumerate(layouts) if layout.writes_roots] == [0, 16, 32]


def meshes(rank):
    from torch.distributed.device_mesh import init_device_mesh

    def place(*names):
        return place_in(init_device_mesh("cpu", (2, 2), mesh_dim_names=names))

    with pytest.raises(ValueError, match="'rows' is none of the usual"):
        place("rows", "tp")
    places = place("dp", "tp"), place("PP", "dp_shard"), place("replicate", "shard")
    dist.barrier()
    return places


def test_the_layout_of_a_mesh():
    assert jobs.run(meshes, 4).results == [
        ((0, 0), (0, 0), (0, 0)),
        ((0, 0), (1, 0), (1, 0)),
        ((1, 0), (0, 1), (2, 0)),
        ((1, 0), (1, 1), (3, 0)),
    ]


def uneven(rank):
    @ot.instrument(log_every=5)
    def train():
        model = DistributedDataParallel(nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with model.join():
            for batch in loader(10 - 3 * rank):
                update(model, optimizer, batch)
                ot.log(samples=len(batch))

    train()


def test_uneven_ranks_under_join():
    jobs.run(uneven, 2)
    captured = jobs.recorded()
    assert [len(captured.named("iteration", rank=rank)) for rank in (0, 1)] == [10, 7]
    assert [row["profiler/batch_size"] for row in captured.rows] == [16, (5 + 2) * 8 / 5]
