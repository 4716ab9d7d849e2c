"""Values of real jobs, worked out by hand and read back from wandb's files."""

import json
import math
import time
from pathlib import Path

import pytest
import torch.distributed as dist
import wandb

import otel_train as ot
from tests import jobs
from tests.wandb_files import offline_runs

# For each replica: training batches as (loss, lengths, dataset), then validation batches as
# (loss, samples, dataset, keys).
DATA = [
    (
        [
            (1.0, [10, 20], "web"),
            (2.0, [30, 40], "web"),
            (3.0, [10, 10], "code"),
            (4.0, [5, 5], "web"),
        ],
        [(1.0, 2, "web", ["a", "b"]), (2.0, 1, "web", ["c"])],
    ),
    (
        [(math.nan, [50], "web"), (6.0, [60], "<é>/x"), (7.0, [70, 80], ["web", "code"])],
        [(math.nan, 1, "web", ["d"]), (4.0, 3, "math", ["a", "e", "f"]), (8.0, 1, "web", ["g"])],
    ),
    ([(9.0, [1], "rare")], []),
    ([(2.0, [3], "web"), (2.0, [3], "web")], [(math.inf, 1, "rare", ["a"])]),
]


def job(rank, ranks_per_replica):
    replica = rank // ranks_per_replica
    training, validation = DATA[replica]
    if rank == 0:
        wandb.init()
    dist.barrier()
    ot.init(log_every=2, skip_first_steps=0, run_id="run")
    ot.set_layout(replica=replica)
    with ot.training_loop():
        for loss, lengths, dataset in ot.iterations(training):
            with ot.forward():
                time.sleep(0.01)
            with ot.backward():
                ot.log(loss=loss, tokens=lengths, dataset=dataset, assistant_tokens=len(lengths))
            with ot.optimizer_step():
                ot.log(lr=replica)
    ot.set_step(4)
    with ot.validation():
        for loss, samples, dataset, keys in ot.iterations(validation):
            ot.log(loss=loss, samples=samples, dataset=dataset, keys=keys)
    dist.barrier()
    if rank == 0:
        wandb.finish()


def logged_rows():
    [run] = offline_runs()
    first, second = run.having("profiler/loss")
    [validation] = run.having("profiler/val/loss")
    validation = {key.removeprefix("profiler/"): value for key, value in validation.items()}
    for stored, mirrored in zip(jobs.recorded().rows, (first, second, validation), strict=True):
        assert stored.items() <= mirrored.items()
    return first, second, validation


def starting(prefix, row):
    return {key.removeprefix(prefix): value for key, value in row.items() if key.startswith(prefix)}


@pytest.mark.parametrize("ranks_per_replica", [1, 2])
def test_two_replicas(ranks_per_replica):
    ranks = 2 * ranks_per_replica
    done = jobs.run(job, ranks, ranks_per_replica)
    first, second, validation = logged_rows()
    keys = ("loss", "batch_size", "lr", "ranks_reporting")
    assert [first[f"profiler/{key}"] for key in keys] == [(1 + 2 + 6) / 3, 6 / 2, 2 / 4, ranks]
    assert [second[f"profiler/{key}"] for key in keys] == [(3 + 4 + 7) / 3, 6 / 2, 1 / 3, ranks]
    assert (first["iteration"], second["iteration"], validation["iteration"]) == (2, 4, 4)
    assert starting("data_stats_", first) == {
        "count_current/web": 3,
        "count_current/<é>/x": 1,
        "count_acc/web": 3,
        "count_acc/<é>/x": 1,
        "tokens/avg_num_real_tokens": 210 / 6,
        "tokens/max_num_real_tokens": 60,
        "tokens/min_num_real_tokens": 10,
        "tokens/avg_num_assistant_tokens": 1,
        "avg_tokens_per_dataset/web": 150 / 5,
        "avg_tokens_per_dataset/<é>/x": 60,
        "avg_assistant_tokens_per_dataset/web": 1,
        "avg_assistant_tokens_per_dataset/<é>/x": 1,
    }
    assert starting("data_stats_count_current/", second) == {"web": 1.5, "code": 1.5}
    assert starting("data_stats_count_acc/", second) == {"web": 4.5, "code": 1.5, "<é>/x": 1}
    assert starting("data_stats_avg_tokens_per_dataset/", second) == {
        "web": 80 / 3,
        "code": 100 / 3,
    }
    assert validation.pop("val/avg_iteration_time") > 0
    assert starting("val/", validation) == {
        "loss": (1 * 2 + 2 * 1 + 4 * 3 + 8 * 1) / 7,
        "unstable_count": 1,
        "total_url_key": 8,
        "num_unique_url_key": 7,
        "loss_per_dataset/web": (1 * 2 + 2 * 1 + 8 * 1) / 4,
        "loss_per_dataset/math": 4,
        "num_iterations": 5,
    }
    assert f"rank {ranks - 1}, batch 0 is nan" in done.output(ranks - 1)

    captured = jobs.recorded()
    spans = {
        name: [s for s in captured.named(name) if s["attributes"]["train.step"] < 2]
        for name in ("iteration", "dataloading", "forward", "backward", "optimizer_step")
    }
    times = ["avg_iteration", "data_loading", "avg_forward_pass", "backward_pass", "optimizer_step"]
    assert [first[f"profiler/{key}_time"] for key in times] == pytest.approx(
        [sum(span["duration_s"] for span in each) / (2 * ranks) for each in spans.values()]
    )
    # Each rank's wall time, from the start of its first step to the end of its second.
    starts_ns = [span["start_ns"] for span in captured.named("iteration", mode="train", step=0)]
    ends_ns = [span["end_ns"] for span in captured.named("iteration", mode="train", step=1)]
    wall_s = (sum(ends_ns) - sum(starts_ns)) / ranks / 1e9
    assert first["profiler/tokens_per_second"] == pytest.approx(210 / wall_s)
    assert first["profiler/samples_per_second"] == pytest.approx(6 / wall_s)


def test_four_replicas_and_their_files():
    jobs.run(job, 4, 1)
    first, second, validation = logged_rows()
    assert (first["profiler/loss"], second["profiler/loss"]) == (22 / 6, 14 / 3)
    assert (first["profiler/ranks_reporting"], second["profiler/ranks_reporting"]) == (4, 2)
    assert first["profiler/batch_size"] == 9 / 2
    sums = {"profiler/tokens_per_second", "profiler/samples_per_second", "profiler/batch_size"}
    assert sums <= first.keys() and not sums & second.keys()
    assert starting("data_stats_count_current/", first) == {"web": 5, "<é>/x": 1, "rare": 1}
    names = ("loss", "unstable_count", "total_url_key", "num_unique_url_key", "num_iterations")
    assert [validation[f"val/{name}"] for name in names] == [24 / 7, 2, 9, 7, 6]

    def read(name):
        return json.loads(Path("otel_runs/run", name).read_text())

    assert read("wandb_loss_val_log/Val_Iter000000004.json") == jobs.recorded().rows[-1]
    everyone = read("telemetry_callback_all_ranks.json")
    assert {name: each["timers"]["steps"]["count"] for name, each in everyone.items()} == {
        "rank0000": 4,
        "rank0001": 3,
        "rank0002": 1,
        "rank0003": 2,
    }
    own = read("telemetry_callback_rank0000.json")
    assert own == everyone["rank0000"]
    assert list(own) == ["hostname", "total_time", "timers"]
    assert list(own["timers"]) == ["microsteps", "steps", "epochs"]
    assert list(own["timers"]["epochs"]) == ["mean", "median", "std_dev", "min", "max", "count"]
    assert read("telemetry_callback_metrics_rank0000.json")["val/loss"] == 24 / 7
    [run] = offline_runs()
    assert run.folder.name.endswith(read("telemetry_callback_wandb_rank0000.json")["id"])
    table = (run.folder / "files" / first["table_data_stats/html.path"]).read_text()
    assert "<td>&lt;&#233;&gt;/x</td><td>14.29%</td>" in table


def rank_0_is_short(rank):
    ot.init(log_every=2)
    with ot.training_loop():
        for step in ot.iterations(range(1 + 4 * rank)):
            time.sleep(1.5 * (step == 3))
            ot.log(loss=step)


def test_rank_0_waits_for_a_rank_with_more_batches():
    jobs.run(rank_0_is_short, 2)
    rows = [(row["iteration"], row["profiler/loss"]) for row in jobs.recorded().rows]
    assert rows == [(2, 1 / 3), (4, 2.5), (5, 4)]


def test_rows_are_events_and_log_lines(caplog):
    caplog.set_level("INFO", "otel_train")
    ot.init(log_every=10)
    with ot.training_loop():
        list(ot.iterations(range(25)))
    captured = jobs.recorded()
    events = [event for span in captured.named("training_loop") for event in span["events"]]
    assert events == [{"name": "training_iterations", "attributes": row} for row in captured.rows]
    assert [row["iteration"] for row in captured.rows] == [10, 20, 25]
    assert all(json.dumps(row) in caplog.text for row in captured.rows)


def test_summaries_reach_an_s3_server(monkeypatch):
    import fsspec
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for variable in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(variable, "testing")
    try:
        bucket = fsspec.filesystem("s3", skip_instance_cache=True)
        bucket.mkdir("summaries")
        ot.init(summary_dir="S3://summaries/gpt/")
        with ot.training_loop():
            list(ot.iterations(range(3)))
            with ot.validation():
                ot.log(loss=2)
        ot.shutdown()
        assert bucket.find("summaries") == [
            "summaries/gpt/telemetry_callback_all_ranks.json",
            "summaries/gpt/telemetry_callback_metrics_rank0000.json",
            "summaries/gpt/telemetry_callback_rank0000.json",
            "summaries/gpt/wandb_loss_val_log/Val_Iter000000003.json",
        ]
        assert json.loads(bucket.cat(bucket.find("summaries")[-1]))["val/loss"] == 2
    finally:
        server.stop()


def test_a_failing_summary_folder_costs_one_warning(warned):
    Path("file").touch()
    ot.init(summary_dir="file/summaries")
    with ot.training_loop():
        for _ in range(2):
            with ot.validation():
                ot.log(loss=2)
    ot.shutdown()
    assert len(warned()) == 1
    assert [row["val/loss"] for row in jobs.recorded().rows] == [2, 2]
