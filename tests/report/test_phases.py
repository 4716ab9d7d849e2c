"""From a tree of spans to the table of phases."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.diagnose.synthetic import Job
from tests.report.spans import Rank, new_id, ranks_of, report_of

STEP = {"train.step": 0}
PLAIN = {"dataloading": 1.0, "forward": 2.0, "backward": 3.0, "optimizer_step": 1.0}


def phases(*ranks):
    return pytest.approx(report_of(ranks)["ranks"][0]["phases"])


def test_each_moment_goes_to_the_innermost_phase():
    rank = Rank(0, 1)
    iteration = rank.span("iteration", 0, 20, attributes=STEP)
    rank.span("dataloading", 0, 1, iteration)
    rank.span("dataloading", 1, 2, iteration)
    custom = rank.span("my update", 2, 19, iteration)
    optimizer = rank.span("optimizer_step", 3, 18, custom)
    forward = rank.span("forward", 4, 9, optimizer)
    rank.span("collective", 5, 6, rank.span("attention", 4, 7, forward))
    rank.span("gc", 7, 8, forward)
    rank.span("gradient_sync", 14, 16, rank.span("backward", 9, 16, optimizer))

    assert phases(rank) == {
        "dataloading": 2,
        "forward": 4,
        "backward": 5,
        "optimizer_step": 3,
        "other": 3,
        "gradient_sync": 2,
        "collective": 1,
    }


def test_a_total_of_waits_counts_as_collectives():
    rank = Rank(0, 1)
    iteration = rank.span("iteration", 0, 10, attributes=STEP | {"train.wait": 1.0})
    rank.span("forward", 0, 8, iteration, {"train.wait": 5.0})

    assert phases(rank) == {"forward": 3, "other": 1, "collective": 6}


def test_validation_and_checkpoints_are_no_part_of_a_step_even_inside_one():
    rank = Rank(0, 1)
    iteration = rank.span("iteration", 0, 100, attributes=STEP)
    rank.span("forward", 0, 2, iteration)
    loop = rank.span("validation_loop", 2, 62, iteration, STEP)
    more = rank.span("validation_loop", 30, 50, attributes=STEP | {"train.continued": True})
    for parent, start in ((loop, 2), (more, 30)):
        batch = rank.span(
            "iteration", start, start + 9, parent, STEP | {"train.mode": "validation"}
        )
        rank.span("forward", start, start + 9, batch, STEP)
    rank.span("checkpoint_save", 52, 62, loop)
    rank.span("checkpoint_write", 70, 500, rank.span("checkpoint_save", 69, 99, iteration))

    report = report_of([rank])

    assert report["iterations"] == 1
    assert phases(rank) == {"forward": 2, "other": 8}
    assert report["pauses"] == {
        "validation_loop": {"count": 1, "mean": 50},
        "checkpoint_save": {"count": 2, "mean": 20},
    }
    assert report["goodput"]["wall_seconds"] == pytest.approx(100)


def test_time_between_iterations_is_own_work_unless_a_span_explains_it():
    rank = Rank(0, 1)
    rank.iteration(0, 0, PLAIN)
    rank.span("collective", 7, 9)
    rank.span("checkpoint_save", 9, 14)
    rank.iteration(1, 20, PLAIN)

    assert phases(rank) == PLAIN | {"between_iterations": 6 / 2}


def test_warm_up_and_unfinished_steps_are_left_out_of_the_means():
    rank = Rank(0, 1, **{"train.skip_first_steps": 2})
    now = 0
    for step in range(4):
        now = rank.iteration(step, now, {"forward": 50.0 if step < 2 else 1.0})
    rank.iteration(4, now, {"forward": 50.0}, {"train.interrupted": True})

    report = report_of([rank])

    assert report["iterations"] == 4
    assert report["phases"] == {"forward": {"mean": 1, "share": 1}}


def test_a_step_that_is_run_twice_in_one_launch_counts_twice():
    rank, now = Rank(0, 1), 0
    for step in (0, 1, 2, 1, 2, 3):
        now = rank.iteration(step, now, PLAIN)

    assert report_of([rank])["iterations"] == 6


def test_a_failed_step_is_reported_with_its_message():
    rank = Rank(0, 1)
    rank.iteration(1, rank.iteration(0, 0, PLAIN), PLAIN)
    rank.spans[-1].status.code, rank.spans[-1].status.message = 2, "out of memory"

    report = report_of([rank])

    assert report["verdict"][0] == "Rank 0 failed at step 1."
    assert report["failures"] == [
        {"rank": 0, "step": 1, "message": "out of memory", "kind": "exception", "host": "node0"}
        | {"phase": "other", "code": [], "signal": None, "cause": None}
    ]


def test_tokens_and_gpu_readings_reach_the_diagnosis():
    job = Job.healthy(4, 30)
    job.work["backward"][1:3] += [[0.05], [0.09]]
    job.layout_known = True
    job.tokens[:], job.temperature_c[:] = [[100], [160], [100], [100]], [[60], [60], [90], [60]]
    job.throttled["thermal"] = job.temperature_c > 80

    stragglers = report_of(ranks_of(job))["stragglers"]

    assert [(s["rank"], s["cause"]) for s in stragglers] == [(2, "gpu_throttled"), (1, "tokens")]
    assert "runs at 90 C against 60 C" in stragglers[0]["evidence"]


def test_clocks_that_disagree_change_nothing():
    job = Job.healthy(4, 30)
    job.work["optimizer_step"][2] += 0.05

    true, skewed = (report_of(ranks_of(job, clock_skew=skew)) for skew in (0.0, 1000.0))

    assert skewed["verdict"] == true["verdict"]
    assert skewed["goodput"]["ratio"] == pytest.approx(true["goodput"]["ratio"], rel=1e-4)


@settings(derandomize=True, deadline=None, database=None, max_examples=20)
@given(st.integers(0, 2**32))
def test_order_batching_and_repeats_change_nothing(seed):
    job = Job.healthy(3, 12)
    job.work["forward"][1] += 0.1
    ranks = list(ranks_of(job))
    expected = report_of(ranks)
    rng = random.Random(seed)
    repeats = 0
    for rank in ranks:
        spans = list(rank.spans)
        again = rng.sample(spans, rng.randrange(1, 20))
        repeats += len(again)
        rank.requests = []
        rank.next_request()
        for span in rng.sample(spans + again, len(spans + again)):
            if rng.random() < 0.2:
                rank.next_request()
            attributes = rng.sample(list(span.attributes), len(span.attributes))
            copy = rank.spans.add()
            copy.CopyFrom(span)
            copy.ClearField("attributes")
            copy.attributes.extend(attributes)

    report = report_of(rng.sample(ranks, 3))

    assert report.pop("notes") == [f"Left out {repeats} repeated spans."]
    assert report["verdict"] == expected["verdict"]
    for row, expected_row in zip(report["ranks"], expected["ranks"], strict=True):
        assert row["phases"] == pytest.approx(expected_row["phases"])


def test_spans_that_are_their_own_ancestors_are_left_out():
    rank = Rank(0, 1)
    rank.iteration(0, 0, PLAIN)
    ids = [new_id() for _ in range(3)]
    for at in range(3):
        rank.span("forward", 1, 2, ids[at - 1], span_id=ids[at])

    assert phases(rank) == PLAIN
