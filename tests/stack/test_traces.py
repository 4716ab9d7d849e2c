"""A job's spans, read back through Jaeger's API."""

import collections
import math
import uuid

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.stack import scenarios
from tests.stack.spans import (
    cli,
    jaeger_get,
    jaeger_spans,
    search,
    stored_spans,
    tags,
    whole_in_jaeger,
)
from tests.stack.stacks import eventually, http

pytestmark = pytest.mark.stack

PARENTS = {
    "training_loop": None,
    "iteration": "training_loop",
    "dataloading": "iteration",
    "forward": "iteration",
    "backward": "iteration",
    "gradient_sync": "backward",
    "optimizer_step": "iteration",
}


@pytest.fixture(scope="module", params=["http/protobuf", "grpc"])
def run(request, stack, start_run):
    endpoint = stack.url("OTLP_GRPC_PORT" if request.param == "grpc" else "OTLP_HTTP_PORT")
    run = start_run(scenarios.plain, endpoint=endpoint, OTEL_EXPORTER_OTLP_PROTOCOL=request.param)
    run.finish()
    run.traces = eventually(lambda: whole_in_jaeger(stack, run))
    return run


def test_every_span_is_there_under_its_parent(run):
    spans = {(span.trace, span.id): span for span in jaeger_spans(run.traces)}

    for span in spans.values():
        parent = span.parent and spans[span.trace, span.parent]
        if span.name in PARENTS:
            assert (parent and parent.name) == PARENTS[span.name]
    for name in PARENTS.keys() - {"training_loop"}:
        found = sorted((span.rank, span.step) for span in spans.values() if span.name == name)
        assert found == [(rank, step) for rank in (0, 1) for step in range(scenarios.STEPS)], name
    assert len(run.traces) == math.ceil(scenarios.STEPS / 20)


def test_each_rank_is_a_service_of_its_own(run):
    services = {
        (tags(span)["train.rank"], trace["processes"][span["processID"]]["serviceName"])
        for trace in run.traces
        for span in trace["spans"]
    }
    assert services == {(0, "gpt/rank-0"), (1, "gpt/rank-1")}


def test_a_step_is_found_by_run_rank_and_step(stack, run):
    wanted = {"train.run.id": run.run_id, "train.rank": 1, "train.step": 27}

    spans = jaeger_spans(search(stack, run.name, 1, wanted))

    assert {span.step for span in spans if span.name == "iteration"} == set(range(20, 40))
    assert search(stack, run.name, 1, wanted | {"train.step": scenarios.STEPS + 1}) == []
    assert search(stack, run.name, 1, wanted | {"train.run.id": "another"}) == []


@pytest.mark.parametrize("step, is_it", [(5, math.isnan), (6, math.isinf)])
def test_a_loss_that_is_not_finite_can_be_searched_and_fetched(stack, run, step, is_it):
    [found] = search(stack, run.name, 0, {"train.run.id": run.run_id, "train.step": step})
    [trace] = jaeger_get(stack, f"traces/{found['traceID']}")

    iterations = [tags(span) for span in trace["spans"] if span["operationName"] == "iteration"]
    losses = [float(each["train.loss"]) for each in iterations if each["train.step"] == step]
    assert [is_it(loss) for loss in losses] == [True, True]


def steps_in_jaeger(stack, run, rank):
    spans = jaeger_spans(search(stack, run.name, rank, {"train.run.id": run.run_id}))
    return {span.step for span in spans if (span.name, span.rank) == ("iteration", rank)}


def test_a_run_is_visible_while_it_lasts_and_after_it_is_killed(stack, start_run):
    run = start_run(scenarios.endless, endpoint=stack.url("OTLP_HTTP_PORT"))

    def more_steps_than(count):
        steps = steps_in_jaeger(stack, run, 1)
        assert len(steps) > count
        return steps

    early = eventually(lambda: more_steps_than(0))
    later = eventually(lambda: more_steps_than(len(early) + 50))
    assert run.running()
    run.kill()

    assert steps_in_jaeger(stack, run, 1) >= later
    # What the ranks had written but not yet sent is not lost either.
    cli("push", run.runs, "--endpoint", stack.url("OTLP_HTTP_PORT"))
    eventually(lambda: whole_in_jaeger(stack, run))


def test_no_finished_step_is_held_back_by_a_job_that_is_stuck(stack, start_run):
    run = start_run(scenarios.stuck, endpoint=stack.url("OTLP_HTTP_PORT"))

    def all_finished_steps_show():
        for rank in (0, 1):
            assert steps_in_jaeger(stack, run, rank) == set(range(scenarios.STEPS))

    eventually(all_finished_steps_show)
    assert run.running()
    run.kill()
    all_finished_steps_show()


@pytest.mark.timeout(900)
def test_traces_stay_small_and_searchable_in_a_long_run(stack, start_run):
    run = start_run(scenarios.tiny, ranks=4, endpoint=stack.url("OTLP_HTTP_PORT"))
    run.finish()
    recorded = stored_spans(run.runs, with_table=False)
    assert sum(span.name == "iteration" for span in recorded) == 4 * scenarios.TINY_STEPS
    assert max(collections.Counter(span.trace for span in recorded).values()) <= 2000

    def found_whole(step):
        spans = jaeger_spans(
            search(stack, run.name, 2, {"train.run.id": run.run_id, "train.step": step})
        )
        assert (2, step) in {(span.rank, span.step) for span in spans if span.name == "iteration"}
        assert spans == sorted(span for span in recorded if span.trace == spans[0].trace)

    eventually(lambda: found_whole(4321), patience_s=600)
    eventually(lambda: found_whole(scenarios.TINY_STEPS - 1))


def test_a_request_too_large_for_jaeger_is_split(stack):
    request, trace_id = ExportTraceServiceRequest(), uuid.uuid4()
    spans = request.resource_spans.add().scope_spans.add().spans
    for number in range(1, 513):
        span = spans.add(name="large", trace_id=trace_id.bytes, span_id=number.to_bytes(8, "big"))
        span.start_time_unix_nano, span.end_time_unix_nano = 10**18, 10**18 + 1000
        span.attributes.add(key="note").value.string_value = "x" * 16384
    headers = {"content-type": "application/x-protobuf"}
    url = f"{stack.url('OTLP_HTTP_PORT')}/v1/traces"
    assert http("POST", url, data=request.SerializeToString(), headers=headers).ok

    def all_arrived():
        [trace] = jaeger_get(stack, f"traces/{trace_id.hex}")
        assert len(trace["spans"]) == 512

    eventually(all_arrived)
