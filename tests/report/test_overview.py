"""The everyday questions, and the loss of a script that logs nothing."""

import math
import re
import time

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import otel_train as ot
from otel_train.cli import main
from otel_train.diagnose.diagnosis import CHECKS
from tests import jobs
from tests.diagnose.cases import Net, batches
from tests.diagnose.scenarios import report_of
from tests.gpu.devices import traced


def step_s(report):
    return sum(phase["mean"] for phase in report["phases"].values())


def test_an_unchanged_script_has_throughput_loss_and_memory():
    model, losses = Net(), []

    def train():
        for batch in DataLoader([{"x": torch.ones(4), "name": "a"}] * 90, batch_size=6):
            losses.append(model(batch["x"]).square().mean())
            model.update(losses[-1])

    report = traced(train, "runs")[1]
    assert report["throughput"] == {
        "samples_per_second": pytest.approx(6 / step_s(report), 1e-3),
        "tokens_per_second": None,
        "mfu": None,
    }
    assert report["loss"] == {"first": losses[0].item(), "last": losses[-1].item()}
    assert report["memory"]["host_bytes"] > 10**8


def two_ranks(rank, share_a_batch):
    @ot.instrument(flops_per_token=2e9, peak_tflops=100, wandb=False)
    def train():
        ot.set_layout(replica=0 if share_a_batch else rank)
        for _ in Net().steps(batches(10)):
            ot.log(tokens=500)
            dist.barrier()

    train()
    ot.shutdown(60)


@pytest.mark.parametrize(("share_a_batch", "tokens"), [(False, 1000), (True, 500)])
def test_mfu_is_of_one_device_and_a_shared_batch_counts_once(share_a_batch, tokens):
    jobs.run(two_ranks, 2, share_a_batch)
    report = report_of("otel_runs")
    rate = report["throughput"]["tokens_per_second"]
    assert rate == pytest.approx(tokens / step_s(report), 1e-3)
    assert report["throughput"]["mfu"] == pytest.approx(rate * 2e9 / 2 / 100e12)


def test_a_single_process_reads_its_spans_what_was_checked_and_nothing_of_peers(capsys):
    def train():
        for _ in Net(0.06).steps(batches(12)):
            with ot.span("ema [bold]"):
                time.sleep(0.005)

    captured, report = traced(train, "runs", trace_every=1)
    timed = [span["duration_s"] for span in captured.named("ema [bold]")[1:]]
    assert report["spans"]["ema [bold]"]["mean"] == pytest.approx(sum(timed) / 11, 0.01)
    assert {"nonfinite_loss", "input_bound"} < set(report["checked"]) < CHECKS.keys()
    assert not {"straggler", "slowdown", "gpu_idle"} & set(report["checked"])

    main(["report", "runs"])
    text = capsys.readouterr().out
    assert re.search(r"ema \[bold\] +[\d.]+ ms", text)
    assert not re.search("peer|straggler|other ranks|the others", text)
    if report["status"] == "healthy":
        assert re.search("Checked: a finite loss, .* to check: learning, steady speed", text)


def nonfinite(factors, scaler=None, passing=()):
    """A NaN among the factors spoils the weights. One in a `passing` step spoils only its loss."""
    model = Net(0)

    def train():
        for step, (factor, x) in enumerate(zip(factors, batches(len(factors)), strict=True)):
            loss = model(x).mean() * factor + (math.nan if step in passing else 0)
            if scaler is None:
                loss.backward()
                model.optimizer.step()
            else:
                scaler.scale(loss).backward()
                scaler.step(model.optimizer)
                scaler.update()
            model.optimizer.zero_grad()

    findings = traced(train, "runs")[1]["findings"]
    return [(f["first_step"], f["evidence"]) for f in findings if f["kind"] == "nonfinite_loss"]


def test_a_loss_that_stays_nan_is_found_from_its_first_step():
    assert nonfinite([1] * 6 + [math.nan] + [1] * 5) == [(6, "It has not recovered.")]


def test_a_nan_that_has_passed_does_not_date_the_one_that_stays():
    # The advice is to resume from before that step, which would throw away the good ones.
    assert nonfinite([1] * 40, passing=(3, 9)) == [
        (3, "It was last so at step 9, and has recovered.")
    ]
    assert nonfinite([1] * 30 + [math.nan] + [1] * 9, passing=(3, 9)) == [
        (30, "It has not recovered. It was first so at step 3, but that passed.")
    ]


def test_a_nan_in_the_warm_up_or_a_short_run_is_found():
    assert nonfinite([math.nan, 1, 1]) == [(0, "It has not recovered.")]


def test_a_nan_is_found_in_a_loss_that_has_a_dimension():
    assert nonfinite([1, torch.tensor([math.nan]), 1]) == [(1, "It has not recovered.")]


def test_steps_that_the_scaler_skips_are_no_fault():
    assert nonfinite([1e38] * 3 + [1] * 9, torch.amp.GradScaler("cpu")) == []


def test_a_scaler_that_skips_every_step_does_not_hide_a_nan():
    assert nonfinite([1] * 4 + [math.nan] * 25, torch.amp.GradScaler("cpu")) == [
        (4, "It has not recovered.")
    ]
