from dataclasses import replace

import pytest

from otel_train.diagnose.live import LiveDiagnosis, LiveVerdict
from tests.diagnose.synthetic import Job


def verdicts(job, window=50):
    live = LiveDiagnosis(job.shape[0])
    return [live.update(windows) for windows in job.windows(window)]


def announcements(found):
    return {index: v.announcement for index, v in enumerate(found) if v.announcement}


@pytest.mark.parametrize("ranks", [1, 2, 3, 64])
@pytest.mark.parametrize("window", [1, 5, 50])
def test_a_healthy_job_is_never_announced(ranks, window):
    found = verdicts(Job.healthy(ranks, 30 * window, spikes=0.005), window)

    assert announcements(found) == {}
    assert {verdict.slowest_rank for verdict in found} == {None}


@pytest.mark.parametrize("ranks", [2, 4, 64])
def test_a_straggler_is_named_in_its_first_window_and_cleared_after_it_recovers(ranks):
    job = Job.healthy(ranks, 1000)
    job.work["backward"][1, 150:700] += 0.03

    found = verdicts(job)

    assert [verdict.slowest_rank for verdict in found] == [None] * 3 + [1] * 12 + [None] * 5
    assert found[10].straggler_cost_s == pytest.approx(0.03, rel=0.05)
    lines = announcements(found)
    assert list(lines) == [3, 15]
    assert lines[3].startswith("Rank 1 on node0 is slow in backward: it adds ")
    assert lines[15] == "Rank 1 no longer stands out as slow."


def test_the_verdict_does_not_hop_between_equally_slow_ranks():
    job = Job.healthy(128, 1000)
    job.work["forward"][[3, 17, 40, 41, 77, 90, 101]] += 0.05

    assert list(announcements(verdicts(job))) == [0]


def test_short_windows_name_a_rank_once_they_hold_five_steps():
    job = Job.healthy(2, 8)
    job.work["dataloading"][1] += 0.1

    assert [verdict.slowest_rank for verdict in verdicts(job, 2)] == [None, None, 1, 1]


def test_one_long_stall_names_nobody():
    job = Job.healthy(4, 500)
    job.work["dataloading"][2, 220] += 60

    assert announcements(verdicts(job)) == {}


def test_a_rank_that_stalls_every_tenth_step_is_named():
    job = Job.healthy(4, 500)
    job.work["dataloading"][2, ::10] += 0.3

    last = verdicts(job)[-1]

    assert last.slowest_rank == 2
    assert last.straggler_cost_s == pytest.approx(0.03, rel=0.1)


def test_a_slow_loader_everywhere_is_announced_once_and_blames_nobody():
    job = Job.healthy(4, 300)
    job.work["dataloading"] += 0.1

    found = verdicts(job)

    assert list(announcements(found)) == [1]
    assert found[1].announcement.startswith("The job is waiting for data.")
    assert found[-1].slowest_rank is None


def test_a_long_stage_is_announced_and_its_ranks_are_not_blamed():
    job = Job.healthy(4, 200)
    job.stages[2:], job.layout_known = 1, True
    job.work["forward"][2:] *= 3

    found = verdicts(job)

    assert found[1].announcement.startswith("Pipeline stage 1 is longer")
    assert {verdict.slowest_rank for verdict in found} == {None}


def test_goodput_and_gradient_sync_follow_from_the_waits():
    job = Job.healthy(4, 100, noise=0)
    job.work["backward"][3] += 0.1

    last = verdicts(job)[-1]

    assert last.gradient_sync_s == pytest.approx(0.004 + 0.1 * 3 / 4)
    assert last.goodput == pytest.approx((0.104 - 0.005) / 0.204)


def test_one_ranks_checkpoint_is_lost_time_although_the_others_spend_it_in_a_step():
    [windows] = Job.healthy(2, 50, noise=0).windows(50)
    windows[0].seconds["gradient_sync"] += 5.2
    windows[1].seconds["checkpoint_save"] = 5.2
    for window in windows:
        window.wall_s += 5.2

    assert LiveDiagnosis(2).update(windows).goodput == pytest.approx(50 * 0.099 / 10.4)


def test_ranks_that_do_not_report_are_left_out():
    job = Job.healthy(8, 300)
    job.work["forward"][5] += 0.05
    live = LiveDiagnosis(8)

    assert live.update([]) == LiveVerdict()
    for index, windows in enumerate(job.windows(50)):
        stranger = replace(windows[0], rank=8)
        assert live.update([*windows[1 + index % 3 :], stranger]).slowest_rank == 5
