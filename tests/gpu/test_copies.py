"""A tensor's value reaches the host without holding training up, and without harm."""

import pytest
import torch

import otel_train as ot
from otel_train.testing import capture
from tests import jobs
from tests.simulator import SimulatedGpu, cuda


def on_device(value):
    return torch.tensor(value).as_subclass(cuda.DeviceTensor)


def losses(captured):
    return [span["attributes"].get("train.loss") for span in captured.named("iteration")]


def test_training_does_not_wait_behind_an_offload():
    with SimulatedGpu().installed() as gpu, capture() as captured, ot.training_loop():
        gpu.work(1.0)
        gpu.offload(2.0)
        with ot.iteration():
            start = gpu.default_stream.record_event(cuda.Event(enable_timing=True))
            ot.log(loss=on_device(0.5))
            end = gpu.default_stream.record_event(cuda.Event(enable_timing=True))
        end.synchronize()
        assert start.elapsed_time(end) == 0
    assert losses(captured) == [0.5]


def test_a_value_is_that_at_the_call_whatever_happens_to_its_tensor(gpu):
    with capture() as captured, ot.training_loop():
        gpu.work(0.5)
        total = gpu.scalar(0.5)
        for _ in range(3):
            with ot.iteration():
                ot.log(loss=total)
                total += 1
        with ot.iteration():
            ot.log(loss=gpu.scalar(7.5))
            gpu.scalar(-1.0)
    assert losses(captured) == [0.5, 1.5, 2.5, 7.5]


def test_a_tensor_of_a_side_stream_is_copied_once_it_is_written(gpu):
    with capture() as captured, ot.iteration(), gpu.cuda.stream(gpu.cuda.Stream()):
        gpu.work(0.3)
        ot.log(loss=gpu.scalar(0.5))
    assert losses(captured) == [0.5]


def test_values_keep_their_types_and_lengths(gpu):
    given = [True, 2**40 + 1, 0.5, [1.5, 2.5, 3.5], [4.5, 5.5, 6.5, 7.5], [1, 2]]
    with capture() as captured:
        for value in given:
            with ot.span("step", value=gpu.tensor(value)):
                gpu.cuda.synchronize()
    found = [span["attributes"]["value"] for span in captured.named("step")]
    assert [list(each) if isinstance(each, tuple) else each for each in found] == given
    assert found[0] is True


def test_a_log_may_follow_one_in_inference_mode(gpu):
    with capture() as captured, ot.training_loop():
        for inference in (True, False):
            with ot.iteration(), torch.inference_mode(inference):
                ot.log(loss=gpu.scalar(0.5))
                gpu.cuda.synchronize()
    assert losses(captured) == [0.5, 0.5]


def test_pinned_memory_is_used_again_by_later_steps_and_runs():
    with SimulatedGpu().installed() as gpu:
        for _ in range(3):
            with capture(), ot.training_loop():
                for length in range(5, 9):
                    with ot.iteration():
                        ot.log(lengths=on_device([1.0] * length))
    assert gpu.calls["cudaHostAlloc"] == 1


def test_the_copies_that_wait_on_the_gpu_have_a_limit(monkeypatch, warned):
    monkeypatch.setattr("otel_train.sensors.copies.MAX_BYTES", 2 * 512)
    with SimulatedGpu().installed() as gpu, capture() as captured, ot.training_loop():
        gpu.work(1.0)
        for step in range(4):
            with ot.iteration():
                if step == 3:
                    cuda.synchronize()
                ot.log(loss=on_device(step + 0.5))
    assert losses(captured) == [0.5, 1.5, None, 3.5]
    assert not captured.named("iteration", untimed=True)
    [warning] = warned()
    assert "some are left out" in warning


def test_a_full_gpu_costs_only_the_value(warned):
    with SimulatedGpu().installed() as gpu, capture() as captured, ot.training_loop():
        for full in (True, False):
            gpu.out_of_memory = full
            with ot.iteration():
                ot.log(loss=on_device(0.5))
    assert losses(captured) == [None, 0.5]
    assert all("train.host_duration" in span["attributes"] for span in captured.named("iteration"))
    [warning] = warned()
    assert "out of memory" in warning


ASSERTS = """
    import sys
    import torch
    import otel_train as ot
    from tests.simulator import SimulatedGpu, cuda

    def train():
        for step in ot.iterations(range(5)):
            loss = torch.tensor(step + 0.5).as_subclass(cuda.DeviceTensor)
            gpu.work(0 if step < 2 else 60)
            ot.log(loss=loss)
            if step == 3:
                gpu.device.error = "device-side assert triggered"
                for _ in range(int(sys.argv[1])):
                    ot.log(loss=loss)
                loss.item()

    installed = SimulatedGpu().installed()
    gpu = installed.__enter__()
    ot.instrument(train)()
"""


@pytest.mark.parametrize("later_logs", [0, 3])
@pytest.mark.slow
def test_a_device_side_assert_ends_the_program_as_it_does_untraced(later_logs):
    done = jobs.script(ASSERTS, str(later_logs))
    error = "CUDA error: device-side assert triggered"
    assert done.returncode == 1, done.stderr
    assert done.stderr.splitlines().count(f"RuntimeError: {error}") == 1
    assert "internal error" not in done.stderr and "is left out" not in done.stderr
    assert "CUDA warning" not in done.stderr and "leaked" not in done.stderr
    recorded = jobs.recorded()
    assert losses(recorded) == [0.5, 1.5, None, None]
    assert error in str(recorded.named("training_loop")[-1])


def test_values_arrive_again_after_an_error_that_does_not_last(warned):
    with SimulatedGpu().installed() as gpu, capture() as captured, ot.training_loop():
        for error in ("operation not permitted", None):
            with ot.iteration():
                gpu.device.error = error
                ot.log(loss=on_device(0.5))
                gpu.device.error = None
    assert losses(captured) == [None, 0.5]
    assert "CUDA reports an error" in warned()[0]
