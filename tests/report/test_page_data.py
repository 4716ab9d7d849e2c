"""What the page is made from, where no browser is needed to see it."""

import json
import re
from unittest import mock

import numpy as np
import pytest

from otel_train.diagnose.findings import FINDING, Finding, Statement
from otel_train.store.reader import launch
from otel_train.views.page import charts, page
from otel_train.views.page.links import Links
from otel_train.views.summary import RunReport
from tests.diagnose.synthetic import Job
from tests.report.spans import Rank, ranks_of, run_from


@pytest.fixture(scope="module")
def summary():
    return RunReport(run_from(ranks_of(Job.healthy(16, 6))))


def steps_of(ranks):
    text = page.render(RunReport(run_from(ranks)), None)
    return json.loads(re.search(r'<script id="data"[^>]*>(.*?)</script>', text)[1])["steps"]


@pytest.mark.parametrize(
    ("ranks", "steps", "links"),
    [
        ((), (1204,), {"step 1204": "#step=1204"}),
        ((3,), (2,), {"rank 3": "#step=2&rank=3", "step 2": "#step=2&rank=3"}),
        ((0, 7), (), {"rank 0": "#rank=0", "rank 7": "#rank=7"}),
        ((16,), (), {}),
    ],
)
def test_a_statement_links_to_its_steps_and_ranks_whatever_its_words(summary, ranks, steps, links):
    said = Statement(FINDING, "Rank 5 at step 4.", ranks=ranks, steps=steps)

    assert dict(Links(summary).of(said)) == links


@pytest.mark.parametrize(
    ("kind", "more", "link"),
    [
        ("input_bound", {"phase": "dataloading"}, ("a typical step", "#step=3")),
        ("frequent_stalls", {"phase": "dataloading"}, ("the worst step", "#step=1")),
        (
            "periodic_stall",
            {"phase": "dataloading", "ranks": [1], "first_step": 2, "last_step": 4},
            ("the worst step", "#step=4&rank=1"),
        ),
        ("nonfinite_loss", {"first_step": 2}, ("the loss curve", "#step=2&view=loss")),
        ("not_learning", {"first_step": 1, "last_step": 4}, ("step 1", "#step=1")),
        ("validation_heavy", {}, ("the validations", "#view=phases")),
        ("slow_start", {"phase": "dataloading", "first_step": 0}, ("step 0", "#step=0")),
    ],
)
def test_a_findings_first_link_is_its_evidence(kind, more, link):
    job = Job.healthy(2, 5, noise=0)
    job.work["dataloading"] += [0.01, 0.09, 0.02, 0.03, 0.04]
    found = Finding(kind=kind, summary="", evidence="", advice="", seconds_per_step=None, **more)

    assert Links(RunReport(run_from(ranks_of(job)))).of(found.statement())[0] == link


@pytest.mark.parametrize("cells", [1, launch.CELLS], ids=["means", "single steps"])
def test_both_sides_of_a_change_are_kept_although_the_verdict_does_not_name_it(cells):
    job = Job.healthy(2, 600, noise=0.01)
    job.work["forward"][:, :203] += 0.06
    job.work["forward"][:, :411] += 0.03

    with mock.patch.object(launch, "CELLS", cells), mock.patch.object(charts, "MOST_COLUMNS", 20):
        steps = steps_of(list(ranks_of(job)))

    assert {202, 203, 410, 411} < {each["step"] for each in steps["waterfalls"]}
    assert len(steps["waterfalls"]) < 30
    across = [c for c in steps["columns"] if c["first"] < 203 <= c["last"]]
    assert [c["last"] - c["first"] + 1 for c in across] == ([8] if cells == 1 else [])


def test_a_missing_rank_is_counted_in_a_row_of_several():
    ranks = [each for each in ranks_of(Job.healthy(8, 3)) if each.rank != 5]

    with mock.patch.object(charts, "MOST_ROWS", 2):
        steps = steps_of(ranks)

    assert [each["absent"] for each in steps["columns"]] == [[0, 1]] * 3


def test_slow_ranks_that_the_verdict_has_no_room_for_are_listed():
    job = Job.healthy(24, 20, noise=0.01)
    job.work["forward"][:7] += np.linspace(0.06, 0.03, 7)[:, None]
    job.work["forward"][:7, :8] = job.work["forward"][7:14, :8]

    text = page.render(RunReport(run_from(ranks_of(job))), None)

    listed = text[text.index('id="stragglers"') :].partition("</details>")[0]
    assert re.findall(r"<tr><td[^>]*>(\d+)<", listed) == list("0123456")


def test_a_step_that_ran_twice_is_there_twice_and_its_spans_are_not_mixed():
    rank, now = Rank(0, 1), 1.0
    for step, seconds in [(0, 0.1), (1, 0.1), (2, 0.1), (1, 0.2), (2, 0.2), (3, 0.2)]:
        now = rank.iteration(step, now, {"forward": seconds})

    drawn = [
        (each["step"], round(each["tickMs"] * 65_535), each["fromTable"])
        for each in steps_of([rank])["waterfalls"]
    ]

    assert drawn == [
        *((0, 100, False), (1, 100, True), (2, 100, True)),
        *((1, 200, True), (2, 200, True), (3, 200, False)),
    ]


def test_the_loss_comes_from_the_spans_when_there_is_no_table():
    [loss] = steps_of(ranks_of(Job.healthy(2, 4)))["curves"]["loss"]

    assert loss["values"] == pytest.approx([1, 1 / 2, 1 / 3, 1 / 4], rel=1e-4)
