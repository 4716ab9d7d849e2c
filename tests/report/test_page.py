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
from otel_train.diagnose.table.notes import StepNotes
from otel_train.diagnose.table.rows import COUNTS, RowPacker
from otel_train.diagnose.table.timings import NONFINITE
from otel_train.sensors.paths import Call
from otel_train.sensors.places import Place
from otel_train.store.otlp import steps as step_spans
from otel_train.store.reader import launch
from otel_train.views.baseline import compare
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
    return render(with_table(job))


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


def thousand_ranks():
    # More steps than the page has room for, so a longer run's page is no larger.
    job = Job.healthy(1024, 74)
    job.work["backward"][613] += 0.04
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
        page.evaluate("select({waterfall: firstToOpen(), rank: null, page: 0})")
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
    assert texts(page, "#verdict .links a") == ["rank 2", "step 20", "step 59"]

    page.focus("#verdict a")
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
                plots: all(".nsewdrag", each => box(each).width),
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
    assert trace(page, "memory", "host")["y"] == pytest.approx(2 + np.arange(60) / 1e4)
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
    assert tip_at(page, "heatmap", 3, 613 // 8).startswith("rank 613, step")
    assert page.text_content("#waterfall .ytick") == "rank 613"
    assert page.locator("#page option").count() == 32
    page.select_option("#page", "31")
    expect(page.locator("#waterfall .ytick").first).not_to_have_text("rank 613")
    assert len(trace(page, "waterfall", "backward")["x"]) == 32
    page.click("#verdict a")
    expect(page.locator("#page")).to_have_value("0")
    assert marked_rank(page) == "rank 613"
    assert_readable(page, NARROW, "dark")
