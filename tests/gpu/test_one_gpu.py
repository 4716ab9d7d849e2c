"""Scenarios on one GPU. Each runs on the simulator, and on a real device if there is one."""

import gc
import threading
import time

import pytest
import torch
from torch.utils.data import DataLoader

import otel_train as ot
from otel_train.cli.doctor.workload import WIDTH, Workload
from otel_train.record import readiness
from otel_train.runtime import current, flusher
from otel_train.testing import capture
from tests import jobs
from tests.gpu.devices import on_ranks, traced
from tests.receiver import eventually


def queue_steps(gpu, count, seconds):
    """The host is done at once. The first kernel lets it get ahead."""
    gpu.work(0.3)
    for step in range(count):
        with ot.iteration(), ot.forward():
            gpu.work(seconds)
            ot.log(loss=gpu.scalar(step + 0.5))


def assert_true_steps(captured, count, seconds):
    steps = captured.named("iteration")
    assert [span["attributes"].get("train.loss") for span in steps] == [
        step + 0.5 for step in range(count)
    ]
    assert [span["duration_s"] for span in steps[1:]] == pytest.approx(
        [seconds] * (count - 1), 0.05
    )


def test_steps_that_are_queued_at_the_loops_end_get_their_times_and_values(gpu, warned):
    with capture() as captured:
        with ot.training_loop():
            queue_steps(gpu, 5, 0.5)
        assert not gpu.cuda.current_stream().query()
        assert not ot.flush(0.1)
    assert_true_steps(captured, 5, 0.5)
    assert captured.rows[-1]["profiler/avg_iteration_time"] == pytest.approx(0.5, 0.05)
    assert warned() == []


def test_steps_that_are_queued_before_a_long_save_get_their_times_and_values(gpu, monkeypatch):
    monkeypatch.setattr(readiness, "_OVERTAKEN_NS", 500_000_000)
    with capture() as captured, ot.training_loop():
        queue_steps(gpu, 4, 0.1)
        with ot.checkpoint_save():
            gpu.cuda.synchronize()
            # The worker passes by, and the watchdog or another thread may flush.
            time.sleep(1.2)
            current.session.worker.flush()
    assert_true_steps(captured, 4, 0.1)


def test_steps_that_the_gpu_never_finishes_are_said_to_be_left_out(gpu, monkeypatch, warned):
    monkeypatch.setattr(flusher, "STUCK_DEVICE_S", 0.05)
    monkeypatch.setattr(flusher, "DEVICE_S", 0.05)

    def train():
        queue_steps(gpu, 8, 0.01)
        gpu.cuda.synchronize()
        with ot.iteration(), ot.forward():
            gpu.work(3)

    captured, report = traced(train, "runs")
    assert [
        span["attributes"]["train.step"] for span in captured.named("iteration", untimed=True)
    ] == [8]
    assert report["iterations"] == 8
    assert captured.rows[-1]["profiler/avg_iteration_time"] == pytest.approx(0.01, 0.1)
    [warning] = warned()
    assert "the GPU was not seen to finish step 8" in warning


def test_a_hang_is_written_while_steps_wait_for_the_gpu(gpu):
    with capture(dir="runs", hang_timeout=0.4), ot.training_loop():
        queue_steps(gpu, 3, 0.5)
        assert eventually(lambda: jobs.recorded("runs").named("hang"))


def test_the_steps_of_a_thread_that_has_ended_get_their_times(gpu):
    def train():
        with gpu.cuda.device(0), ot.training_loop():
            queue_steps(gpu, 4, 0.4)

    with capture() as captured:
        thread = threading.Thread(target=train)
        thread.start()
        thread.join()
    assert_true_steps(captured, 4, 0.4)


def fork_after_a_run(gpu, ended):
    def collect(batch):
        gc.collect()
        return batch

    gc.disable()
    with ot.training_loop():
        queue_steps(gpu, 2, 0.01)
    if ended:
        ot.shutdown()
    return list(
        DataLoader(range(2), num_workers=1, collate_fn=collect, multiprocessing_context="fork")
    )


@pytest.mark.parametrize("ended", [True, False])
def test_a_loader_may_fork_after_a_run(kind, ended):
    assert on_ranks(kind, 1, fork_after_a_run, ended) == [[[0], [1]]]


def test_a_forked_child_may_exit_through_python(kind):
    done = jobs.script(f"""
        import os, sys
        import otel_train as ot
        from tests.gpu.devices import attached

        with attached({kind!r}) as gpu, ot.training_loop(), ot.iteration():
            if (child := os.fork()) == 0:
                sys.exit(0)
            print(os.waitpid(child, 0)[1])
    """)
    assert done.stdout.split() == ["0"], done.stderr


class Graphed:
    """The recipe of torch's documentation: a warm-up on a side stream, and then the capture."""

    def __init__(self, gpu, job=None):
        self.gpu, self.job = gpu, job or Workload(gpu.hardware)
        self.batch, self.graph = torch.ones(4, WIDTH, device=gpu.device), gpu.cuda.CUDAGraph()

    def update(self, steps=True):
        self.job.optimizer.zero_grad()
        self.job.model(self.batch).square().mean().backward()
        if steps:
            self.job.optimizer.step()

    def warm_up(self, count=3):
        cuda, side = self.gpu.cuda, self.gpu.cuda.Stream()
        side.wait_stream(cuda.current_stream())
        with cuda.stream(side):
            for _ in range(count):
                self.update()
        cuda.current_stream().wait_stream(side)

    def capture(self, steps=True):
        self.warm_up()
        with self.gpu.cuda.graph(self.graph):
            self.update(steps)


@pytest.mark.parametrize("batches", [range, lambda count: DataLoader(range(count))])
@pytest.mark.parametrize("captured_before", [False, True])
@pytest.mark.parametrize("whole", [True, False])
def test_each_replay_of_a_step_is_an_iteration(gpu, whole, captured_before, batches, warned):
    graphed = Graphed(gpu)
    graphed.job.seconds = {"forward": 0.01, "backward": 0.02, "optimizer_step": 0.005}
    if captured_before:
        graphed.capture(whole)

    def train():
        if not captured_before:
            graphed.capture(whole)
        for step, _ in enumerate(batches(8)):
            graphed.graph.replay()
            if not whole:
                graphed.job.optimizer.step()
            ot.log(loss=gpu.scalar(step + 0.5))

    captured, report = traced(train, "runs")
    first = 0 if captured_before else 3
    assert report["iterations"] == first + 8
    replays = captured.named("graph_replay")
    assert [span["attributes"]["train.step"] for span in replays] == list(range(first, first + 8))
    assert min(span["duration_s"] for span in replays) == pytest.approx(0.03 + 0.005 * whole, 0.05)
    losses = [span["attributes"]["train.loss"] for span in captured.named("iteration")[first:]]
    assert losses == [step + 0.5 for step in range(8)]
    assert not captured.named("validation_loop") and warned() == []


def test_replays_that_accumulate_or_validate_are_no_iterations(gpu):
    graphed, evaluation = Graphed(gpu), gpu.cuda.CUDAGraph()
    graphed.job.seconds = {"forward": 0.002}

    def train():
        graphed.capture(steps=False)
        with torch.no_grad(), gpu.cuda.graph(evaluation):
            graphed.job.model(graphed.batch)
        for _ in range(4):
            for _ in range(3):
                graphed.graph.replay()
            graphed.job.optimizer.step()
        for _ in range(2):
            evaluation.replay()

    captured, report = traced(train, "runs")
    assert report["iterations"] == 3 + 4
    assert len(captured.named("graph_replay", step=6)) == 3
    [validation] = captured.named("validation_loop")
    assert validation["attributes"]["train.iterations"] == 2


def test_dynamo_does_not_compile_our_callback_for_the_garbage_collector(gpu):
    def collects(x):
        gc.collect()
        return x + 1

    def train():
        for _ in ot.iterations(range(2)):
            torch.compile(collects, backend="eager")(torch.ones(1))

    torch.compiler.reset()
    traced(train, "runs")
    seen = {code().co_filename for code in torch._dynamo.convert_frame.input_codes.seen if code()}
    assert {file for file in seen if file.startswith(str(jobs.ROOT / "otel_train"))} == set()
    assert __file__ in seen


def findings(report):
    return {finding["kind"]: finding for finding in report["findings"]}


@pytest.mark.parametrize("phase", ["dataloading", "other"])
def test_a_gpu_that_waits_for_the_host_is_found(gpu, phase):
    job = Workload(gpu.hardware)
    job.slow_down(phase, 0.14)
    idle = findings(traced(lambda: job.train(18), "runs")[1])["gpu_idle"]
    assert idle["phase"] == phase
    assert idle["seconds_per_step"] == pytest.approx(0.14, 0.35)
    assert "up to" not in idle["evidence"]


def test_a_host_that_launches_too_slowly_is_found(gpu):
    def train():
        for _ in ot.iterations(range(36)):
            with ot.forward():
                for _ in range(10):
                    time.sleep(0.01)
                    gpu.work(0.002)

    assert findings(traced(train, "runs")[1])["gpu_idle"]["phase"] == "forward"


def test_a_host_that_waits_for_the_gpu_is_no_idle_gpu(gpu):
    """From the events alone, this looks the same."""

    def train():
        for _ in ot.iterations(range(12)):
            with ot.forward():
                gpu.work(0.15)
                gpu.cuda.synchronize()
            gpu.work(0.15)
            gpu.cuda.synchronize()

    report = traced(train, "runs")[1]
    assert "gpu_idle" in report["checked"] and findings(report).keys() == {"outside_phases"}


class Litter:
    def __init__(self):
        self.cycle = self

    def __del__(self):
        time.sleep(0.1)


@pytest.mark.parametrize("ahead", [True, False])
def test_a_pause_of_the_host_costs_only_while_the_gpu_has_no_work(gpu, ahead):
    model = torch.nn.Linear(1, 1).to(gpu.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def train():
        gpu.work(1.0 * ahead)
        for _ in DataLoader(range(8), collate_fn=lambda _: time.sleep(0.1)):
            loss = model(torch.ones(1, device=gpu.device))
            Litter()
            gc.collect()
            loss.backward()
            gpu.work(0.3 * ahead)
            optimizer.step()

    # The first use of a kernel can make the host wait.
    model(torch.ones(1, device=gpu.device)).backward()
    optimizer.step()
    gpu.cuda.synchronize()
    gc.freeze()
    captured, report = traced(train, "runs")
    assert findings(report).keys() == (set() if ahead else {"gc_pause", "gpu_idle", "input_bound"})
    pauses = [
        span for span in captured.named("gc") if span["attributes"]["train.host_duration"] > 0.1
    ]
    assert [span["duration_s"] < 0.01 for span in pauses] == [ahead] * 8


def test_waiting_for_a_copy_on_a_side_stream_is_no_wait_for_other_ranks(gpu):
    def train():
        copies = gpu.cuda.Stream()
        for _ in ot.iterations(range(3)):
            with gpu.cuda.stream(copies):
                gpu.work(0.05)
            gpu.cuda.current_stream().wait_stream(copies)

    assert not traced(train, "runs")[0].named("collective")


def test_the_line_that_waits_for_the_gpu_is_not_blamed(gpu):
    model = torch.nn.Linear(1, 1).to(gpu.device)
    model.register_forward_hook(lambda *_: gpu.work(0.08))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def show_loss():
        gpu.cuda.synchronize()

    def write_logs():
        time.sleep(0.06)

    def train():
        for x in DataLoader(torch.ones(15, 1)):
            model(x.to(gpu.device)).sum().backward()
            optimizer.step()
            show_loss()
            write_logs()

    report = traced(train, "runs")[1]
    assert report["code"]["other"][0]["function"] == "write_logs"
    places = [*report["code"].values(), *(finding["code"] for finding in report["findings"])]
    assert "show_loss" not in [place["function"] for each in places for place in each]
