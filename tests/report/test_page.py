"""The HTML report, in a real browser that has no network."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from otel_train.report import page as report_page
from otel_train.report.summary import RunReport
from tests.diagnose.synthetic import Job
from tests.report.spans import ranks_of, run_from

MARKUP = "</script><img src=x onerror=alert(1)><b>&amp;"
PATIENCE_MS = 90_000


@pytest.fixture(scope="module")
def browser():
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    executable = next(found, None)
    if executable is None:
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


def write_page(path, ranks):
    run = run_from(ranks)
    path.write_text(report_page.render(RunReport(run), None), encoding="utf-8")
    return path


@pytest.fixture
def open_page(browser):
    context = browser.new_context(offline=True, viewport={"width": 1160, "height": 1400})
    context.set_default_timeout(PATIENCE_MS)
    trouble = []

    def open_(path):
        page = context.new_page()
        page.on("pageerror", trouble.append)
        page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
        page.on("request", lambda r: r.url.startswith("http") and trouble.append(r.url))
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-drawn]")
        return page

    yield open_
    context.close()
    assert trouble == []


def point_at(page, chart, x, y):
    """Move the mouse to these data coordinates, and wait for the label that comes up."""
    left, top = page.evaluate(
        """([id, x, y]) => {
            const chart = document.getElementById(id), box = chart.getBoundingClientRect();
            const {xaxis, yaxis} = chart._fullLayout;
            const pixels = (axis, value) => axis._offset + axis.l2p(value);
            return [box.left + pixels(xaxis, x), box.top + pixels(yaxis, y)];
        }""",
        [chart, x, y],
    )
    page.mouse.move(left, top)
    return page.wait_for_selector(f"#{chart} .hovertext").text_content(), (left, top)


def waterfall_ms(page, phase):
    return page.evaluate(
        "name => document.getElementById('waterfall').data.find(t => t.name === name).x", phase
    )


def shows(locator, text):
    expect(locator).to_have_text(text, timeout=PATIENCE_MS)


def test_a_click_on_the_heat_map_opens_that_step_for_all_ranks(tmp_path, open_page):
    job = Job.healthy(4, 60, noise=0)
    job.work["dataloading"][2, 20:] += 0.05
    job.work["forward"][1, 7] += 0.1

    page = open_page(write_page(tmp_path / "page.html", ranks_of(job)))

    assert page.inner_text("#verdict").startswith("Rank 2 on node0 is slow in dataloading")
    assert "waiting for stragglers" in page.text_content("#goodput")
    assert "gradient_sync" in page.text_content("#phases")
    assert page.inner_text("#ranks .marked") == "38.3"
    assert waterfall_ms(page, "dataloading") == pytest.approx([5, 5, 55, 5], abs=0.01)

    label, place = point_at(page, "heatmap", 7, 1)
    page.mouse.click(*place)

    assert label == "rank 1, step 7+100 ms"
    shows(page.locator("#waterfall-title"), "Step 7, all ranks")
    assert waterfall_ms(page, "forward") == pytest.approx([30, 130, 30, 30], abs=0.01)
    assert waterfall_ms(page, "gradient_sync") == pytest.approx([104, 4, 104, 104], abs=0.01)
    page.click("#later")
    shows(page.locator("#waterfall-title"), "Step 8, all ranks")


def test_names_from_spans_stay_text(tmp_path, open_page):
    names = {"host.name": MARKUP, "service.name": MARKUP, "train.run.id": MARKUP}
    [rank] = ranks_of(Job.healthy(1, 1, noise=0), **names)
    rank.span(MARKUP, 1.0, 1.1, rank.spans[-1].span_id)
    rank.span("hang", 2, 9, attributes={"train.hang.phase": MARKUP, "train.hang.stack": MARKUP})

    page = open_page(write_page(tmp_path / "page.html", [rank]))

    assert page.locator("img, b").count() == 0
    for selector in ("h1", "#verdict strong", "#verdict pre", "#ranks"):
        assert MARKUP in page.inner_text(selector)
    assert MARKUP in point_at(page, "waterfall", 50, 0)[0]
    assert not re.search("peers|other ranks|all ranks", page.inner_text("body"))


@pytest.mark.slow
def test_a_thousand_ranks_stay_small_and_show_the_straggler(tmp_path, open_page):
    # More steps than the page has room for, so a longer run's page is no larger.
    job = Job.healthy(1024, 74)
    job.work["backward"][613] += 0.04
    path = write_page(tmp_path / "page.html", ranks_of(job))

    page = open_page(path)

    assert path.stat().st_size < 10_000_000
    assert page.text_content("#heatmap .annotation") == "rank 613"
    assert point_at(page, "heatmap", 3, 613 // 8)[0].startswith("rank 613, step")
    assert page.text_content("#waterfall .ytick") == "rank 613"
    assert page.locator("#page option").count() == 32
    page.select_option("#page", "31")
    expect(page.locator("#waterfall .ytick").first).not_to_have_text(
        "rank 613", timeout=PATIENCE_MS
    )
    assert len(waterfall_ms(page, "backward")) == 32
