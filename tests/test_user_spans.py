"""The user's own OpenTelemetry spans."""

import threading
import time

import pytest
import torch.distributed as dist
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

import otel_train as ot
from otel_train.runtime import current
from otel_train.runtime.ranks import store
from otel_train.testing import capture
from tests import jobs
from tests.models import evaluate, loader, setup, update
from tests.receiver import Receiver, eventually


@pytest.fixture
def tracer():
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(ot.span_processor())
    return provider.get_tracer("mine")


def test_they_nest_under_the_open_phase(tracer):
    with capture() as captured:
        with ot.training_loop(), ot.iteration():
            with (
                ot.forward(),
                tracer.start_as_current_span("attention", attributes={"x": float("inf")}),
            ):
                tracer.start_span("softmax").end()
            tracer.start_span("logging").end()
        assert not trace.get_current_span().get_span_context().is_valid
    iteration = ("iteration", [("forward", [("attention", ["softmax"])]), "logging"])
    assert captured.tree() == [("training_loop", [iteration])]
    assert len({span["trace_id"] for span in captured.spans}) == 1
    [attention] = captured.named("attention")
    assert attention["attributes"] == {"x": "inf", "train.rank": 0}
    assert attention["resource"]["train.run.id"] == captured.spans[0]["resource"]["train.run.id"]


def test_they_hang_under_what_is_exported(tracer):
    with capture(detail="iterations") as captured, ot.iteration(), ot.forward():
        tracer.start_span("attention").end()
    assert captured.tree() == [("training_loop", [("iteration", ["attention"])])]


def test_they_keep_their_parent_while_the_hooks_are_in_doubt(tracer):
    """A window can end at a fetch that only later turns out to be validation, or the last."""

    def traced(batches):
        collate = batches.collate_fn
        batches.collate_fn = lambda samples: tracer.start_span("read").end() or collate(samples)
        return batches

    @ot.instrument
    def train():
        model, optimizer = setup()
        for _ in range(3):
            for batch in traced(loader(2)):
                update(model, optimizer, batch)
            evaluate(model, traced(loader(2)))

    with capture(steps_per_trace=2) as captured:
        train()
    assert [captured.parent(span)["name"] for span in captured.named("read")] == [
        "dataloading"
    ] * 12
    for span in captured.spans:
        assert span["parent_id"] is None or captured.parent(span)["trace_id"] == span["trace_id"]


def starts_spans_while_the_store_connects(rank):
    connect, trained = store.StoreAddress.connect, threading.Event()
    store.StoreAddress.connect = lambda address: trained.wait() and connect(address)
    waits, sleep, me = [], time.sleep, threading.current_thread()
    time.sleep = lambda s: (waits.append(s) if threading.current_thread() is me else None, sleep(s))
    tracer = TracerProvider(shutdown_on_exit=False).get_tracer("mine")
    with ot.training_loop():
        with ot.iteration():
            early, waited = tracer.start_span("early"), bool(waits)
        trained.set()
        eventually(lambda: current.session.membership.identity)
        with ot.iteration():
            late = tracer.start_span("late")
    dist.barrier()
    return waited, early.parent is not None, late.parent is not None


def test_starting_one_never_waits_for_the_store():
    assert jobs.run(starts_spans_while_the_store_connects, 2).results == [(False, False, True)] * 2


def sends_spans_while_the_store_connects(rank):
    connect, trained = store.StoreAddress.connect, threading.Event()
    store.StoreAddress.connect = lambda address: trained.wait() and connect(address)
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(ot.span_processor())
    tracer = provider.get_tracer("mine")
    with ot.training_loop():
        with ot.iteration(), tracer.start_as_current_span("outer"):
            tracer.start_span("inner").end()
        tracer.start_span("between").end()
        trained.set()
    dist.barrier()


def test_spans_from_before_the_ranks_met_are_in_the_ranks_trace():
    jobs.run(sends_spans_while_the_store_connects, 2)
    captured = jobs.recorded()
    parents = {"inner": "outer", "outer": "iteration", "between": "training_loop"}
    for name, parent in parents.items():
        assert [captured.parent(span)["name"] for span in captured.named(name)] == [parent] * 2
    assert len({span["trace_id"] for span in captured.spans}) == 1


def test_large_spans_arrive_beside_small_ones_over_grpc(tracer):
    with Receiver("grpc") as receiver:
        ot.init(endpoint=receiver.url)
        with ot.training_loop():
            for _ in ot.iterations(range(512)):
                tracer.start_span("large", attributes={"text": "x" * (16 << 10)}).end()
            with pytest.raises(ValueError, match="yyy"), tracer.start_as_current_span("huge"):
                raise ValueError("y" * (5 << 20))
        assert ot.flush(60)
        ot.shutdown()
    received = receiver.received()
    assert len(received.named("large")) == len(received.named("dataloading")) == 512
    assert (
        "characters cut]"
        in received.named("huge")[0]["events"][0]["attributes"]["exception.message"]
    )


@pytest.mark.parametrize("order", ["provider first", "tracing first"])
def test_the_global_provider_stays_the_applications(order):
    done = jobs.script(
        """
        import sys
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import SimpleSpanProcessor
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

        memory, provider = InMemorySpanExporter(), TracerProvider()
        provider.add_span_processor(SimpleSpanProcessor(memory))
        if sys.argv[1] == "provider first":
            trace.set_tracer_provider(provider)
        import otel_train as ot
        ot.init()
        ot.init()
        if sys.argv[1] == "tracing first":
            trace.set_tracer_provider(provider)
        assert trace.get_tracer_provider() is provider
        with ot.iteration():
            trace.get_tracer("mine").start_span("mine").end()
        [span] = memory.get_finished_spans()
        print(f"{span.parent.span_id:016x}")
        """,
        order,
    )
    captured = jobs.recorded()
    assert (done.stdout.strip(), done.stderr) == (captured.named("iteration")[0]["span_id"], "")
    assert captured.tree() == [("training_loop", ["iteration"])]


def test_writes_to_the_current_span_reach_the_users_own(tracer):
    with capture() as captured, tracer.start_as_current_span("job"), ot.training_loop():
        trace.get_current_span().set_attribute("seen", True)
    assert captured.named("job")[0]["attributes"]["seen"]


# The caller's trace

CALLER = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


def roots(captured):
    return [span for span in captured.spans if span["parent_id"] is None and span["name"] != "job"]


def linked(span):
    return [(link["trace_id"], link["span_id"]) for link in span["links"]]


@pytest.mark.parametrize("valid", [True, False])
def test_each_trace_is_linked_to_traceparent(monkeypatch, valid):
    monkeypatch.setenv("TRACEPARENT", "00-{}-{}-01".format(*CALLER)[: None if valid else 30])
    with capture(steps_per_trace=2) as captured:
        with ot.checkpoint_load():
            pass
        for _ in ot.iterations(range(5)):
            pass
    assert [linked(span) for span in roots(captured)] == [[CALLER] * valid] * 4


def test_each_trace_is_linked_to_the_span_that_its_loop_began_in(tracer):
    with capture(steps_per_trace=2) as captured:
        for _ in range(2):
            with tracer.start_as_current_span("job"), ot.span("set-up"), ot.training_loop():
                for _ in ot.iterations(range(4)):
                    pass
    for job in captured.named("job"):
        ids = job["trace_id"], job["span_id"]
        names = [span["name"] for span in roots(captured) if linked(span) == [ids]]
        assert sorted(names) == ["set-up", "training_loop", "training_loop"]


def test_spans_that_begin_after_the_loop_get_links_and_keep_what_is_theirs(tracer):
    """So it is under `otel-train run`, where the loop is open from the import of torch on."""
    model, optimizer = setup()
    model.register_forward_hook(lambda *args: tracer.start_span("my_layer").end())

    @ot.instrument
    def train():
        with tracer.start_as_current_span("job"):
            for _ in range(2):
                with tracer.start_as_current_span("epoch") as epoch:
                    for batch in loader(4):
                        update(model, optimizer, batch)
                        assert trace.get_current_span() is epoch
                    with ot.span("mine"):
                        trace.get_current_span().add_event("done")
            tracer.start_span("upload").end()

    with capture(steps_per_trace=2) as captured:
        train()
        assert not trace.get_current_span().get_span_context().is_valid
    for name, parents in {"my_layer": ["forward"] * 8, "epoch": ["job"] * 2}.items():
        assert [captured.parent(span)["name"] for span in captured.named(name)] == parents
    assert captured.parent(captured.named("upload")[0])["name"] == "job"
    first, second = ((e["trace_id"], e["span_id"]) for e in captured.named("epoch"))
    assert [linked(span)[0] for span in captured.named("training_loop")] == [first] * 2 + [
        second
    ] * 2
    assert [[e["name"] for e in span["events"]] for span in captured.named("epoch")] == [
        ["done"]
    ] * 2


@pytest.mark.slow
def test_under_the_command_a_span_in_forward_is_its_child_and_traces_lead_to_the_caller():
    text = """
        import torch
        from opentelemetry.sdk.trace import TracerProvider

        tracer = TracerProvider().get_tracer("mine")

        class Net(torch.nn.Linear):
            def forward(self, x):
                with tracer.start_as_current_span("my_layer") as span:
                    print(f"{span.parent.span_id:016x}")
                    return super().forward(x)

        model = Net(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with tracer.start_as_current_span("job") as job:
            for x in torch.utils.data.DataLoader(torch.randn(8, 4), 2):
                model(x).sum().backward()
                optimizer.step()
        print(f"{job.context.trace_id:032x}")
    """
    env = {"TRACEPARENT": f"00-{'a' * 32}-{'b' * 16}-01"}
    done = jobs.script(text, launcher=["-m", "otel_train", "run"], env=env)
    *parents, job = done.stdout.split()
    captured = jobs.recorded()
    assert parents == [span["span_id"] for span in captured.named("forward")]
    [loop] = captured.named("training_loop")
    assert {trace_id for trace_id, _ in linked(loop)} == {"a" * 32, job}
