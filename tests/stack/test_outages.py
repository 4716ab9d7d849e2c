"""Parts of the stack die while a job runs."""

import json

import pytest

from tests.stack import scenarios
from tests.stack.spans import cli, jaeger_spans, search, stored_spans, whole_in_jaeger
from tests.stack.stacks import eventually

pytestmark = [pytest.mark.stack, pytest.mark.timeout(600)]


@pytest.fixture(autouse=True)
def repair(stack):
    yield
    stack.start("jaeger")
    stack.start("collector")


def report(run, path):
    return json.loads(cli("report", path, "--json", "--run", run.run_id))


def test_killing_the_collector_in_mid_run_loses_no_span(stack, start_run, tmp_path):
    run = start_run(scenarios.endless, endpoint=stack.url("OTLP_HTTP_PORT"))

    def in_jaeger():
        return jaeger_spans(search(stack, run.name, 0, {"train.run.id": run.run_id}))

    def journalled():
        return stored_spans(run.runs, with_table=False)

    def wait_for_more(spans, than):
        def grown():
            count = len(spans())
            assert count > than + 500
            return count

        return eventually(grown)

    wait_for_more(in_jaeger, than=0)
    stack.kill("collector")
    recorded = wait_for_more(journalled, than=len(journalled()))
    assert len(in_jaeger()) < recorded
    stack.start("collector")
    wait_for_more(in_jaeger, than=recorded)
    run.finish()

    eventually(lambda: whole_in_jaeger(stack, run))
    # The files hold the other tests' runs as well.
    stack.copy_span_files(tmp_path / "files")
    assert stored_spans(tmp_path / "files") >= stored_spans(run.runs)
    from_files, from_journals = report(run, tmp_path / "files"), report(run, run.runs)
    assert from_journals["iterations"] > 50
    for key in ("run_id", "world_size", "iterations", "phases", "stragglers", "goodput"):
        assert from_files[key] == from_journals[key], key


def test_spans_wait_on_the_collectors_disk_for_jaeger_and_then_stay_in_jaeger(stack, start_run):
    stack.stop("jaeger")
    run = start_run(scenarios.plain, endpoint=stack.url("OTLP_HTTP_PORT"))
    run.finish()
    # The job has gone, so nobody will send its spans again.
    stack.kill("collector")

    stack.start("jaeger")
    stack.start("collector")
    eventually(lambda: whole_in_jaeger(stack, run))

    stack.stop("collector")
    stack.stop("jaeger")
    stack.start("jaeger")
    whole_in_jaeger(stack, run)
