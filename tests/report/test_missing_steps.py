"""A rank whose input ends early changes neither the job's speed nor how its peers look."""

import numpy as np
import pytest

from otel_train.views.figures import overview
from otel_train.views.grids import tables
from otel_train.views.page import charts
from otel_train.views.summary import RunReport
from otel_train.views.watch.ranks import rank_lines
from tests.diagnose.synthetic import Job
from tests.report.spans import ranks_of, run_from


def cut(world_size, kept):
    """The last rank has `kept` of 200 steps. From step 170 on, all ranks are slower."""
    job = Job.healthy(world_size, 200)
    job.tokens[:] = 100
    job.work["forward"][:, 170:] *= 2
    ranks = list(ranks_of(job, steps_per_request=10))
    del ranks[-1].requests[kept // 10 :]
    return job, RunReport(run_from(ranks))


CUTS = pytest.mark.parametrize(("world_size", "kept"), [(2, 60), (2, 170), (2, 180), (4, 120)])


@CUTS
def test_throughput_stays_that_of_the_whole_job(world_size, kept):
    job, summary = cut(world_size, kept)
    rates, [launch] = 100 * world_size / job.step_s(), summary.run.launches
    [drawn] = charts.chart_data(summary, set(), {"first": set()}, None)["curves"]["throughput"]
    assert drawn["values"] == pytest.approx(rates, 0.05)
    latest = overview.throughput(launch, launch.table.recent().select(slice(-20, None)))
    assert latest.tokens_per_second == pytest.approx(rates[-20:].mean(), 0.02)


@CUTS
def test_no_peer_looks_slow(world_size, kept):
    summary = cut(world_size, kept)[1]
    columns = charts.chart_data(summary, set(), {"first": set()}, None)["columns"]
    assert np.mean([each["heat"][0] for each in columns[170:]]) < 3
    latest = summary.run.launches[0].table.recent().select(slice(-50, None))
    assert not any("+" in line.doing or line.blamed for line in rank_lines(summary, latest))
    assert not summary.diagnosis.stragglers
    assert not any(each.ranks for each in summary.diagnosis.findings)
    assert "do not compare them" in tables.phases_by_rank(summary, 8).caption


def test_without_a_rank_the_jobs_throughput_is_unknown():
    job = Job.healthy(2, 20)
    job.tokens[:] = 100
    summary = RunReport(run_from([next(ranks_of(job))]))
    assert summary.overview.throughput.tokens_per_second is None
