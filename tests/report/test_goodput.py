import numpy as np
import pytest

from tests.diagnose.synthetic import Job
from tests.report.spans import Rank, ranks_of, report_of

STEP = {"dataloading": 0.25, "forward": 0.25, "backward": 0.5}


def steps(rank, numbers, now):
    for step in numbers:
        now = rank.iteration(step, now, STEP)
    return now


def parts(ranks):
    goodput = report_of(ranks)["goodput"]
    found = {"useful": goodput["useful_seconds"], **goodput["lost_seconds"]}
    assert sum(found.values()) == pytest.approx(goodput["wall_seconds"])
    assert goodput["ratio"] == pytest.approx(found["useful"] / goodput["wall_seconds"])
    return pytest.approx({cause: s for cause, s in found.items() if s > 1e-5}, abs=1e-5)


def test_every_cause_across_two_launches():
    first = Rank(0, 1, launch="z")
    now = steps(first, range(20), 4)
    first.span("checkpoint_save", now, now + 3)
    first.span("validation_loop", now + 3, now + 5)
    steps(first, range(20, 27), now + 6)
    second = Rank(0, 1, launch="a", born=137)
    second.span("checkpoint_load", 139, 141)
    steps(second, range(20, 40), 142)

    assert parts([second, first]) == {
        "useful": 40 * 0.75,
        "dataloading": 40 * 0.25,
        "startup": 4 + 3,
        "checkpoints": 3 + 2,
        "validation": 2,
        "repeated_steps": 7,
        "downtime": 100,
        "other": 1,
    }


@pytest.mark.parametrize("ranks", [2, 5])
@pytest.mark.parametrize("phase", ["dataloading", "backward"])
def test_a_stragglers_excess_is_lost_in_full(ranks, phase):
    job = Job.healthy(ranks, 50, noise=0)
    job.work[phase][1] += 0.2

    assert parts(ranks_of(job)) == {
        "useful": 50 * 0.099,
        "dataloading": 50 * 0.005,
        "stragglers": 50 * 0.2,
        "startup": 1,
    }


def test_waiting_for_one_ranks_checkpoint_is_checkpoint_time():
    waiter, saver = Rank(0, 2), Rank(1, 2)
    now = waiter.iteration(10, steps(waiter, range(10), 0), STEP | {"gradient_sync": 5.0})
    steps(waiter, range(11, 20), now)
    saver.span("checkpoint_save", steps(saver, range(10), 0), 15)
    steps(saver, range(10, 20), 15)

    assert parts([waiter, saver]) == {"useful": 15, "dataloading": 5, "checkpoints": 5}


def test_a_slow_first_step_is_start_up():
    rank = Rank(0, 1, **{"train.skip_first_steps": 1})
    steps(rank, range(1, 10), rank.iteration(0, 2, STEP | {"forward": 30.25}))

    assert parts([rank]) == {"useful": 7.5, "dataloading": 2.5, "startup": 32}


def test_compilation_is_taken_out_of_whatever_holds_it():
    rank = Rank(0, 1, **{"train.skip_first_steps": 1})
    rank.span("compile", 10, 30, rank.span("validation_loop", 9, 31))
    now = rank.iteration(0, 32, STEP | {"forward": 60.25})
    rank.span("compile", 33, 92.5, rank.spans[-3].span_id)
    now = steps(rank, range(1, 10), now)
    rank.span("compile", now, now + 5, rank.span("validation_loop", now, now + 7))

    assert parts([rank]) == {
        "useful": 7.5,
        "dataloading": 2.5,
        "startup": 9 + 1 + 0.5,
        "compile": 20 + 59.5 + 5,
        "validation": 2 + 2,
    }


def test_traces_that_were_not_kept_are_not_lost_time():
    rank = Rank(0, 1, **{"train.trace_every": 5})
    for first in (0, 50, 100):
        steps(rank, range(first, first + 10), first)

    assert parts([rank]) == {"useful": 110 * 0.75, "dataloading": 110 * 0.25}


def test_steps_that_the_size_cap_removed_are_not_start_up():
    rank = Rank(0, 1, **{"train.first_step": 0})
    steps(rank, range(1000, 1020), 1005)

    assert parts([rank]) == {"useful": 1020 * 0.75, "dataloading": 1020 * 0.25, "startup": 5}


@pytest.mark.parametrize("seed", range(10))
def test_the_parts_add_up_to_the_time_that_passed(seed):
    rng = np.random.default_rng(seed)
    ranks, born, first_step = [], 0.0, 0
    for launch in range(rng.integers(1, 4)):
        job = Job.healthy(rng.integers(1, 5), rng.integers(1, 30), seed=seed, spikes=0.1)
        job.first_step = first_step
        options = {"launch": str(launch), "train.skip_first_steps": int(rng.integers(3))}
        ranks += ranks_of(job, born=born, start=born + 2, **options)
        end = born + 2 + sum(job.seconds().values()).sum(axis=1).max()
        born, first_step = end + rng.uniform(0, 9), first_step + int(rng.integers(job.shape[1]))

    goodput = report_of(ranks)["goodput"]

    assert goodput["useful_seconds"] + sum(goodput["lost_seconds"].values()) == pytest.approx(end)


def test_frequent_slow_saves_are_a_finding():
    rank, now = Rank(0, 1), 0
    for first in range(0, 30, 10):
        now = steps(rank, range(first, first + 10), now) + 4
        rank.span("checkpoint_save", now - 4, now)

    findings = {finding["kind"]: finding for finding in report_of([rank])["findings"]}

    assert findings["checkpoint_stall"]["seconds_per_step"] == pytest.approx(0.4)
