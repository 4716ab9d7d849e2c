"""Long runs: what pooling keeps, and what a stall or a straggler is said to cost."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from otel_train.diagnose.table import goodput
from otel_train.diagnose.table.timings import NONFINITE
from tests.diagnose.synthetic import Job, diagnose, table_of

SMALL = {"columns": 128, "at_once": 37}


def spent(timings, **options):
    return goodput.account([goodput.launch_time(table_of(timings, **options))])


@given(st.integers(1, 60), st.integers(1, 70), st.integers(0, 99))
def test_a_lasting_nan_is_dated_the_same_however_the_rows_arrive(steps, at_once, seed):
    losses = np.random.default_rng(seed).choice(["finite", "nan", "nan", "unread"], (3, steps))
    in_a_row, expected = np.full(losses.shape, np.nan), [np.nan] * 3
    for rank in range(3):
        count = 0
        for step in np.flatnonzero(losses[rank] != "unread"):
            in_a_row[rank, step] = count = count + 1 if losses[rank, step] == "nan" else 0
            expected[rank] = {0: np.nan, 1: step}.get(count, expected[rank])
    timings = Job.healthy(3, steps).timings()
    timings.tables[NONFINITE] = in_a_row

    np.testing.assert_array_equal(table_of(timings, 16, at_once).nonfinite_since, expected)


@given(st.integers(1, 120), st.integers(2, 20), st.integers(3, 130), st.integers(0, 99))
def test_pooled_columns_are_the_means_of_the_steps_that_they_name(steps, columns, at_once, seed):
    job = Job.healthy(3, steps, seed=seed, spikes=0.1)
    job.first_step, rng = 5, np.random.default_rng(seed)
    job.tokens = np.where(rng.random(job.shape) < 0.5, rng.integers(9, size=job.shape), np.nan)
    timings = job.timings()

    table = table_of(timings, columns, at_once)
    whole = table.whole()

    assert whole.columns <= columns + 1
    assert [*whole.first_steps, steps + 5] == [5, *(whole.last_steps + 1)]
    for name in ("forward", "train.tokens"):
        parts = np.split(np.ma.masked_invalid(timings[name]), whole.first_steps[1:] - 5, axis=1)
        expected = np.transpose([part.mean(axis=1).filled(np.nan) for part in parts])
        np.testing.assert_allclose(whole[name], expected, rtol=1e-5)
    np.testing.assert_allclose(table.sums("forward"), timings["forward"].sum(axis=1), rtol=1e-6)


@pytest.mark.parametrize(("communication_s", "costs_s"), [(0.004, []), (0.2, [0.2])])
def test_ranks_that_take_turns_at_being_last_are_no_slow_network(communication_s, costs_s):
    job = Job.healthy(64, 3000, spikes=0.02)
    job.communication_s = communication_s

    findings = diagnose(job.timings(), **SMALL).findings

    found_s = [each.seconds_per_step for each in findings if each.kind == "communication_bound"]
    assert found_s == pytest.approx(costs_s, rel=0.1)


@pytest.mark.parametrize("seed", range(5))
def test_a_long_healthy_run_gets_no_remark(seed):
    diagnosis = diagnose(Job.healthy(8, 5000, seed=seed, spikes=0.005).timings(), **SMALL)

    assert diagnosis.stragglers == diagnosis.findings == diagnosis.doubts == []


def test_pooling_keeps_a_straggler_a_single_stall_and_the_goodput():
    job = Job.healthy(4, 5000)
    job.work["backward"][1, 2000:] += 0.03
    job.work["forward"][:, 777] += 30
    job.work["dataloading"][3, 1234] += 9

    exact, pooled = diagnose(job.timings()), diagnose(job.timings(), **SMALL)

    [straggler] = pooled.stragglers
    assert (straggler.rank, straggler.phase, straggler.last_step) == (1, "backward", 4999)
    assert straggler.first_step == pytest.approx(2000, abs=64)
    assert straggler.cost_seconds == pytest.approx(exact.stragglers[0].cost_seconds, rel=0.05)
    assert [(s.step, s.ranks) for s in pooled.stalls] == [(777, [0, 1, 2, 3]), (1234, [3])]
    assert spent(job.timings(), **SMALL).lost_seconds == pytest.approx(
        spent(job.timings()).lost_seconds, rel=1e-3
    )


def test_pooling_keeps_what_only_single_steps_show():
    job = Job.healthy(4, 5000)
    job.work["forward"] *= np.random.default_rng(0).uniform(0.2, 4, job.shape)

    assert [f.kind for f in diagnose(job.timings(), **SMALL).findings] == ["workload_imbalance"]


def test_a_rank_that_stalls_rarely_in_a_long_run_is_named():
    job = Job.healthy(4, 10_000)
    job.work["dataloading"][2, 300::700] += 20

    diagnosis = diagnose(job.timings(), **SMALL)

    assert [(s.rank, s.intermittent) for s in diagnosis.stragglers] == [(2, True)]
    assert diagnosis.stragglers[0].cost_seconds == pytest.approx(14 * 20, rel=0.05)


@pytest.mark.parametrize("phase", ["gradient_sync", "collective", "forward"])
@pytest.mark.parametrize("ranks", [1, 4])
@pytest.mark.parametrize("stalled", [[40], [0], [99], [40, 41, 42]])
def test_a_hang_or_an_outage_that_ended_is_not_useful(phase, ranks, stalled):
    timings = Job.healthy(ranks, 100, noise=0).timings()
    timings.tables[phase][:, stalled] += 24 / len(stalled)

    found = spent(timings)

    assert found.lost_seconds["stalls"] == pytest.approx(24)
    assert found.ratio == pytest.approx(9.9 / 34.4)
    assert sorted((s.step, s.phase) for s in diagnose(timings).stalls) == [
        (n, phase) for n in stalled
    ]


def test_steps_that_stay_longer_are_no_stalls():
    job = Job.healthy(2, 330)
    job.work["forward"][:, 170:] += 1.0

    assert "stalls" not in spent(job.timings()).lost_seconds


@pytest.mark.parametrize("late_rank", [0, 1])
def test_a_rank_that_is_late_between_steps_costs_the_same_whichever_it_is(late_rank):
    timings = Job.healthy(2, 100, noise=0).timings()
    timings.tables["between_iterations"][late_rank] += 0.04
    timings.tables["gradient_sync"][1 - late_rank] += 0.04

    assert spent(timings).lost_seconds == pytest.approx({"dataloading": 0.5, "stragglers": 4})


@pytest.mark.parametrize(("ranks", "noise"), [(2, 0.03), (4, 0.06), (64, 0.05)])
@pytest.mark.parametrize("varies", [False, True])
def test_a_stragglers_cost_is_what_the_steps_grow_by(ranks, noise, varies):
    job, healthy = (Job.healthy(ranks, 400, noise=noise) for _ in range(2))
    job.work["dataloading"][1] += (
        np.random.default_rng(0).uniform(0.01, 0.03, 400) if varies else 0.02
    )

    [straggler] = diagnose(job.timings()).stragglers

    growth_s = (job.step_s() - healthy.step_s()).mean()
    assert straggler.seconds_per_step == pytest.approx(growth_s, rel=0.1)
    assert straggler.cost_seconds == pytest.approx(400 * growth_s, rel=0.1)
    assert straggler.excess_seconds_per_step == pytest.approx(0.02, rel=0.1)


def test_extra_work_that_hides_behind_communication_costs_only_the_rest():
    job = Job.healthy(4, 200, noise=0.005)
    job.communication_s = 0.02
    job.work["backward"][1, 100:] += 0.012
    timings = job.timings()
    timings.tables["gradient_sync"][:, 100:] -= 0.008

    [straggler] = diagnose(timings).stragglers

    assert straggler.seconds_per_step == pytest.approx(0.004, abs=0.0006)
    assert re.search(r"would save only [34]\.\d ms of those 1[12]\.\d ms", straggler.evidence)


@pytest.mark.parametrize("elsewhere_s", [0, 0.002, 0.012, -0.012])
def test_the_headline_agrees_with_the_numbers_under_it(elsewhere_s):
    job = Job.healthy(2, noise=0.01)
    job.work["backward"][1] += 0.031
    job.work["forward"][1] += elsewhere_s

    said = diagnose(job.timings()).stragglers[0].statement()

    adds, own, peers = map(float, re.findall(r"([\d.]+) ms", said.headline + said.evidence)[:3])
    assert adds == pytest.approx(own - peers, abs=1.2)
