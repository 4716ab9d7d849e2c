"""The HTML report, in a real browser that has no network."""

import html
import re
import shutil
from unittest import mock

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from otel_train.base import schema
from otel_train.base.phases import STEP_PHASES
from otel_train.diagnose.table.inspections import Inspection, ModuleTime
from otel_train.diagnose.table.notes import StepNotes
from otel_train.diagnose.table.rows import COUNTS, SET_ASIDE, RowPacker
from otel_train.diagnose.table.timings import NONFINITE
from otel_train.sensors.paths import Call
from otel_train.sensors.places import Place
from otel_train.store.otlp import steps as step_spans
from otel_train.store.reader import launch
from otel_train.views.comparing.baseline import compare
from otel_train.views.page import page as report_page
from otel_train.views.summary import RunReport
from tests.diagnose.synthetic import Job
from tests.report.spans import EPOCH_NS, Rank, ranks_of, run_from

MARKUP = "</script><img src=x onerror=alert(1)><b>&amp;"
PATIENCE_MS = 90_000
WIDE, NARROW = {"width": 1280, "height": 900}, {"width": 390, "height": 844}
PLACES = {
    "dataloading": {
        Place("/src/data.py", 12, "decode", "Image.open"): 0.75,
        Place("/src/data.py", 14, "decode", None): 0.25,
    },
    "forward": {
        Place("/src/model.py", 40, "Net.forward", "Linear.forward"): 0.6,
        Place("/src/model.py", 40, "Net.forward", "gelu"): 0.2,
        Place("/src/model.py", 77, "loss_of", None): 0.2,
    },
    "backward": {Place("/src/train.py", 31, "train", "Tensor.backward"): 1.0},
}


def with_table(job, *, places=PLACES, spans=True, start=1.0, nan_from=np.inf, **options):
    """Yield the job's ranks as a real one writes them: also with rows, memory and samples."""
    seconds = {phase: table for phase, table in job.seconds().items() if table.any()}
    ranks = (Rank(number, job.shape[0], **options) for number in range(job.shape[0]))
    for rank in ranks_of(job, start=start, **options) if spans else ranks:
        packer, end_ns = RowPacker(EPOCH_NS + round(start * 1e9)), EPOCH_NS + round(start * 1e9)
        for at in range(job.shape[1]):
            row = {phase: float(table[rank.rank, at]) for phase, table in seconds.items()}
            samples = [(p, to, row[p] * part) for p in places for to, part in places[p].items()]
            end_ns, step = end_ns + round(sum(row.values()) * 1e9), job.first_step + at
            readings = {schema.SAMPLES: 8, schema.HOST_MEMORY: 2e9 + 1e5 * at}
            readings[NONFINITE] = max(0, step - nan_from + 1)
            packer.rows.append((0, step, row | readings))
            loss = 1 / (at + 1) if step < nan_from else np.nan
            packer.notes.add(step, StepNotes(samples, loss=loss), timed=True)
            if at % 50 == 49 or at == job.shape[1] - 1:
                packed = packer.take({}, end_ns, end_ns)
                rank.requests.append(step_spans.encode(packed, rank.resource))
        yield rank


def render(ranks, base=None):
    summary = RunReport(run_from(ranks))
    return report_page.render(
        summary, compare(summary, RunReport(run_from(base))) if base else None
    )


def slow_loader():
    job = Job.healthy(4, 60, noise=0)
    job.work["dataloading"][2, 20:] += 0.05
    job.work["forward"][1, 7] += 0.1
    return render(with_table(job, start=0.5))


def with_pauses():
    """Rank 1 is slow in one module. The last of its two validations comes after the last step."""
    main, place = Call("main", "/src/train.py", 9), Place("/src/train.py", 9, "main", "GPT.forward")
    ranks = [Rank(number, 2) for number in range(2)]
    for rank, mlp_s in zip(ranks, (0.01, 0.05), strict=True):
        packer, end_ns = RowPacker(EPOCH_NS + 10**9), EPOCH_NS + 9 * 10**9
        for step in range(40):
            notes, row = StepNotes(), {"forward": 0.02 + mlp_s, "other": 0.01}
            for name, seconds in (("Attention.forward", 0.02), ("MLP.forward", mlp_s)):
                notes.add_sample("forward", place, (main, Call("GPT.forward"), Call(name)), seconds)
            if step == 30:
                row |= {schema.VALIDATION_LOOP: 1.0, COUNTS[schema.VALIDATION_LOOP]: 1}
                notes.add_sample(schema.VALIDATION_LOOP, place, (main, Call("evaluate")), 1.0)
            packer.rows.append((0, step, row))
            packer.notes.add(step, notes, timed=True)
        last = {schema.VALIDATION_LOOP: 3.0, COUNTS[schema.VALIDATION_LOOP]: 1}
        rank.requests.append(step_spans.encode(packer.take(last, end_ns, end_ns), rank.resource))
    return render(ranks)


def one_process():
    """It is slower than its baseline, and every name that a user can choose is markup."""
    job, names = Job.healthy(1, 30, noise=0), {"host.name": MARKUP, "service.name": MARKUP}
    job.communication_s = 0
    base = list(with_table(job, **{"train.run.id": MARKUP}))
    job.work["forward"] += 0.1
    places = PLACES | {"forward": {Place(MARKUP, 3, MARKUP, MARKUP): 1.0}}
    [rank] = with_table(job, places=places, nan_from=27, **names, **{"train.run.id": MARKUP})
    first = next(span for span in rank.spans if span.name == "iteration")
    rank.span(MARKUP, 1.0, 1.1, first.span_id, {"train.step": 0})
    rank.span("hang", 8, 19, attributes={"train.hang.phase": MARKUP, "train.hang.stack": MARKUP})
    return render([rank], base)


def long_run():
    """Its table has only means of the steps, and all of its 40 ranks stall together twice."""
    job = Job.healthy(40, 300, noise=0.01)
    job.work["dataloading"][:, 101] += 35
    job.work["dataloading"][:, 102] += 20
    job.work["backward"][5, 150:] += 0.04
    job.work["forward"][33] -= 0.004
    with mock.patch.object(launch, "CELLS", 1):
        return render(with_table(job, places={}, spans=False))


def resumed():
    """The first launch hangs in step 30, and the second goes on from step 20. Its table of ranks
    has every column that there is."""
    first, second = Job.healthy(2, 30, noise=0), Job.healthy(2, 30, noise=0)
    for job in (first, second):
        job.work |= {p: np.full(job.shape, 0.1) for p in STEP_PHASES if p not in job.work}
    second.first_step = 20
    second.work["forward"][:, 5] += 2
    resource = {"host.name": "gpu-h100-0017.cluster.example", "train.pipeline_stage": 1}
    before = list(with_table(first, spans=False, **resource))
    for rank, phase in zip(before, ("backward", "dataloading"), strict=True):
        rank.span("hang", 17, 77, attributes={"train.step": 30, "train.hang.phase": phase})
    later = {"launch": "second", "start": 101.0, "born": 100.0}
    return render([*before, *with_table(second, spans=False, **later, **resource)])


def leaking():
    """Rank 1 leaks, and fails in step 90. The two ranks read their memory in different steps, and
    rank 2 has written nothing. Nobody logs the loss."""
    ranks = [Rank(number, 3) for number in range(2)]
    for rank, steps in zip(ranks, (90, 80), strict=True):
        packer = RowPacker(EPOCH_NS + 10**9)
        for step in range(steps):
            row = {"forward": 0.09, "other": 0.01}
            if step % 2 == rank.rank:
                row[schema.HOST_MEMORY] = 1e9 + 2e7 * step * rank.rank
            packer.rows.append((0, step, row))
            packer.notes.add(step, StepNotes(loss=1 / (step + 1)), timed=True)
            if step % 40 == 39 or step == steps - 1:
                end_ns = EPOCH_NS + (step + 11) * 10**8
                packed = packer.take({}, end_ns, end_ns)
                rank.requests.append(step_spans.encode(packed, rank.resource))
    ranks[1].span("iteration", 10, 10.1, attributes={"train.step": 90})
    ranks[1].spans[-1].status.code, ranks[1].spans[-1].status.message = 2, "MemoryError"
    return render(ranks)


def inspected():
    """Steps 7 and 13 are inspected, and the third of four blocks is slow. It validates before steps
    10 and 13 and at the end, and saves before steps 7 and 20."""
    rank, packer, now = Rank(0, 1), RowPacker(EPOCH_NS + 10**9), 1.0
    blocks = {f"blocks.{n}": 0.05 if n == 2 else 0.01 for n in range(4)}
    modules = [ModuleTime(name, "Block", 1, seconds, 0, 0) for name, seconds in blocks.items()]
    for step in range(31):
        row = {}
        for pause, steps in (("validation_loop", (10, 13, 30)), ("checkpoint_save", (7, 20))):
            if step in steps:
                own = {"train.step": step, "train.loss": 3 / step} if 10 in steps else {}
                rank.span(pause, now, now := now + 0.5, attributes=own)
                row = {pause: 0.5, COUNTS[pause]: 1}
        if step == 30:
            break
        start, at_step = now, {"train.step": step}
        now = rank.iteration(step, now, {"forward": 0.1}, {"train.loss": 1 / (step + 1)})
        if step in (7, 13):
            parent = rank.span("module Net", start, now, rank.spans[-2].span_id, at_step)
            for name, seconds in blocks.items():
                block = rank.span(f"module {name}", start, start + seconds, parent, at_step)
                if seconds > 0.01:
                    rank.span(f"hook {MARKUP}", start, start + 0.04, block, at_step)
                start += seconds
            packer.inspections.append(Inspection(step, 0.1, modules=modules).dumps())
            row[SET_ASIDE] = 1
        packer.rows.append((0, step, row | {"forward": 0.1}))
    end_ns = EPOCH_NS + round(now * 1e9)
    rank.requests.append(step_spans.encode(packer.take(row, end_ns, end_ns), rank.resource))
    return render([rank])


def thousand_ranks():
    # More steps than the page has room for, so a longer run's page is no larger.
    job = Job.healthy(1024, 74)
    job.work["backward"][613, 31:] += 0.04
    return render(with_table(job))


@pytest.fixture(scope="module")
def browser():
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    executable = next(found, None)
    if executable is None:
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=["--disable-gpu"])


class Pages:
    """Loading one takes seconds, so the tests share them."""

    def __init__(self, context, folder):
        self.context, self.folder, self.loaded, self.trouble = context, folder, {}, []

    def load(self, make):
        path, page = self.folder / f"{make.__name__}.html", self.context.new_page()
        path.write_text(make(), encoding="utf-8")
        page.on("pageerror", lambda error: self.trouble.append(error))
        page.on("console", lambda said: said.type == "error" and self.trouble.append(said.text))
        page.on("request", lambda r: r.url.startswith("http") and self.trouble.append(r.url))
        page.goto(path.as_uri())
        return page

    def __call__(self, make):
        if make not in self.loaded:
            self.loaded[make] = self.load(make)
        page = self.loaded[make]
        page.bring_to_front()
        page.wait_for_selector("body[data-drawn]")
        look(page, WIDE, "light")
        page.evaluate("select({...chosenBy('')[0], rank: null})")
        return page


@pytest.fixture(scope="module")
def shared_pages(browser, tmp_path_factory):
    context = browser.new_context(offline=True, viewport=WIDE)
    context.set_default_timeout(PATIENCE_MS)
    expect.set_options(timeout=PATIENCE_MS)
    yield Pages(context, tmp_path_factory.mktemp("pages"))
    context.close()


@pytest.fixture
def pages(shared_pages):
    shared_pages.trouble.clear()
    yield shared_pages
    assert shared_pages.trouble == []


def look(page, size, theme):
    page.set_viewport_size(size)
    page.emulate_media(color_scheme=theme)
    page.wait_for_function(
        "() => +document.body.dataset.width === plotWidth()"
        " && document.body.dataset.paper === themed('paper')"
    )


def pixel(page, chart, x, y):
    """Return where these data coordinates are in the window."""
    return page.evaluate(
        """([id, x, y]) => {
            const chart = document.getElementById(id);
            chart.scrollIntoView({block: "nearest"});
            const box = chart.getBoundingClientRect(), {xaxis, yaxis} = chart._fullLayout;
            const pixels = (axis, value) => axis._offset + axis.l2p(value);
            return [box.left + pixels(xaxis, x), box.top + pixels(yaxis, y)];
        }""",
        [chart, x, y],
    )


def tip_at(page, chart, x, y):
    """Move the mouse to these data coordinates, and wait for the label that comes up."""
    page.evaluate("id => Plotly.Fx.unhover(id)", chart)
    left, top = pixel(page, chart, x, y)
    page.mouse.move(left - 1, top)
    page.mouse.move(left, top)
    return page.wait_for_selector(f"#{chart} .hovertext").text_content()


def click_at(page, chart, x, y):
    tip = tip_at(page, chart, x, y)
    page.mouse.click(*pixel(page, chart, x, y))
    return tip


def drag(page, chart, start, end, y):
    page.mouse.move(*pixel(page, chart, start, y))
    page.mouse.down()
    page.mouse.move(*pixel(page, chart, end, y), steps=3)
    page.mouse.up()


def trace(page, chart, name):
    return page.evaluate(
        "([id, name]) => document.getElementById(id).data.find(t => t.name === name)", [chart, name]
    )


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def enter(page, field, text):
    page.fill(field, text)
    page.press(field, "Enter")


def has_open(page, title):
    expect(page.locator("#waterfall-title")).to_have_text(title)


def marked_rank(page):
    """Return the label of the row that has a frame."""
    [frame] = page.evaluate("document.getElementById('waterfall').layout.shapes")
    return texts(page, "#waterfall .ytick")[round(frame["y0"] + 0.5)]


def test_a_click_on_the_heat_map_opens_that_step_for_all_ranks(pages):
    page = pages(slow_loader)

    assert page.inner_text("#verdict").startswith("Rank 2 on node0 is slow in dataloading")
    assert "waiting for stragglers" in page.text_content("#goodput")
    assert "gradient_sync" in page.text_content("#phases-legend")
    assert page.inner_text("#ranks .marked") == "38.3"
    assert trace(page, "waterfall", "dataloading")["x"] == pytest.approx([5, 5, 55, 5], abs=0.01)

    assert click_at(page, "heatmap", 7, 1) == "rank 1, step 7+100 ms"

    has_open(page, "Step 7, all ranks")
    waits = trace(page, "waterfall", "gradient_sync")["x"]
    assert trace(page, "waterfall", "forward")["x"] == pytest.approx([30, 130, 30, 30], abs=0.01)
    assert waits == pytest.approx([104, 4, 104, 104], abs=0.01)
    page.click("#later")
    has_open(page, "Step 8, all ranks")


def test_a_tip_names_the_span_under_the_pointer_with_the_number_of_the_table(pages):
    page = pages(slow_loader)
    enter(page, "#step", "7")
    lengths = {"dataloading": 5, "forward": 30, "backward": 55, "gradient_sync": 104}
    lengths |= {"optimizer_step": 8, "other": 2}
    start = 0
    for phase, ms in lengths.items():
        for share in (0.2, 0.8):
            tip = tip_at(page, "waterfall", start + share * ms, 0)
            assert tip == f"rank 0{phase}: {ms:.{0 if ms > 100 else 1}f} ms"
        start += ms
    column = texts(page, "#ranks th").index("backward")
    assert texts(page, "#ranks tbody tr:first-child td")[column] == "55.0"


def test_a_step_can_be_typed_linked_and_reloaded_by_keyboard(pages):
    page = pages(slow_loader)
    assert texts(page, "#verdict .links a") == ["a typical step", "rank 2", "step 20", "step 59"]

    page.focus("#verdict a:text-is('step 20')")
    page.keyboard.press("Enter")
    has_open(page, "Step 20, all ranks")
    assert marked_rank(page) == "rank 2"
    page.keyboard.press("ArrowRight")
    has_open(page, "Step 21, all ranks")
    for key in ("Tab", "Tab", "4", "1", "Enter"):
        page.keyboard.press(key)
    has_open(page, "Step 41, all ranks")
    assert page.url.endswith("#step=41&rank=2")

    page.reload()
    page.wait_for_selector("body[data-drawn]")
    has_open(page, "Step 41, all ranks")
    assert marked_rank(page) == "rank 2"
    page.goto(page.url.replace("41&rank=2", "3&rank=0"))
    has_open(page, "Step 3, all ranks")
    assert marked_rank(page) == "rank 0"


def test_a_step_or_rank_that_does_not_exist_is_said_so(pages):
    page = pages(slow_loader)
    for field, text, notice in [
        ("#step", "1,000", "Step 1000 is not in this page. The nearest is step 59."),
        ("#step", "last", "A step is a whole number."),
        ("#rank", "9", "There is nothing of rank 9."),
        ("#rank", "", ""),
    ]:
        enter(page, field, text)
        expect(page.locator("#notice")).to_have_text(notice)
    has_open(page, "Step 59, all ranks")


@pytest.mark.slow
def test_the_chosen_rank_is_shown_marked_and_stays(pages):
    page = pages(long_run)
    # It is the fastest, and so not among the first 32.
    assert "rank 33" not in texts(page, "#waterfall .ytick")

    assert click_at(page, "heatmap", 10, 33).startswith("rank 33, steps 40 to 43")

    expect(page.locator("#rank")).to_have_value("33")
    assert marked_rank(page) == texts(page, "#waterfall .ytick")[0] == "rank 33"
    page.select_option("#page", "1")
    for arrow in ("#later", "#later", "#earlier"):
        before = page.input_value("#step")
        page.click(arrow)
        assert page.input_value("#step") != before
        assert (marked_rank(page), page.input_value("#page")) == ("rank 33", "1")
        assert len(texts(page, "#waterfall .ytick")) == 8


@pytest.mark.slow
def test_every_step_that_the_verdict_names_opens_in_a_long_run(pages):
    page = pages(long_run)
    named = re.findall(r"(?:step|(?<=\d) to) (\d+)\b", " ".join(texts(page, "#verdict strong")))
    assert {"101", "102", "299"} < set(named)

    for step in named:
        page.get_by_role("link", name=f"step {step}", exact=True).first.click()
        has_open(page, f"Step {step}, all ranks")
        assert page.inner_text("#notice") == ""
        if stall_s := {"101": 35, "102": 20}.get(step):
            loading = trace(page, "waterfall", "dataloading")["x"]
            assert loading == pytest.approx([stall_s] * 32, abs=0.01)


@pytest.mark.slow
def test_a_spike_that_is_cut_off_has_a_mark_which_opens_it(pages):
    page = pages(long_run)
    enter(page, "#step", "0")
    peaks = trace(page, "phases", "peaks")

    assert texts(page, "#phases .annotation") == ["+35.0 s"]
    assert click_at(page, "phases", *peaks["x"], *peaks["y"]) == "step 101a stall of 35.0 s"
    has_open(page, "Step 101, all ranks")
    assert texts(page, "#waterfall .xtick")[-2:] == ["30 s", "35 s"]


def test_zooming_keeps_the_numbers_and_the_step(pages):
    page = pages(slow_loader)
    enter(page, "#step", "5")

    drag(page, "heatmap", 31, 34, 1)

    for chart in ("heatmap", "phases", "loss"):
        expect(page.locator(f"#{chart} .xtick")).to_have_text(["31", "32", "33", "34"])
    tip_at(page, "heatmap", 33, 1)
    page.mouse.dblclick(*pixel(page, "heatmap", 33, 1))
    expect(page.locator("#phases .xtick").first).to_have_text("0")
    # Timers fire in order, so a click that was held back would have come before this one.
    page.evaluate("() => new Promise(done => setTimeout(done, DOUBLE_CLICK_MS))")
    has_open(page, "Step 5, all ranks")

    drag(page, "phases", 11, 14, 50)
    expect(page.locator("#heatmap .xtick").first).to_have_text("11")
    click_at(page, "phases", 12, 50)
    has_open(page, "Step 12, all ranks")
    page.click("#unzoom")
    expect(page.locator("#heatmap .xtick").first).to_have_text("0")


def test_legends_have_one_order(pages):
    page = pages(slow_loader)
    phases = ["dataloading", "forward", "backward", "optimizer_step", "other", "gradient_sync"]
    assert texts(page, "#phases-legend li") == texts(page, "#waterfall-legend li") == phases


def contrast(*colours):
    def luminance(colour):
        values = np.array(re.findall(r"[\d.]+", colour)[:3], dtype=float) / 255
        linear = np.where(values <= 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)
        return linear @ [0.2126, 0.7152, 0.0722] + 0.05

    return max(map(luminance, colours)) / min(map(luminance, colours))


def assert_readable(page, size, theme):
    look(page, size, theme)
    seen = page.evaluate(
        """() => {
            const all = (selector, read) => [...document.querySelectorAll(selector)].map(read);
            const style = getComputedStyle, box = (each) => each.getBoundingClientRect();
            const paper = style(document.body).backgroundColor;
            const inks = [
                ...all(".statement", each => [style(each).color, style(each).backgroundColor]),
                ...all("a, .hint, td, .legend li", each => [style(each).color, paper]),
                ...all(".xtick text, .ytick text", each => [style(each).fill, paper]),
            ];
            return {
                paper,
                inks: [...new Set(inks.map(pair => pair.join("|")))],
                plotPapers: all(".main-svg:first-child", each => style(each).backgroundColor),
                plots: all(".js-plotly-plot:not([hidden]) .nsewdrag", each => box(each).width),
                pageWidth: document.documentElement.scrollWidth,
                cutOff: all(".wide", each => each.scrollWidth > each.clientWidth),
                edges: all(".legend li, .ytick, .annotation", e => [box(e).left, box(e).right]),
                ticks: all(".xtick, .ytick", each => each.textContent),
            };
        }"""
    )
    assert (contrast(seen["paper"], "0 0 0") < 2) == (theme == "dark")
    assert set(seen["plotPapers"]) == {seen["paper"]}
    assert min(contrast(*pair.split("|")) for pair in seen["inks"]) >= 4.5
    assert min(seen["plots"]) >= 0.7 * size["width"]
    assert seen["pageWidth"] <= size["width"]
    assert 0 <= np.min(seen["edges"]) < np.max(seen["edges"]) <= size["width"]
    assert size == NARROW or not any(seen["cutOff"])
    assert not [tick for tick in seen["ticks"] if re.search(r"\dk m?s|\d{4} ms", tick)]


@pytest.mark.parametrize("theme", ["light", "dark"])
@pytest.mark.slow
def test_it_is_readable_at_both_widths_in_both_themes(pages, theme):
    page = pages(resumed)
    assert texts(page, "#ranks th")[4:] == list(STEP_PHASES)
    for size in (NARROW, WIDE):
        assert_readable(page, size, theme)


def test_one_process_has_no_peers(pages):
    page = pages(one_process)
    words = page.inner_text("body")

    assert re.findall("peers|other ranks|all ranks|each rank|(?:by|on|the) rank", words, re.I) == []
    assert page.locator("#heatmap, #rank:visible").count() == 0
    assert_readable(page, NARROW, "dark")


def test_a_comparison_draws_the_baseline_under_a_grave_headline(pages):
    page = pages(one_process)

    assert "100% slower" in page.inner_text("#verdict .regression strong")
    borders = "all => all.map(each => getComputedStyle(each).borderLeftColor)"
    grave, regression = page.eval_on_selector_all(".statement.hang, .statement.regression", borders)
    assert regression == grave
    assert trace(page, "compared", "forward")["x"] == pytest.approx([30, 130], abs=0.01)
    assert trace(page, "phases", "baseline")["y"] == pytest.approx([100, 100], abs=0.01)
    assert trace(page, "throughput", "samples/s")["y"] == pytest.approx([40] * 30)
    assert trace(page, "throughput", "baseline's samples/s")["y"] == pytest.approx([80] * 30)


@pytest.mark.slow
def test_a_resumed_run_names_its_launches(pages):
    page = pages(resumed)

    assert texts(page, "#launches td:nth-child(2)") == ["first", "second"]
    assert texts(page, "#launches td:last-child") == ["0 to 29", "20 to 49"]
    assert texts(page, "#heatmap .annotation") == ["launch 1", "launch 2"]
    # Both launches ran the step of the stall.
    page.click("#verdict .stall a")
    has_open(page, "Step 25 of launch 2, all ranks")
    page.select_option("#launch", "1")
    has_open(page, "Step 25 of launch 1, all ranks")
    assert trace(page, "waterfall", "forward")["x"] == pytest.approx([30, 30], abs=0.01)


@pytest.mark.slow
def test_the_step_of_a_hang_opens_although_it_never_ended(pages):
    page = pages(resumed)

    page.locator("#verdict .hang").get_by_role("link", name="step 30").first.click()

    has_open(page, "Step 30 of launch 1, all ranks")
    assert "did not record the end of this step" in page.inner_text("#waterfall-hint")
    assert trace(page, "waterfall", "hang")["x"] == pytest.approx([60, 60])


def test_a_finding_has_its_saving_and_its_code(pages):
    page = pages(slow_loader)

    assert page.inner_text(".straggler .saving") == (
        "A fix would save 50.0 ms a step, and 2.00 s in this run."
    )
    page.click(".straggler summary")
    assert texts(page, ".straggler td") == [
        *("decode (src/data.py:12), in Image.open", "37.5 ms"),
        *("decode (src/data.py:14)", "12.5 ms"),
    ]


def test_the_flame_graph_goes_from_phase_to_function_line_and_callee(pages):
    page = pages(slow_loader)

    page.focus("#flame button:text-matches('^forward,')")
    page.keyboard.press("Enter")

    assert texts(page, "#flame button")[1:] == [
        "forward, 30.4 ms",
        *("Net.forward, 24.3 ms", "model.py:40, 24.3 ms"),
        *("Linear.forward, 18.2 ms", "gelu, 6.1 ms"),
        *("loss_of, 6.1 ms", "model.py:77, 6.1 ms"),
    ]
    whole, callee = (page.locator("#flame button").nth(n).bounding_box() for n in (1, 4))
    assert callee["width"] / whole["width"] == pytest.approx(0.6, abs=0.01)
    page.hover("#flame button:has-text('gelu')")
    assert page.inner_text("#flame-detail").startswith(
        "Net.forward (/src/model.py:40), in gelu: 6.1"
    )
    page.click("#flame button")
    assert "decode, 13.3 ms" in texts(page, "#flame button")


def test_the_flame_graph_shows_the_chosen_ranks_paths_and_keeps_pauses_apart(pages):
    page = pages(with_pauses)

    def boxes(whose, step, forward, modules):
        return [
            f"mean step of {whose}, {step} ms",
            *(f"{name}, {forward} ms" for name in ("forward", "main", "train.py:9", "GPT.forward")),
            *modules,
            "other, 10.0 ms",
            f"mean validation loop of {whose}, 2.00 s",
            *(f"{name}, 2.00 s" for name in ("main", "train.py:9", "evaluate")),
        ]

    attention = "Attention.forward, 20.0 ms"
    mean = boxes("all ranks", 60.0, 50.0, ["MLP.forward, 30.0 ms", attention])
    assert texts(page, "#flame button") == mean
    enter(page, "#rank", "1")
    own = boxes("rank 1", 80.0, 70.0, ["MLP.forward, 50.0 ms", attention])
    assert texts(page, "#flame button") == own
    enter(page, "#rank", "5")
    assert texts(page, "#flame button") == mean
    assert "no graph of rank 5" in page.inner_text("#flame-detail")


def test_loss_throughput_and_memory_are_drawn_over_the_steps(pages):
    page = pages(slow_loader)

    assert trace(page, "loss", "loss")["y"] == pytest.approx(1 / np.arange(1, 61), rel=1e-4)
    rates = trace(page, "throughput", "samples/s")["y"]
    assert [rates[0], rates[-1]] == pytest.approx([32 / 0.104, 32 / 0.154], rel=1e-4)
    assert trace(page, "memory", "host, rank 0")["y"] == pytest.approx(2 + np.arange(60) / 1e4)
    assert tip_at(page, "loss", 3, 0.25) == "step 3loss: 0.25"
    assert trace(pages(one_process), "loss", "nonfinite")["x"] == [27, 28, 29]


@pytest.mark.slow
def test_without_spans_the_loss_is_the_first_and_last_of_each_part_of_the_table(pages):
    sparse = trace(pages(long_run), "loss", "loss")["y"]
    assert [sparse[0], sparse[-1]] == pytest.approx([1, 1 / 300], rel=1e-4)


def test_names_from_spans_stay_text(pages):
    page = pages(one_process)
    enter(page, "#step", "0")

    for selector in ("h1", "#verdict strong", "#verdict pre", "#ranks", "#baseline h2", "#flame"):
        assert MARKUP in page.inner_text(selector)
    assert tip_at(page, "waterfall", 50, 0.3) == f"{MARKUP}: 100 ms"
    assert tip_at(page, "waterfall", 50, -0.1) == "forward: 130 ms"
    page.locator("#flame button", has_text=MARKUP).last.hover()
    assert page.inner_text("#flame-detail").count(MARKUP) == 3
    assert page.locator("img, b").count() == 0


def ticks_of(page, chart, axis="x"):
    return page.locator(f"#{chart} .{axis}tick")


def marks_of(page, chart):
    traces = page.evaluate("id => document.getElementById(id).data", chart)
    return [tip for each in traces if each.get("yaxis") == "y2" for tip in each["hovertext"]]


def reopen(page, address=""):
    page.goto("about:blank")
    page.goto(address)
    page.wait_for_selector("body[data-drawn]")


@pytest.mark.slow
def test_a_memory_line_belongs_to_one_rank_and_its_finding_leads_to_it(pages):
    page = pages(leaking)

    assert texts(page, "#memory-legend li")[:2] == ["host, rank 1", "host, rank 0"]
    leak = 1 + 0.02 * np.arange(1, 80, 2)
    assert trace(page, "memory", "host, rank 1")["y"] == pytest.approx(leak)
    assert trace(page, "memory", "host, rank 0")["y"] == [1] * 45
    page.locator("#verdict .finding").get_by_role("link", name="the memory chart").click()
    expect(page.locator("#memory")).to_be_in_viewport(ratio=1)
    assert page.url.endswith("&rank=1&view=memory")


@pytest.mark.slow
def test_pauses_restarts_hangs_and_failures_are_marked(pages):
    page = pages(inspected)
    pauses = [
        *(f"validation loop {when}: 500 ms" for when in ("before step 10", "before step 13")),
        "validation loop after step 29: 500 ms",
        *(f"checkpoint save before step {step}: 500 ms" for step in (7, 20)),
    ]
    assert marks_of(page, "loss") == marks_of(page, "phases")[2:] == pauses
    validated = trace(page, "loss", "validation loss")
    assert validated["y"] == pytest.approx([3 / 10, 3 / 13, 3 / 30], rel=1e-4)
    assert tip_at(page, "loss", validated["x"][0], 0.3) == "step 9validation loss: 0.3"

    assert marks_of(pages(resumed), "heatmap") == ["launch 2 starts", "a hang in step 30"]
    assert marks_of(pages(leaking), "memory") == ["rank 1 failed in step 90"]


@pytest.mark.slow
def test_back_and_forward_go_through_steps_and_zooms(pages):
    page = pages(slow_loader)
    reopen(page, address := page.url.partition("#")[0])
    opening = page.inner_text("#waterfall-title")
    enter(page, "#step", "5")
    drag(page, "phases", 11, 14, 50)
    expect(page).to_have_url(f"{address}#step=5&rank=2&zoom=11-14")
    drag(page, "waterfall", 40, 60, 1)
    expect(page).to_have_url(re.compile(r"&zoom=11-14&ms=(39|40)[\d.]*-(59|60)[\d.]*$"))

    page.reload()
    expect(ticks_of(page, "loss")).to_have_text(["11", "12", "13", "14"])
    expect(ticks_of(page, "waterfall").nth(2)).to_have_text(re.compile(r"^[45]\d ms"))
    page.wait_for_selector("body[data-drawn]")
    page.go_back()
    expect(ticks_of(page, "waterfall").first).to_have_text("0 ms")
    page.go_back()
    expect(ticks_of(page, "loss").first).to_have_text("0")
    has_open(page, "Step 5, all ranks")
    page.go_back()
    has_open(page, opening)
    assert page.url == address
    page.go_forward()
    has_open(page, "Step 5, all ranks")

    page.goto(f"{address}#step=1000&zoom=70-57&ms=x&view=nothing")
    expect(page).to_have_url(f"{address}#step=59&zoom=57-59")
    expect(ticks_of(page, "phases")).to_have_text(["57", "58", "59"])


@pytest.mark.slow
def test_a_zoom_in_the_address_tells_launches_apart(pages):
    page = pages(resumed)

    drag(page, "heatmap", 32, 35, 1)

    expect(page).to_have_url(re.compile(r"zoom=22\.1-25\.1$"))
    page.go_back()
    expect(ticks_of(page, "phases").first).to_have_text("0")
    page.go_forward()
    expect(page.locator("#heatmap .annotation")).to_have_text(["launch 2"])


@pytest.mark.slow
def test_the_page_opens_on_the_gravest_finding_and_a_link_opens_its_evidence(pages):
    page = pages(resumed)
    reopen(page, page.url.partition("#")[0])
    # The stall in the second launch is longer, and the hang is graver.
    has_open(page, "Step 30 of launch 1, all ranks")
    expect(page.locator("#verdict")).to_be_in_viewport()

    page = pages(slow_loader)
    enter(page, "#step", "3")
    page.get_by_role("link", name="a typical step").click()
    expect(page.locator("#rank")).to_have_value("2")
    assert 20 < int(page.input_value("#step")) < 59
    assert trace(page, "waterfall", "dataloading")["x"] == pytest.approx([5, 5, 55, 5], abs=0.01)


@pytest.mark.slow
def test_the_steps_on_both_sides_of_a_change_open_in_a_large_run(pages):
    page = pages(thousand_ranks)

    for step, least_ms, most_ms in [(30, 45, 65), (31, 85, 105)]:
        page.evaluate("hash => { location.hash = hash }", f"#step={step}&rank=613")
        has_open(page, f"Step {step}, all ranks")
        assert least_ms < trace(page, "waterfall", "backward")["x"][0] < most_ms
    tip = tip_at(page, "heatmap", page.evaluate("columnAt('31')"), 613 // 8)
    assert re.match(r"rank 613, steps? 31\b", tip)


@pytest.mark.slow
def test_missing_data_looks_missing(pages):
    page = pages(leaking)

    assert texts(page, "#heatmap .ytick") == ["rank 0", "rank 1", "rank 2"]
    hatched = trace(page, "heatmap", "no data")
    assert (hatched["y"], hatched["base"], hatched["x"]) == ([1, 2], [79.5, -0.5], [10, 90])
    assert "no data" in texts(page, "#heatmap-legend li")
    assert tip_at(page, "heatmap", 85, 1) == "rank 1, step 85no data"
    enter(page, "#step", "85")
    expect(page.locator("#waterfall .annotation")).to_have_text(["no data"])
    assert "There is no data of rank 2." in page.inner_text("#waterfall-hint")

    assert page.locator("#loss .point").count() > page.locator("#loss .js-line").count() == 0
    assert page.inner_text("#loss-hint") == (
        "The loss is known at only 6 of the chart's 90 points. "
        "For a whole curve, call ot.log(loss=...)."
    )
    assert pages(slow_loader).inner_text("#loss-hint") == ""


@pytest.mark.slow
def test_a_zoomed_curve_gets_its_own_axis(pages):
    page = pages(slow_loader)

    drag(page, "loss", 39, 49, 0.5)

    expect(ticks_of(page, "loss").first).to_have_text("39")
    for chart, values in [("loss", (1 / 50, 1 / 40)), ("memory", (2.0039, 2.0049))]:
        low, high = page.evaluate("id => document.getElementById(id).layout.yaxis.range", chart)
        assert values[0] - 0.005 < low < values[0] < values[1] < high < values[1] + 0.005


@pytest.mark.slow
def test_a_finger_scrolls_taps_and_zooms(pages, browser):
    address = pages(slow_loader).url.partition("#")[0]
    with browser.new_context(viewport=NARROW, has_touch=True, is_mobile=True) as phone:
        phone.set_default_timeout(PATIENCE_MS)
        page = phone.new_page()
        reopen(page, f"{address}#step=5")
        screen = phone.new_cdp_session(page)

        def swipe(start, end):
            points = np.linspace(start, end, 5).tolist()
            for kind, (x, y) in zip(["touchStart", *["touchMove"] * 4], points, strict=True):
                touch = {"type": kind, "touchPoints": [{"x": x, "y": y}]}
                screen.send("Input.dispatchTouchEvent", touch)
            # The finger comes to rest, as the next tap would only stop a fling.
            page.wait_for_timeout(150)
            screen.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

        swipe(pixel(page, "phases", 10, 50), pixel(page, "phases", 30, 50))
        expect(page).to_have_url(f"{address}#step=5&zoom=10-30")
        page.tap("#unzoom")
        expect(page).to_have_url(f"{address}#step=5")
        page.touchscreen.tap(*pixel(page, "phases", 40, 50))
        has_open(page, "Step 40, all ranks")

        x, y = pixel(page, "heatmap", 20, 1)
        top = page.evaluate("scrollY")
        swipe((x, y), (x, y - 40))
        page.wait_for_function("top => scrollY > top", arg=top)
        page.evaluate("() => new Promise(done => setTimeout(done, DOUBLE_CLICK_MS))")
        assert page.url == f"{address}#step=40"


@pytest.mark.slow
def test_an_inspected_step_opens_and_shows_its_modules_nested(pages):
    page = pages(inspected)
    assert texts(page, "#modules .marked") == ["blocks.2 (Block)"]
    assert "blocks.2" in page.inner_text("#costs li")

    page.click("#costs a")

    has_open(page, "Step 13")
    assert "was inspected" in page.inner_text("#waterfall-hint")
    calls = trace(page, "calls", "modules")
    assert calls["y"] == [0, 1, 1, 1, 2, 1]
    assert "blocks.2: 50.0 ms" in texts(page, "#calls .bartext")
    assert tip_at(page, "calls", 30, 2) == f"hook {MARKUP}: 40.0 ms"
    assert page.locator("img, b").count() == 0
    assert_readable(page, NARROW, "dark")
    look(page, WIDE, "light")

    # It has no column, which must show neither as a gap nor in the arrows and the zoom.
    assert trace(page, "phases", "forward")["y"] == pytest.approx([100] * 28)
    assert page.inner_text("#loss-hint") == ""
    for arrow, step in [("#later", 14), ("#earlier", 13), ("#earlier", 12)]:
        page.click(arrow)
        has_open(page, f"Step {step}")
    expect(page.locator("#calls")).to_be_hidden()
    drag(page, "phases", 5, 8, 50)
    expect(ticks_of(page, "phases")).to_have_text(["5", "6", "8", "9"])
    box = page.locator("#phases .xy2 .point").first.bounding_box()
    page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    has_open(page, "Step 7")
    assert page.url.endswith("#step=7&zoom=5-9")


@pytest.mark.slow
def test_links_work_in_the_sandboxed_frame_of_a_notebook(pages):
    def notebook():
        inner = html.escape(resumed())
        return (
            f'<iframe sandbox="allow-scripts" width="900" height="900" srcdoc="{inner}"></iframe>'
        )

    frame = pages.load(notebook).frame_locator("iframe")
    frame.locator("body[data-drawn]").wait_for()

    frame.locator("#verdict .hang").get_by_role("link", name="step 30").first.click()
    has_open(frame, "Step 30 of launch 1, all ranks")
    frame.locator("#step").fill("3")
    frame.locator("#step").press("Enter")
    has_open(frame, "Step 3 of launch 1, all ranks")


@pytest.mark.slow
def test_a_thousand_ranks_stay_small_and_show_the_straggler(pages):
    page = pages(thousand_ranks)

    assert (pages.folder / "thousand_ranks.html").stat().st_size < 10_000_000
    assert page.text_content("#heatmap .annotation") == "rank 613"
    assert tip_at(page, "heatmap", 30, 613 // 8).startswith("rank 613, step")
    assert page.text_content("#waterfall .ytick") == "rank 613"
    assert page.locator("#page option").count() == 32
    page.select_option("#page", "31")
    expect(page.locator("#waterfall .ytick").first).not_to_have_text("rank 613")
    assert len(trace(page, "waterfall", "backward")["x"]) == 32
    page.click("#verdict a")
    expect(page.locator("#page")).to_have_value("0")
    assert marked_rank(page) == "rank 613"
    assert_readable(page, NARROW, "dark")
