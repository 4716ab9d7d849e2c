import pytest

from otel_train.diagnose.failures.alarms import Alarm
from otel_train.diagnose.failures.hangs import find_hangs
from otel_train.diagnose.failures.progress import Progress


def alarm(rank, phase, step=7, collectives=None, since_s=100.0):
    return Alarm(
        rank=rank,
        since_s=since_s,
        noticed_s=since_s + 2,
        step=step,
        phase=phase,
        collectives=collectives,
        stack=f"stack of rank {rank}",
    )


def hangs_of(alarms, last_steps, world_size=None, on_gpu=False):
    progress = {
        rank: Progress(host=f"node{rank}", last_step=step, on_gpu=on_gpu)
        for rank, step in enumerate(last_steps)
    }
    return find_hangs(alarms, progress, world_size or len(last_steps))


def culprits(hang):
    return [(culprit.rank, culprit.phase, culprit.step) for culprit in hang.culprits]


@pytest.mark.parametrize("waiting_in", ["gradient_sync", "collective", "backward"])
def test_the_rank_that_is_not_waiting_is_the_culprit(waiting_in):
    alarms = [alarm(0, waiting_in), alarm(1, "dataloading"), alarm(2, waiting_in)]

    [hang] = hangs_of(alarms, [6, 6, 6])

    assert culprits(hang) == [(1, "dataloading", 7)]
    assert hang.culprits[0].stack == "stack of rank 1"
    assert hang.summary == (
        "Rank 1 got stuck in dataloading at step 7, while ranks 0, 2 wait in "
        f"{waiting_in} of their 8th iteration."
    )


def test_the_count_of_collectives_outranks_the_phase_on_the_host():
    alarms = [
        alarm(0, "dataloading", 8, collectives=41),
        alarm(1, "gradient_sync", 7, collectives=39),
        alarm(2, "optimizer_step", 7, collectives=41),
    ]

    [hang] = hangs_of(alarms, [6, 6, 6], on_gpu=True)

    assert culprits(hang) == [(1, "gradient_sync", 7)]
    assert "39 collectives" in hang.evidence


@pytest.mark.parametrize("own_alarm", [[], [alarm(1, "training_loop")]])
def test_a_rank_that_ran_out_of_batches(own_alarm):
    [hang] = hangs_of([alarm(0, "gradient_sync"), *own_alarm], [6, 6])

    assert [culprit.rank for culprit in hang.culprits] == [1]
    assert hang.summary == (
        "Rank 1 stopped after 7 iterations, while rank 0 waits in gradient_sync of its "
        "8th iteration."
    )


def test_on_gpus_a_dead_rank_is_blamed_wherever_the_others_hosts_are():
    alarms = [alarm(0, "dataloading", 8, 41), alarm(1, "optimizer_step", 7, 41)]

    [hang] = hangs_of(alarms, [6, 6, 5], on_gpu=True)

    assert [culprit.rank for culprit in hang.culprits] == [2]


def test_a_rank_that_never_joined():
    alarms = [alarm(rank, "init_process_group", None) for rank in (0, 1)]

    [hang] = hangs_of(alarms, [None, None], world_size=3)

    assert culprits(hang) == [(2, "init_process_group", None)]
    assert hang.summary == "Rank 2 never joined, while ranks 0-1 wait in init_process_group."


def test_a_rank_stuck_in_its_loader_is_blamed_although_its_peer_raised_no_alarm():
    [hang] = hangs_of([alarm(1, "dataloading")], [6, 6])

    assert culprits(hang) == [(1, "dataloading", 7)]


def test_when_every_rank_waits_nobody_is_blamed():
    [hang] = hangs_of([alarm(rank, "collective", collectives=9) for rank in range(3)], [6, 6, 6])

    assert hang.culprits == []
    assert hang.summary == "Every rank got stuck in collective at step 7."


def test_stalls_are_told_apart_whatever_the_clocks_say_and_the_open_one_comes_first():
    alarms = [
        alarm(0, "gradient_sync", 10, since_s=5000),
        alarm(0, "gradient_sync", 11, since_s=5005),
        alarm(0, "forward", 30, since_s=5020),
        alarm(1, "dataloading", 10, since_s=0),
        alarm(1, "dataloading", 11, since_s=5),
        alarm(1, "gradient_sync", 30, since_s=20),
    ]

    hangs = hangs_of(alarms, [29, 29])

    assert [(culprits(hang), hang.ended) for hang in hangs] == [
        ([(0, "forward", 30)], False),
        ([(1, "dataloading", 10)], True),
        ([(1, "dataloading", 11)], True),
    ]


def test_one_ranks_alarm_a_step_earlier_does_not_split_a_stall():
    alarms = [
        alarm(0, "forward", 5, since_s=1),
        alarm(0, "gradient_sync", 6),
        alarm(1, "forward", 6),
    ]

    still_open, over = hangs_of(alarms, [5, 5])

    assert (culprits(still_open), still_open.waiting) == ([(1, "forward", 6)], [0])
    assert over.ended


def test_hosts_that_ran_several_steps_ahead_belong_to_the_same_stall():
    [hang] = hangs_of(
        [alarm(0, "forward", 10, 50), alarm(1, "forward", 7, 41)], [6, 6], on_gpu=True
    )

    assert culprits(hang) == [(1, "forward", 7)]


def test_a_stall_after_the_last_step_has_ended_if_the_loop_has():
    progress = {0: Progress(host="node0", last_step=6, loop_end_s=110.0)}

    [hang] = find_hangs([alarm(0, "validation_loop")], progress, 1)

    assert hang.summary.endswith("Training went on afterwards.")
