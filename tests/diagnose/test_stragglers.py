import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from otel_train.diagnose import robust
from tests.diagnose.synthetic import USUAL_S, Job, diagnose


def named(diagnosis):
    return [(straggler.rank, straggler.phase) for straggler in diagnosis.stragglers]


def kinds(diagnosis):
    return [finding.kind for finding in diagnosis.findings]


def with_waits_in(phase, job):
    """Return the job's timings as they look when nothing records its waits."""
    timings = job.timings()
    timings.tables[phase] += timings.tables["gradient_sync"]
    timings.tables["gradient_sync"][:] = 0
    return timings


@pytest.mark.parametrize("ranks", [2, 3, 4, 64])
@pytest.mark.parametrize("phase", USUAL_S)
def test_the_rank_phase_onset_and_cost_are_named(ranks, phase):
    job = Job.healthy(ranks)
    job.work[phase][1, 65:] += 0.03

    [straggler] = diagnose(job.timings()).stragglers

    assert (straggler.rank, straggler.host, straggler.phase) == (1, "node0", phase)
    assert (straggler.first_step, straggler.last_step) == (65, 99)
    assert straggler.excess_seconds_per_step == pytest.approx(0.03, rel=0.15)


@pytest.mark.parametrize("ranks", [1, 2, 3, 16, 256])
@pytest.mark.parametrize("noise", [0, 0.03])
def test_a_healthy_job_gets_no_remark(ranks, noise):
    diagnosis = diagnose(Job.healthy(ranks, noise=noise).timings())

    assert diagnosis.stragglers == diagnosis.findings == diagnosis.stalls == diagnosis.doubts == []


def test_a_long_noisy_run_blames_nobody():
    assert diagnose(Job.healthy(8, 20_000, noise=0.4, spikes=0.01).timings()).stragglers == []


def test_the_slowest_of_many_slightly_different_machines_is_not_a_straggler():
    job = Job.healthy(256)
    job.work["backward"] *= np.random.default_rng(0).normal(1, 0.025, (256, 1))

    assert named(diagnose(job.timings())) == []


@pytest.mark.parametrize(("core_wait", "ranks"), [(0.15, [1]), (0.01, [1, 2])])
def test_a_lesser_straggler_beside_the_worst_is_named_only_if_it_has_a_core(core_wait, ranks):
    job = Job.healthy()
    job.work["forward"][1] += 0.1
    job.work["forward"][2] += 0.02
    timings = job.timings()
    timings.tables["train.host.cpu_wait"] = np.full(timings["other"].shape, core_wait)

    assert [rank for rank, _ in named(diagnose(timings))] == ranks


@pytest.mark.parametrize("waits_in", ["gradient_sync", "collective"])
def test_without_ddp_or_a_layout_a_slow_rank_may_be_a_longer_stage(waits_in):
    job = Job.healthy()
    job.work["forward"][1] += 0.1
    timings = job.timings()
    timings.ranks.layout_known = False
    timings.tables[waits_in] = timings.tables.pop("gradient_sync")

    [straggler] = diagnose(timings).stragglers
    assert ("ot.set_layout" in straggler.advice) == (waits_in == "collective")


def test_a_rank_that_recovers_has_a_last_step():
    job = Job.healthy()
    job.work["forward"][3, 20:50] += 0.04

    [straggler] = diagnose(job.timings()).stragglers

    assert (straggler.first_step, straggler.last_step) == (20, 49)


def test_a_brief_episode_of_tiny_steps_that_is_over_is_not_worth_a_name():
    job = Job.healthy(2, 300, usual_s={phase: s / 10 for phase, s in USUAL_S.items()})
    job.work["backward"][1, 250:270] += 0.007

    assert named(diagnose(job.timings())) == []


def test_a_rank_that_has_just_become_slow_in_a_long_run_is_named():
    job = Job.healthy(4, 20_000)
    job.work["forward"][3, -40:] += 0.04

    assert [s.first_step for s in diagnose(job.timings()).stragglers] == [19_960]


def test_two_stragglers_come_worst_first():
    job = Job.healthy(4)
    job.work["dataloading"][0] += 0.05
    job.work["backward"][1] += 0.06

    diagnosis = diagnose(job.timings())

    assert named(diagnosis) == [(1, "backward"), (0, "dataloading")]
    assert kinds(diagnosis) == []


@pytest.mark.parametrize("ranks", [2, 8])
def test_a_single_stall_is_told_and_blames_nobody(ranks):
    job = Job.healthy(ranks)
    job.work["dataloading"][1, 30] += 20

    diagnosis = diagnose(job.timings())

    assert diagnosis.stragglers == diagnosis.findings == []
    [stall] = diagnosis.stalls
    assert (stall.ranks, stall.phase, stall.step) == ([1], "dataloading", 30)
    assert stall.seconds == pytest.approx(20, rel=0.01)


def test_a_stall_on_all_ranks_is_not_called_input_bound():
    job = Job.healthy()
    job.work["dataloading"][:, 30] += 20

    diagnosis = diagnose(job.timings())

    assert kinds(diagnosis) == []
    assert diagnosis.stalls[0].ranks == [0, 1, 2, 3]


@pytest.mark.parametrize(("ranks", "every"), [(2, 2), (2, 8), (4, 3), (32, 15)])
def test_a_rank_that_stalls_again_and_again_is_named(ranks, every):
    job = Job.healthy(ranks)
    job.work["dataloading"][1, ::every] += 0.4

    diagnosis = diagnose(job.timings())

    assert named(diagnosis) == [(1, "dataloading")]
    assert diagnosis.stragglers[0].excess_seconds_per_step == pytest.approx(0.4 / every, rel=0.2)
    assert diagnosis.stalls == []


def test_a_job_that_is_input_bound_everywhere_blames_nobody():
    job = Job.healthy()
    job.work["dataloading"][:, ::4] += 0.3

    diagnosis = diagnose(job.timings())

    assert (named(diagnosis), kinds(diagnosis)) == ([], ["input_bound"])


def test_one_slow_loader_of_two_is_not_an_input_bound_job():
    job = Job.healthy(2)
    job.work["dataloading"][1] += 0.3

    diagnosis = diagnose(job.timings())

    assert (named(diagnosis), kinds(diagnosis)) == ([(1, "dataloading")], [])
    assert diagnosis.stragglers[0].cause == "loader"


@pytest.mark.parametrize("ranks", [2, 32])
def test_uneven_work_blames_nobody_and_cites_the_tokens(ranks):
    job = Job.healthy(ranks)
    job.tokens = np.random.default_rng(1).uniform(500, 1500, job.shape)
    job.work["forward"] *= job.tokens / 1000
    job.work["backward"] *= job.tokens / 1000

    diagnosis = diagnose(job.timings())

    assert (named(diagnosis), kinds(diagnosis)) == ([], ["workload_imbalance"])
    assert "follows the number of tokens" in diagnosis.findings[0].evidence


def on_busy_cores(job):
    timings = job.timings()
    timings.tables["train.host.cpu"] = np.ones(job.shape)
    return diagnose(timings)


@pytest.mark.parametrize(
    ("steps", "factor", "blamed"),
    [(slice(20, 40), 1.5, False), (slice(20, 40), 2, True), (slice(80, 100), 1.5, True)],
)
def test_a_core_that_was_a_little_slower_for_a_moment_is_no_straggler(steps, factor, blamed):
    job = Job.healthy(2)
    for phase in ("forward", "backward"):
        job.work[phase][1, steps] *= factor

    assert named(on_busy_cores(job)) == [(1, "backward")] * blamed
    assert named(diagnose(job.timings())) == [(1, "backward")]


def test_on_cpus_slightly_uneven_work_needs_the_tokens_as_proof():
    job = Job.healthy(2)
    lengths = np.random.default_rng(1).uniform(600, 1400, job.shape)
    for phase in ("forward", "backward"):
        job.work[phase] *= lengths / 1000

    assert kinds(on_busy_cores(job)) == []
    job.tokens = lengths
    assert kinds(on_busy_cores(job)) == ["workload_imbalance"]


@pytest.mark.parametrize(("factor", "found"), [(1.65, []), (2.2, ["slowdown"])])
def test_on_cpus_a_short_run_must_slow_down_by_more_than_a_cores_swing(factor, found):
    job = Job.healthy(1)
    for table in job.work.values():
        table[:, 50:] *= factor

    assert kinds(on_busy_cores(job)) == found
    assert kinds(diagnose(job.timings())) == ["slowdown"]


def long_last_stage(layout_known):
    job = Job.healthy(16)
    job.work["forward"][12:] *= 2.5
    if layout_known:
        job.stages, job.layout_known = np.arange(16) // 4, True
    return job


@pytest.mark.parametrize("layout_known", [True, False])
def test_a_long_stage_is_named_as_a_whole(layout_known):
    diagnosis = diagnose(long_last_stage(layout_known).timings())

    assert (named(diagnosis), kinds(diagnosis)) == ([], ["stage_imbalance"])
    assert diagnosis.findings[0].ranks == [12, 13, 14, 15]
    assert ("layout is unknown" in diagnosis.findings[0].evidence) is not layout_known


@pytest.mark.parametrize("layout_known", [True, False])
@pytest.mark.parametrize("rank", [2, 13])
def test_a_straggler_is_found_beside_a_long_stage(layout_known, rank):
    job = long_last_stage(layout_known)
    job.work["backward"][rank] += 0.02

    diagnosis = diagnose(job.timings())

    assert (named(diagnosis), kinds(diagnosis)) == ([(rank, "backward")], ["stage_imbalance"])


def test_a_slow_majority_is_named_as_a_group():
    job = Job.healthy(8)
    job.layout_known = True
    job.work["backward"][2:] *= 1.5

    diagnosis = diagnose(job.timings())

    assert (named(diagnosis), kinds(diagnosis)) == ([], ["workload_imbalance"])
    assert diagnosis.findings[0].summary == "Ranks 2-7 are slower than the rest, as a group."


def test_every_rank_of_one_bad_host_among_many_is_a_straggler():
    job = Job.healthy(256)
    job.work["backward"][40:48] *= 1.5

    assert sorted(named(diagnose(job.timings()))) == [(rank, "backward") for rank in range(40, 48)]


def test_garbage_collection_is_the_cause_when_it_covers_the_excess():
    job = Job.healthy()
    job.gc_s[2, ::5] = 0.2
    job.work["forward"] += job.gc_s

    diagnosis = diagnose(job.timings())

    assert [(s.rank, s.phase, s.cause) for s in diagnosis.stragglers] == [(2, "forward", "gc")]
    assert "Garbage collection takes 200 ms" in diagnosis.stragglers[0].evidence


def test_garbage_collection_on_all_ranks_in_turn_blames_nobody():
    job = Job.healthy(8)
    for rank in range(8):
        job.gc_s[rank, rank::10] = 0.1
    job.work["forward"] += job.gc_s

    diagnosis = diagnose(job.timings())

    assert (named(diagnosis), kinds(diagnosis)) == ([], ["gc_pause"])
    assert diagnosis.findings[0].seconds_per_step == pytest.approx(0.08)


@pytest.mark.parametrize(
    ("cause", "evidence"),
    [
        ("tokens", "It processes 1,500 tokens a step, against 1,000."),
        ("gpu_hot", "Its GPU runs at 88 C against 65 C."),
        ("gpu_throttled", "is throttled (thermal) in 100% of those steps, against 0%."),
        ("unknown", "on its peers."),
    ],
)
def test_the_cause_of_slow_compute_comes_with_its_evidence(cause, evidence):
    job = Job.healthy()
    job.work["forward"][2] *= 1.5
    job.work["backward"][2] *= 1.5
    job.tokens[:], job.temperature_c[:] = 1000, 65
    job.throttled["power"] = np.ones(job.shape, dtype=bool)
    job.throttled["thermal"] = np.zeros(job.shape, dtype=bool)
    job.tokens[2] = 1500 if cause == "tokens" else 1010
    job.temperature_c[2] = 88 if cause.startswith("gpu") else 68
    job.throttled["thermal"][2] = cause == "gpu_throttled"

    diagnosis = diagnose(job.timings())

    [straggler] = diagnosis.stragglers
    assert straggler.cause == cause
    assert straggler.evidence.endswith(evidence)
    assert kinds(diagnosis) == ["gpu_throttled"] * (cause == "gpu_throttled")


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("hiding_place", ["backward", "other", "between_iterations"])
def test_ranks_whose_waits_have_no_span_are_not_blamed(ranks, hiding_place):
    job = Job.healthy(ranks)
    job.work["dataloading"][1] += 0.1

    diagnosis = diagnose(with_waits_in(hiding_place, job))

    assert (named(diagnosis), kinds(diagnosis)) == ([(1, "dataloading")], [])


@pytest.mark.parametrize(
    ("ranks", "phase"), [(2, "between_iterations"), (3, "between_iterations"), (3, "other")]
)
def test_a_delay_outside_the_phases_is_found_although_backward_hides_the_waits(ranks, phase):
    job = Job.healthy(ranks)
    job.work["other"][1] += 0.1
    timings = with_waits_in("backward", job)
    timings.tables["other"][1] -= 0.1
    timings.tables[phase][1] += 0.1

    assert named(diagnose(timings)) == [(1, phase)]


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_ranks_that_wait_outside_the_phases_for_a_slow_backward_are_not_blamed(ranks):
    job = Job.healthy(ranks)
    job.work["backward"][1] += 0.1

    assert set(named(diagnose(with_waits_in("other", job)))) <= {(1, "backward")}


def test_without_recorded_waits_finding_nobody_is_no_all_clear():
    job = Job.healthy()
    job.work["backward"][1] += 0.1

    diagnosis = diagnose(with_waits_in("backward", job))

    assert named(diagnosis) == []
    assert diagnosis.doubts[0].startswith("No waits were recorded")


@pytest.mark.parametrize("steps", [0, 1, 4])
def test_too_few_steps_are_no_all_clear(steps):
    timings = Job.healthy().timings().select(slice(steps))

    assert diagnose(timings).doubts[0].startswith("Too few steps to judge")


def test_five_steps_are_enough_for_a_large_delay():
    job = Job.healthy(4, 5)
    job.work["backward"][1] += 0.2

    assert named(diagnose(job.timings())) == [(1, "backward")]


def test_stages_of_one_rank_are_said_to_have_no_peer():
    job = Job.healthy(2)
    job.stages, job.layout_known = np.arange(2), True

    assert diagnose(job.timings()).doubts == [
        "No peer in the same pipeline stage to compare ranks 0-1 with."
    ]


tables = arrays(
    float,
    st.tuples(st.integers(1, 7), st.integers(1, 5)),
    elements=st.sampled_from([np.nan, 0.0, 1.0, 1.0, 2.5, 7.0]),
)


@settings(derandomize=True, deadline=None, database=None)
@given(tables)
def test_excess_is_each_value_less_the_median_of_the_others(table):
    expected = np.full(table.shape, np.nan)
    for row, column in np.ndindex(table.shape):
        others = [value for value in np.delete(table[:, column], row) if not np.isnan(value)]
        if others:
            expected[row, column] = table[row, column] - np.median(others)

    np.testing.assert_array_equal(robust.excess_over_peers(table), expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(20))
def test_holes_in_the_timings_do_not_change_the_answer(seed):
    rng = np.random.default_rng(seed)
    job = Job.healthy(int(rng.integers(2, 9)), seed=seed)
    job.work["forward"][1] += 0.05
    timings = job.timings()
    holes = rng.random(job.shape) < 0.3
    holes[-1, rng.integers(30, 100) :] = True
    for table in timings.tables.values():
        table[holes] = np.nan

    assert named(diagnose(timings)) == [(1, "forward")]
