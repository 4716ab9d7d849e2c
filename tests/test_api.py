"""Phases placed by hand."""

import gc
import signal
import threading
import time
import weakref
from collections import Counter

import numpy
import psutil
import pytest
import torch
from opentelemetry.sdk.trace.export import SpanExporter
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import otel_train as ot
from otel_train.base import guard
from otel_train.record.records import Record
from otel_train.runtime import current
from otel_train.testing import capture
from tests import jobs
from tests.models import BATCH, STEP


def train(steps, accumulate=1):
    for _ in ot.iterations(range(steps * accumulate), accumulate):
        with ot.forward():
            pass
        with ot.backward():
            pass
        with ot.optimizer_step():
            pass


def validate(batches):
    with ot.validation():
        for _ in ot.iterations(range(batches)):
            with ot.forward():
                pass


def steps(captured, name="iteration", **wanted):
    return [span["attributes"]["train.step"] for span in captured.named(name, **wanted)]


def test_every_phase():
    with capture(run_name="gpt") as captured, ot.training_loop(model="tiny"):
        with ot.optimizer_init():
            pass
        with ot.checkpoint_load("old"):
            pass
        train(2)
        validate(1)
        with ot.checkpoint_save("new", mode="async"), ot.span("upload", bucket="b"):
            pass
    children = ["optimizer_init", "checkpoint_load", STEP, STEP, ("validation_loop", [BATCH])]
    assert captured.tree() == [("training_loop", [*children, ("checkpoint_save", ["upload"])])]
    attributes = {span["name"]: span["attributes"] for span in reversed(captured.spans)}
    assert attributes["training_loop"] == {"train.rank": 0, "model": "tiny"}
    assert attributes["upload"] == {"train.rank": 0, "bucket": "b"}
    assert attributes["forward"] == {"train.rank": 0, "train.step": 0}
    assert attributes["iteration"] == attributes["forward"] | {
        "train.mode": "train",
        "train.epoch": 0,
    }
    resource = captured.spans[0]["resource"]
    assert resource["service.name"] == "gpt"
    assert {"service.instance.id", "host.name", "process.pid", "train.launch.id"} < resource.keys()
    names = ("rank", "local_rank", "world_size", "replica", "pipeline_stage", "device")
    assert [resource[f"train.{name}"] for name in names] == [0, 0, 1, 0, 0, "cpu"]
    assert not any(key.startswith("gpu.") for key in resource)


def test_a_phase_is_a_decorator_and_has_start_and_stop(warned):
    @ot.forward(layer=1)
    def forward(x):
        return x + 1

    with capture() as captured:
        ot.iteration(7).start()
        assert forward(1) == 2
        ot.backward().start()
        ot.backward().stop()
        ot.iteration().stop()
        with ot.iteration():
            pass
    assert captured.tree() == [
        ("training_loop", [("iteration", ["forward", "backward"]), "iteration"])
    ]
    assert steps(captured) == [7, 8]
    assert all("train.interrupted" not in span["attributes"] for span in captured.spans)
    assert warned() == []


def test_unbalanced_calls_are_mended_with_one_warning(warned):
    with capture() as captured, ot.training_loop():
        ot.backward().stop()
        for _ in range(2):
            ot.iteration().start()
            ot.forward().start()
            ot.forward().start()
    assert captured.tree() == [("training_loop", [("iteration", ["forward", "forward"])] * 2)]
    assert len(warned()) == 1


def test_endless_starts_keep_the_stack_bounded():
    with capture() as captured:
        for number in range(300):
            ot.span(f"span {number}").start()
        assert len(current.threads.machine.recorder.stack) == 100
    assert len(captured.spans) == 300


def test_a_phase_inside_itself_is_one_span():
    with capture() as captured, ot.training_loop(), ot.training_loop(), ot.iteration():
        with ot.forward(), ot.forward(), ot.span("layer"), ot.span("layer"):
            pass
        with ot.iteration(), ot.backward():
            pass
    phases = [("forward", [("layer", ["layer"])]), "backward"]
    assert captured.tree() == [("training_loop", [("iteration", phases)])]


def test_validation_and_checkpoints_inside_the_loop_body_follow_the_iteration(warned):
    with capture() as captured, ot.training_loop():
        for _ in ot.iterations(range(1)):
            with ot.optimizer_step():
                pass
            validate(1)
        with ot.iteration():
            with ot.optimizer_step():
                pass
            with ot.checkpoint_save():
                pass
    assert captured.tree()[0][1] == [
        ("iteration", ["dataloading", "optimizer_step"]),
        ("validation_loop", [BATCH]),
        ("iteration", ["optimizer_step"]),
        "checkpoint_save",
    ]
    assert steps(captured, "validation_loop") + steps(captured, "checkpoint_save") == [1, 2]
    assert warned() == []


def test_iterations_accumulate_and_count_epochs():
    batches = ot.iterations(list("abcde"), accumulate=2)
    with capture() as captured, ot.training_loop():
        assert [*batches, *batches] == list("abcde") * 2
    assert len(batches) == 5
    fetches = Counter(steps(captured, "dataloading"))
    assert fetches == {0: 2, 1: 2, 2: 1, 3: 2, 4: 2, 5: 1}
    assert steps(captured, epoch=1) == [3, 4, 5]


@pytest.mark.parametrize("kept", [False, True], ids=["dropped", "kept"])
@pytest.mark.parametrize("error", [None, ValueError, KeyboardInterrupt])
def test_leaving_the_iterations_early(error, kept, warned):
    def loop():
        keeper = [iter(ot.iterations(range(5)))]
        for batch in keeper[0] if kept else keeper.pop():
            if batch == 1:
                if error:
                    raise error
                break

    with capture() as captured:
        try:
            with ot.training_loop():
                loop()
        except (ValueError, KeyboardInterrupt):
            assert error
    first, last = captured.named("iteration")
    assert (first["status"], last["status"]) == ("UNSET", "ERROR" if error else "UNSET")
    assert last["attributes"].get("train.interrupted", False) == (error is KeyboardInterrupt)
    assert warned() == []


def test_a_failing_loader_fails_its_spans():
    with capture() as captured, pytest.raises(ZeroDivisionError):
        list(ot.iterations(1 / n for n in (1, 0)))
    for name in ("iteration", "dataloading"):
        assert [span["status"] for span in captured.named(name)] == ["UNSET", "ERROR"]


def test_steps_go_on_from_a_resume():
    with capture(first_step=5) as captured, ot.training_loop():
        train(1)
        ot.set_step(20)
        train(1)
        with ot.iteration():
            ot.set_step(numpy.int64(3))
        train(1)
    assert steps(captured) == [5, 20, 21, 3]


@pytest.mark.parametrize(
    "call",
    [
        lambda: ot.set_step(-1),
        lambda: ot.set_step(1.5),
        lambda: ot.iterations([], accumulate=0),
        lambda: ot.checkpoint_save(mode="later"),
        lambda: ot.set_layout(object()),
    ],
)
def test_a_wrong_argument_raises(call):
    with pytest.raises(ValueError, match=r"must be|needs"):
        call()


def test_a_generator_cannot_be_decorated():
    with pytest.raises(TypeError, match="`with` block"):
        ot.instrument(lambda: (yield))


def traces(captured):
    ids = {span["span_id"]: span for span in captured.spans}
    assert len(ids) == len(captured.spans)
    for span in captured.spans:
        assert span["parent_id"] is None or ids[span["parent_id"]]["trace_id"] == span["trace_id"]
    by_trace = {}
    for span in captured.named("iteration", mode="train"):
        by_trace.setdefault(span["trace_id"], []).append(span["attributes"]["train.step"])
    return list(by_trace.values())


@pytest.mark.parametrize(
    ("settings", "count", "accumulate", "sizes"),
    [
        ({}, 45, 1, [20, 20, 5]),
        ({}, 40, 1, [20, 20]),
        ({}, 12, 128, [5, 5, 2]),
        ({"steps_per_trace": 0}, 45, 1, [45]),
        ({"steps_per_trace": 1}, 3, 1, [1, 1, 1]),
    ],
)
def test_traces_are_windows(settings, count, accumulate, sizes):
    with capture(**settings) as captured, ot.training_loop():
        train(count, accumulate)
        validate(1)
    assert [len(trace) for trace in traces(captured)] == sizes
    roots = captured.named("training_loop")
    assert len(roots) == len(sizes)
    assert [root["end_ns"] for root in roots[:-1]] == [root["start_ns"] for root in roots[1:]]


def test_a_long_validation_goes_on_in_linked_traces():
    with capture() as captured, ot.training_loop():
        validate(560)
    traces(captured)
    first, *rest = captured.named("validation_loop")
    counts = Counter(span["parent_id"] for span in captured.named("iteration"))
    assert [counts[span["span_id"]] for span in (first, *rest)] == [50, 500, 10]
    assert first["attributes"]["train.iterations"] == 560
    link = {"trace_id": first["trace_id"], "span_id": first["span_id"]}
    assert [(span["parent_id"], span["links"]) for span in rest] == [(None, [link])] * 2


def test_trace_every_keeps_whole_traces_and_failures_and_all_metrics():
    with capture(steps_per_trace=2, trace_every=3) as captured, ot.training_loop():
        for step in ot.iterations(range(10)):
            ot.log(loss=step)
            try:
                with ot.forward():
                    1 / (step - 3)
            except ZeroDivisionError:
                pass
    assert traces(captured) == [[0, 1], [6, 7]]
    assert [s["attributes"]["train.step"] for s in captured.spans if s["status"] == "ERROR"] == [3]
    assert captured.rows[0]["profiler/loss"] == 4.5


@pytest.mark.parametrize(
    ("detail", "tree"),
    [
        ("iterations", ["iteration", "iteration", ("validation_loop", ["iteration"])]),
        ("loop", ["validation_loop"]),
    ],
)
def test_less_detail_leaves_the_metrics_whole(detail, tree):
    with capture(detail=detail) as captured, ot.training_loop():
        train(2)
        validate(1)
    assert captured.tree() == [("training_loop", tree)]
    assert captured.rows[-1]["profiler/backward_pass_time"] > 0


def test_numpy_and_tensor_values(warned):
    weight = torch.ones(1, requires_grad=True)
    with capture() as captured, ot.training_loop():
        for _ in range(3):
            activation = weight * 2
            scalar, alive = (activation * activation).sum(), weakref.ref(activation)
            values = {
                "a": numpy.float32(0.5),
                "b": numpy.int64(3),
                "c": [numpy.float64(1), numpy.float64(2)],
                "d": scalar,
                "e": torch.ones(1000, 1000),
                "f": None,
            }
            with ot.iteration(), ot.forward(**values):
                ot.log(loss=scalar, half=torch.tensor([[1.5]], dtype=torch.bfloat16))
            del activation, scalar, values
            assert alive() is None
    for span in captured.named("forward"):
        own = {key: value for key, value in span["attributes"].items() if len(key) == 1}
        assert own == {"a": 0.5, "b": 3, "c": (1.0, 2.0), "d": 4.0}
    assert len(captured.named("iteration", loss=4.0, half=1.5)) == 3
    assert [warning.split()[1] for warning in warned()] == ["'e'", "'f'"]


def test_odd_and_huge_values_are_cut_visibly():
    odd = {"nan": float("nan"), "big": 10**30, "file": "caf\udce9", "text": "x" * 100_000}
    with capture() as captured, pytest.raises(ValueError, match="yyy"):  # noqa: SIM117
        with ot.span("n" * 1000, **odd, **{f"k{n}": n for n in range(500)}):
            raise ValueError("y" * (5 << 20))
    [span] = captured.spans
    attributes = span["attributes"]
    assert (attributes["nan"], attributes["big"]) == ("nan", str(10**30))
    assert attributes["file"] == "caf\\udce9"
    assert len(attributes) == 128 + 1
    event = span["events"][0]["attributes"]
    for text, limit in [
        (span["name"], 256),
        (attributes["text"], 4096),
        (event["exception.message"], 4096),
        (event["exception.stacktrace"], 32768),
    ]:
        assert len(text) <= limit
        assert "characters cut]" in text


def test_a_log_after_the_block_belongs_to_its_iteration_or_at_least_to_the_window():
    with capture() as captured, ot.training_loop():
        with ot.iteration():
            pass
        ot.flush()
        ot.log(loss=1.0)
        with ot.iteration():
            ot.log(loss=2.0)
    assert captured.rows[0]["profiler/loss"] == 1.5


def test_the_wall_clock_may_jump(monkeypatch):
    real = time.time_ns
    with capture() as captured, ot.span("across"):
        monkeypatch.setattr(time, "time_ns", lambda: real() - 3600 * 10**9)
        monkeypatch.setattr(time, "time", lambda: real() / 1e9 - 3600)
        time.sleep(0.05)
    assert 0.05 <= captured.spans[0]["duration_s"] < 60
    assert abs(captured.spans[0]["start_ns"] - real()) < 60e9


def test_threads_do_not_mix_their_spans():
    def loop():
        with ot.training_loop():
            for _ in range(50):
                train(1)
                time.sleep(0)

    with capture() as captured:
        ot.init()
        threads = [threading.Thread(target=loop) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert sorted(len(trace) for trace in traces(captured)) == [10] * 3 + [20] * 6
    assert all(children == [STEP] * len(children) for _, children in captured.tree())


def test_two_runs_in_a_process_leave_nothing_behind():
    def ours():
        return [thread for thread in threading.enumerate() if thread.name.startswith("otel_train")]

    before = ours(), psutil.Process().num_fds()
    for name in ("first", "second"):
        ot.instrument(run_name=name)(train)(2)
    ot.shutdown()
    assert set(ours()) <= set(before[0])
    assert psutil.Process().num_fds() <= before[1]
    captured = jobs.recorded()
    assert [span["resource"]["service.name"] for span in captured.named("iteration", step=0)] == [
        "first",
        "second",
    ]
    assert len(traces(captured)) == 2


def test_records_are_freed_without_the_garbage_collector():
    def records():
        return sum(issubclass(type(each), Record) for each in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = records()
        with capture(), ot.training_loop():
            train(200)
            validate(200)
            ot.flush()
            assert records() - before < 10
    finally:
        gc.enable()


def test_init_twice_is_one_run():
    with capture() as captured:
        ot.init(run_name="gpt")
        ot.init(log_every=1)
        train(1)
        ot.init(run_name="gpt")
        train(1)
    assert [span["resource"]["service.name"] for span in captured.named("iteration")] == ["gpt"] * 2
    assert [row["iteration"] for row in captured.rows] == [1, 2]


def test_exporters_get_the_same_spans_and_may_fail(warned):
    class Broken(SpanExporter):
        def export(self, spans):
            raise OSError("token=secret")

    memory = InMemorySpanExporter()
    with capture(exporters=[Broken(), memory]) as captured, ot.training_loop():
        train(3)
    exported = sorted(memory.get_finished_spans(), key=lambda span: span.context.span_id)
    stored = sorted(captured.spans, key=lambda span: span["span_id"])
    assert [
        (span.name, f"{span.context.span_id:016x}", span.start_time, dict(span.attributes))
        for span in exported
    ] == [(span["name"], span["span_id"], span["start_ns"], span["attributes"]) for span in stored]
    assert warned() == ["otel_train: the exporter Broken fails (OSError)"]


@pytest.mark.parametrize(
    "broken",
    [
        "otel_train.record.machine.LoopMachine.log",
        "otel_train.record.loops.OpenLoops.close_iteration",
        "otel_train.record.events.forwards.ForwardEvents.begin",
        "otel_train.export.metrics.meter.Meter.add",
        "otel_train.export.otlp.encoder.Encoder.take",
        "otel_train.store.journal.segments.Journal.append",
        "otel_train.export.metrics.aggregator.Aggregator.add",
    ],
)
def test_a_bug_of_ours_warns_and_training_goes_on(broken, monkeypatch, warned):
    monkeypatch.setattr(broken, lambda *args, **kwargs: 1 / 0)

    @ot.instrument
    def loop():
        for _ in range(5):
            with ot.iteration():
                ot.log(loss=torch.nn.Identity()(1))
        return "finished"

    assert loop() == "finished"
    ot.shutdown()
    assert len([warning for warning in warned() if "internal error" in warning]) == 1
    guard.faults.clear()


def test_capture_raises_a_contained_fault(monkeypatch):
    monkeypatch.setattr("otel_train.record.machine.LoopMachine.log", lambda *args: 1 / 0)
    with pytest.raises(AssertionError, match="contained"), capture(), ot.iteration():
        ot.log(loss=1)
    guard.faults.clear()


def test_switched_off(monkeypatch, tmp_path):
    monkeypatch.setenv("OTEL_SDK_DISABLED", " True ")
    before = threading.active_count(), torch.nn.Module.__call__

    @ot.instrument
    def loop():
        train(2)
        ot.iteration().start().stop()
        with pytest.raises(ZeroDivisionError):
            ot.forward()(lambda: 1 / 0)()
        ot.log(loss=1)
        return threading.active_count(), torch.nn.Module.__call__

    assert loop() == before
    assert list(tmp_path.iterdir()) == []


def test_a_log_alone_starts_no_run():
    ot.log(loss=1)
    assert current.session is None


def test_importing_starts_and_loads_nothing():
    done = jobs.script("""
        import sys, threading
        import otel_train
        print({"torch", "wandb", "grpc"} & sys.modules.keys(), threading.active_count())
    """)
    assert done.stdout == "set() 1\n", done.stderr


def test_a_step_and_a_layout_set_before_the_decorators_settings_hold():
    with capture() as captured:
        ot.set_step(1000)
        ot.set_layout(replica=3)
        ot.instrument(run_name="gpt")(train)(2)
    assert steps(captured) == [1000, 1001]
    assert captured.spans[0]["resource"]["train.replica"] == 3


def test_a_break_at_the_top_of_the_body_is_no_update():
    with capture() as captured, ot.training_loop():
        for _ in range(2):
            for batch in ot.iterations(range(9)):
                if batch == 2:
                    break
                with ot.forward():
                    pass
    assert steps(captured, "forward") == [0, 1, 2, 3]
    assert captured.rows[0]["iteration"] == 4


def test_the_secrets_of_a_checkpoints_url_are_left_out():
    with capture() as captured, ot.checkpoint_load("https://me:pass@host/m.pt?Signature=x"):
        pass
    assert captured.spans[0]["attributes"]["train.checkpoint.path"] == "https://host/m.pt"


def test_an_exception_from_a_signal_handler_passes_through_our_code(monkeypatch):
    def preempted(number, frame):
        raise TimeoutError

    previous = signal.signal(signal.SIGUSR1, preempted)
    monkeypatch.setattr(
        "otel_train.runtime.flusher.Flusher.flush",
        lambda *args: signal.raise_signal(signal.SIGUSR1),
    )
    try:
        with pytest.raises(TimeoutError), ot.training_loop():
            pass
    finally:
        signal.signal(signal.SIGUSR1, previous)
