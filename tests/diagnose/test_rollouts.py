"""Simulated jobs that collect experience every few steps."""

from dataclasses import replace

import numpy as np
import pytest

from otel_train.diagnose.table import goodput
from tests.diagnose.synthetic import Job, diagnose, table_of


def collecting(ranks, period, *, rollouts=24, seconds=1.0, seed=0, spread=0.1, change=None):
    timings = Job.healthy(ranks, period * rollouts, seed=seed).timings()
    lengths = seconds * np.exp(
        spread * np.random.default_rng(seed).standard_normal((ranks, rollouts))
    )
    change and change(lengths)
    table = np.zeros((ranks, period * rollouts))
    table[:, ::period] = lengths
    waits = timings["gradient_sync"] + table.max(axis=0) - table
    return replace(timings, tables=timings.tables | {"rollout": table, "gradient_sync": waits})


@pytest.mark.parametrize("ranks", [1, 2, 8])
@pytest.mark.parametrize("period", [1, 2, 3, 16, 100])
@pytest.mark.parametrize("seed", range(3))
def test_a_rollout_is_no_stall_and_blames_nobody(ranks, period, seed):
    timings = collecting(ranks, period, seed=seed, spread=0.2)
    found = diagnose(timings)
    assert [each.kind for each in found.found] == ["rollout_bound"] * (period <= 3)
    assert goodput.launch_time(table_of(timings)).parts["stalls"] == 0


def test_the_finding_gives_the_time_in_an_average_step():
    [found] = diagnose(collecting(1, 16, seconds=8, spread=0)).found
    assert (found.kind, found.phase) == ("rollout_bound", "rollout")
    assert found.seconds_per_step == pytest.approx(8 / 16)


@pytest.mark.parametrize("ranks", [2, 8])
@pytest.mark.parametrize("period", [1, 2, 16])
def test_one_ranks_long_generations_make_a_straggler(ranks, period):
    def longer(lengths):
        lengths[1] += 1

    [found] = diagnose(collecting(ranks, period, rollouts=8, spread=0.03, change=longer)).stragglers
    assert (found.rank, found.phase, found.cause, found.intermittent) == (
        1,
        "rollout",
        "rollout",
        False,
    )
    assert found.cost_seconds == pytest.approx(8, rel=0.1)
    assert found.seconds_per_step == pytest.approx(1 / period, rel=0.1)


def test_one_rollout_that_takes_far_longer_is_a_stall():
    def stuck(lengths):
        lengths[1, 10] += 20

    found = diagnose(collecting(2, 16, change=stuck))
    assert [(each.ranks, each.phase, each.step) for each in found.stalls] == [([1], "rollout", 160)]
    assert found.stalls[0].seconds == pytest.approx(20, rel=0.05)
    assert found.stragglers == []
