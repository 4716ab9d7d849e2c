"""Steps that get slower, for good or for a while, and what is too small or too noisy to say."""

import numpy as np
import pytest

from otel_train.base import schema
from otel_train.diagnose import changes, diagnosis
from otel_train.diagnose.table import goodput
from tests.diagnose.synthetic import USUAL_S, Job, diagnose, table_of


def slowdowns(timings, **options):
    return [each for each in diagnose(timings, **options).findings if each.kind == "slowdown"]


@pytest.mark.parametrize("seed", range(30))
def test_the_edges_and_levels_of_any_two_jumps_are_found(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(40, 300, size=3)
    series = np.repeat([1, 2, 1.4], lengths) + rng.normal(0, 0.03, lengths.sum())
    series[rng.integers(len(series))] += 50

    pieces = changes.fit(series).pieces

    edges = [piece.start for piece in pieces[1:]]
    assert all(min(abs(edge - true) for edge in edges) <= 1 for true in lengths.cumsum()[:2])
    fitted = np.concatenate([piece.values for piece in pieces])
    assert np.median(np.abs(fitted - np.repeat([1, 2, 1.4], lengths))) < 0.02


@pytest.mark.parametrize("ranks", [1, 2, 8])
def test_a_spell_that_has_passed_is_dated_and_lost(ranks):
    job = Job.healthy(ranks, 450)
    job.work["backward"][:, 150:300] += 0.04

    [found] = slowdowns(job.timings())

    assert (found.first_step, found.last_step, found.phase) == (150, 299, "backward")
    assert found.cost_seconds == pytest.approx(6, rel=0.05)
    assert found.summary == "The steps were slower from step 150 to 299, in backward."
    lost = goodput.account([goodput.launch_time(table_of(job.timings()))]).lost_seconds
    assert lost["slowdowns"] == pytest.approx(6, rel=0.08)


def grown_at_step_200(job):
    job.work["forward"][:, 200:] += 0.05
    timings = job.timings()
    timings.ranks.model_changes = (200,)
    return timings


@pytest.mark.parametrize("noise_s", [0, 0.02, 0.05])
@pytest.mark.parametrize("seed", range(5))
def test_a_model_that_has_grown_is_no_slowdown_and_no_loss(seed, noise_s):
    job = Job.healthy(1, 400)
    job.work["forward"] += np.random.default_rng(seed).exponential(noise_s, 400)
    timings = grown_at_step_200(job)

    assert "slowdown" in diagnose(timings).checked and not slowdowns(timings)
    lost = goodput.account([goodput.launch_time(table_of(timings))]).lost_seconds
    assert not lost.get("slowdowns")


def test_a_slowdown_of_the_grown_model_is_found():
    job = Job.healthy(1, 400)
    job.work["backward"][:, 300:] += 0.08
    [found] = slowdowns(grown_at_step_200(job))
    assert (found.first_step, found.last_step, found.phase) == (300, 399, "backward")
    assert found.cost_seconds == pytest.approx(8, rel=0.05)


def test_the_speed_is_unchecked_if_the_weights_change_too_often_to_compare():
    timings = Job.healthy(1, 100).timings()
    timings.ranks.model_changes = (25, 50, 75)
    assert "slowdown" not in diagnose(timings).checked


def test_the_check_and_the_goodput_share_one_search_for_spells(monkeypatch):
    searched = []
    monkeypatch.setattr(changes, "fit", lambda s, fit=changes.fit: searched.append(s) or fit(s))
    table = table_of(Job.healthy(4, 300).timings())
    diagnosis.diagnose(table)
    goodput.launch_time(table)
    assert [len(series) for series in searched] == [300]

    table.add(np.arange(4), np.array([[0] * 4, [300] * 4, [0.1] * 4]), [schema.OTHER])
    goodput.launch_time(table)
    assert [len(series) for series in searched] == [300, 301]


def test_a_spell_of_slow_loading_is_lost_only_once():
    job = Job.healthy(1, 450)
    job.work["dataloading"][:, 150:300] += 0.04
    lost = goodput.account([goodput.launch_time(table_of(job.timings()))]).lost_seconds
    assert lost.get("slowdowns", 0) < 0.2 and lost["dataloading"] > 6


def test_two_spells_are_one_finding_also_in_a_pooled_run():
    job = Job.healthy(4, 20_000)
    job.work["forward"][:, 3000:5000] += 0.05
    job.work["forward"][:, 12_000:17_000] += 0.03

    [found] = slowdowns(job.timings(), columns=512)

    assert (found.first_step, found.last_step) == pytest.approx((12_000, 17_000), abs=70)
    assert found.cost_seconds == pytest.approx(250, rel=0.05) and "slow too" in found.evidence


@pytest.mark.parametrize("start", [0, 75])
def test_a_ramp_has_its_true_start_and_size(start):
    job = Job.healthy(1, 150, noise=0.01)
    job.work["forward"][:, start:] += np.linspace(0, 0.1, 150 - start)

    [found] = slowdowns(job.timings())

    assert found.first_step == pytest.approx(start, abs=6 if start else 0)
    assert found.cost_seconds == pytest.approx(0.05 * (150 - start), rel=0.08)
    assert "crept in" in found.evidence and found.last_step == 149


@pytest.mark.parametrize("seed", range(10))
def test_a_steep_curve_never_begins_below_its_values(seed):
    noise = np.random.default_rng(seed).uniform(0.5, 1.5, 60)
    series = 0.001 + np.linspace(0, 1, 60) ** 2 * noise
    assert min(piece.first for piece in changes.fit(series).pieces) >= series.min()


def test_half_a_step_more_in_one_phase_is_no_swing_of_the_cores():
    job = Job.healthy(1)
    job.work["forward"][:, 50:] += 0.05
    timings = job.timings()
    timings.tables[schema.HOST_CPU] = np.ones(job.shape)
    assert [each.first_step for each in slowdowns(timings)] == [50]


@pytest.mark.parametrize(("noise", "found"), [(0.02, 1), (0.6, 0)])
def test_a_small_change_is_judged_against_the_runs_own_noise(noise, found):
    job = Job.healthy(1, 600, noise=noise, usual_s={k: 5 * s for k, s in USUAL_S.items()})
    job.work["backward"][:, 300:] += 0.05
    assert len(slowdowns(job.timings())) == found


@pytest.mark.parametrize("shape", ["warms up", "waves", "one stall", "larger batches"])
def test_what_is_no_slowdown(shape):
    job, steps = Job.healthy(2, 600), np.arange(600)
    extra = {
        "warms up": 0.1 * (steps < 100),
        "waves": 0.02 * (1 + np.sin(steps / 6)),
        "one stall": 30 * (steps == 400),
        "larger batches": 0.1 * (steps >= 300),
    }
    job.work["forward"] += extra[shape]
    if shape == "larger batches":
        job.tokens[:] = 1000 * (1 + (steps >= 300))
    assert slowdowns(job.timings()) == []


FAST_S = {name: seconds / 100 for name, seconds in USUAL_S.items()}


@pytest.mark.parametrize(("steps", "kinds"), [(40, []), (2000, ["outside_phases"])])
def test_fast_steps_are_weighed_by_what_the_run_loses(steps, kinds):
    job = Job.healthy(1, steps, usual_s=FAST_S)
    job.communication_s = 0
    job.work["other"] += 0.002
    assert [each.kind for each in diagnose(job.timings()).findings] == kinds


def test_a_small_share_of_a_short_run_is_no_finding():
    job = Job.healthy(1, 3000, usual_s=FAST_S)
    job.communication_s, job.gc_s[:, ::100] = 0, 0.003
    assert diagnose(job.timings()).findings == []


def test_a_straggler_that_cost_a_trifle_is_a_remark():
    job = Job.healthy(2, 100, noise=0.002, usual_s={k: s / 3 for k, s in USUAL_S.items()})
    job.work["forward"][1] += 0.0013

    diagnosis = diagnose(job.timings())

    assert [each.status for each in diagnosis.statements(["a", "a"])] == ["healthy", "stall"]
    assert [each.rank for each in diagnosis.trifles] == [1]


@pytest.mark.parametrize("ranks", [2, 8])
def test_extra_work_for_which_nobody_waits_is_never_healthy(ranks):
    timings = Job.healthy(ranks).timings()
    timings.tables["dataloading"][1] += 0.05
    timings.tables["backward"][np.arange(ranks) != 1] += 0.05

    diagnosis = diagnose(timings)

    assert diagnosis.stragglers == []
    [doubt] = diagnosis.doubts
    assert "do not add up" in doubt and "dataloading" in doubt and "backward" in doubt
