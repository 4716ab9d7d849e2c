import logging
from types import SimpleNamespace

import numpy as np
import pytest

from otel_train.views import live as live_module
from otel_train.views.live import LiveDiagnosis
from tests.diagnose.synthetic import Job, windows


@pytest.fixture
def verdicts(caplog, monkeypatch):
    """Call it for what rank 0 says after each window of a job."""
    monkeypatch.setattr(live_module, "CPU_SHARES", (np.inf, np.inf))

    def follow(job, window=50):
        timings = job.timings() if isinstance(job, Job) else job
        live, found = LiveDiagnosis(len(timings.ranks.hosts), 0), []
        for reports in windows(timings, window):
            caplog.clear()
            live.update(reports)
            lines = [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]
            slowest = live.straggler
            found.append(
                SimpleNamespace(
                    slowest_rank=slowest and slowest.rank,
                    straggler_cost_s=slowest and slowest.seconds_per_step,
                    goodput=live.goodput,
                    kinds=set(live.kinds),
                    announcement=" ".join(lines).removeprefix("otel_train: "),
                )
            )
        return found

    return follow


def announcements(found):
    return {index: v.announcement for index, v in enumerate(found) if v.announcement}


@pytest.mark.parametrize("ranks", [1, 2, 3, 64])
@pytest.mark.parametrize("window", [1, 5, 50])
def test_a_healthy_job_is_never_announced(verdicts, ranks, window):
    found = verdicts(Job.healthy(ranks, 30 * window, spikes=0.005), window)

    assert announcements(found) == {}
    assert {verdict.slowest_rank for verdict in found} == {None}


@pytest.mark.parametrize("ranks", [2, 4, 64])
def test_a_straggler_is_named_in_its_first_window_and_cleared_after_it_recovers(verdicts, ranks):
    job = Job.healthy(ranks, 1000)
    job.work["backward"][1, 150:700] += 0.03
    growth_s = (job.step_s() - Job.healthy(ranks, 1000).step_s())[150:550].mean()

    found = verdicts(job)

    assert [verdict.slowest_rank for verdict in found] == [None] * 3 + [1] * 12 + [None] * 5
    assert found[10].straggler_cost_s == pytest.approx(growth_s, rel=0.05)
    lines = announcements(found)
    assert list(lines) == [3, 15]
    assert lines[3].startswith("Rank 1 on node0 is slow in backward: it adds ")
    assert lines[15] == "Rank 1 no longer stands out as slow."


def test_the_verdict_does_not_hop_between_equally_slow_ranks(verdicts):
    job = Job.healthy(128, 1000)
    job.work["forward"][[3, 17, 40, 41, 77, 90, 101]] += 0.05

    assert list(announcements(verdicts(job))) == [0]


def test_short_windows_name_a_rank_once_they_hold_five_steps(verdicts):
    job = Job.healthy(2, 8)
    job.work["dataloading"][1] += 0.1

    assert [verdict.slowest_rank for verdict in verdicts(job, 2)] == [None, None, 1, 1]


def test_one_long_stall_names_nobody(verdicts):
    job = Job.healthy(4, 500)
    job.work["dataloading"][2, 220] += 60

    found = verdicts(job)

    assert announcements(found) == {
        4: "A single stall of 60.0 s at step 220: rank 2, in dataloading."
    }
    assert {verdict.slowest_rank for verdict in found} == {None}


def test_a_rank_that_stalls_every_tenth_step_is_named(verdicts):
    job = Job.healthy(4, 500)
    job.work["dataloading"][2, ::10] += 0.3

    last = verdicts(job)[-1]

    assert last.slowest_rank == 2
    assert last.straggler_cost_s == pytest.approx(0.03, rel=0.1)


def test_a_slow_loader_everywhere_is_announced_once_and_blames_nobody(verdicts):
    job = Job.healthy(4, 300)
    job.work["dataloading"] += 0.1

    found = verdicts(job)

    assert list(announcements(found)) == [1]
    assert found[1].announcement.startswith("The job is waiting for data.")
    assert found[-1].slowest_rank is None


def test_a_long_stage_is_announced_and_its_ranks_are_not_blamed(verdicts):
    job = Job.healthy(4, 200)
    job.stages[2:], job.layout_known = 1, True
    job.work["forward"][2:] *= 3

    found = verdicts(job)

    assert found[1].announcement.startswith("Pipeline stage 1 is longer")
    assert {verdict.slowest_rank for verdict in found} == {None}


def test_goodput_follows_from_the_waits(verdicts):
    job = Job.healthy(4, 100, noise=0)
    job.work["backward"][3] += 0.1

    last = verdicts(job)[-1]

    assert last.goodput == pytest.approx((0.104 - 0.005) / 0.204)


def test_one_ranks_checkpoint_is_lost_time_although_the_others_spend_it_in_a_step(verdicts):
    timings = Job.healthy(2, 50, noise=0).timings()
    timings.tables["gradient_sync"][0, 20] += 5.2
    timings.tables["checkpoint_save"] = np.zeros((2, 50))
    timings.tables["checkpoint_save"][1, 20] = 5.2

    [verdict] = verdicts(timings)

    assert verdict.goodput == pytest.approx(50 * 0.099 / 10.4)
    assert not verdict.announcement


def test_ranks_that_do_not_report_are_left_out():
    job = Job.healthy(8, 300)
    job.work["forward"][5] += 0.05
    live = LiveDiagnosis(8, 0)

    live.update([])
    assert (live.goodput, live.straggler) == (None, None)
    for index, reports in enumerate(windows(job.timings(), 50)):
        live.update([*reports[1 + index % 3 :], reports[0]._replace(rank=8)])
        assert live.straggler.rank == 5


@pytest.mark.parametrize("ranks", [4, 512])
def test_what_starts_late_in_a_long_run_is_announced_within_a_few_windows(verdicts, ranks):
    steps = 10_000 if ranks == 4 else 1500
    job = Job.healthy(ranks, steps)
    job.work["forward"][3, 100:600] += 0.03
    job.work["forward"][3, -400:-200] += 0.03
    job.work["dataloading"][:, -200:] += 0.1

    found = verdicts(job, 100)

    assert [verdict.slowest_rank for verdict in found[-5:-2]] == [None, 3, 3]
    assert (found[-3].kinds, found[-1].kinds - {"slowdown"}) == (set(), {"input_bound"})
    assert found[-1].slowest_rank is None


def test_saves_that_are_far_apart_are_announced(verdicts):
    timings = Job.healthy(2, 4000).timings()
    for name, value in (("checkpoint_save", 30.0), ("checkpoint_save/count", 1)):
        timings.tables[name] = np.zeros((2, 4000))
        timings.tables[name][:, 1500::1500] = value

    [line] = announcements(verdicts(timings, 250)).values()

    assert line.startswith("Saving checkpoints holds training up. 2 saves blocked it for 60.0 s")
