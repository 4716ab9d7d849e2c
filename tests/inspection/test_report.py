"""The report names modules: on its first screen, and in each kind of statement."""

import json
import re
import time

import pytest
import torch
from torch import nn

import otel_train as ot
from otel_train.cli import main
from otel_train.testing import capture
from tests import jobs
from tests.inspection.parts import Apply, Clock, linear, train


def sleeping(seconds):
    """`seconds` may be a function of the step."""

    def forward(self, x):
        time.sleep(seconds(Clock.step) if callable(seconds) else seconds)
        return x * 2

    return Apply(forward)


def model_with(*seconds):
    blocks = nn.Sequential(*map(sleeping, seconds))
    return Apply(lambda self, x: self.blocks(self.first(x)), first=linear(), blocks=blocks)


def run(model, update=None, folder="runs", steps=16, **settings):
    with capture(dir=folder, **settings):
        ot.instrument(train)(model, update, steps)


@pytest.fixture
def report(capsys):
    def read(*arguments):
        main(["report", *arguments])
        text = capsys.readouterr().out
        main(["report", "--json", *arguments])
        return text, json.loads(capsys.readouterr().out)

    return read


def finding(document, kind):
    [found] = [each for each in document["findings"] if each["kind"] == kind]
    return found


def smooth_the_weights():
    time.sleep(0.025)


def test_the_first_screen_has_the_three_largest_costs(report):
    model = model_with(0, 0, 0.07, 0)
    model.first.bias.register_hook(lambda gradient: time.sleep(0.014))
    run(model, lambda x: model(x).sum().backward() or smooth_the_weights())
    text, document = report("runs")

    screen = text[: text.index("1 rank, 16 steps")]
    assert re.search(r"ms +\d+%  module blocks.2 \(Apply\), [\d.]+ times as long as those", screen)
    assert re.search(r"%  outside the phases: .*smooth_the_weights \(", screen)
    assert "otel-train profile" in screen and "Checked" not in screen
    assert document["costs"][0]["module"] == document["modules"][0]["name"] == "blocks.2"
    assert (len(document["costs"]), document["inspected_steps"]) == (3, [7, 14])
    assert re.search(r"blocks.2 \(Apply\) +1 ", text) and "hook <lambda>" in text
    for phase in ("forward", "backward"):
        parts = [*document["modules"], *document["hooks"]]
        share = sum(each[f"{phase}_seconds"] for each in parts) / document["phases"][phase]["mean"]
        assert 0.5 < share <= 1 + 1e-6


def test_without_inspected_steps_it_has_lines_and_says_how_to_see_more(report):
    run(model_with(0.03), steps=7)
    text, document = report("runs")
    assert re.search(r"%  forward: .*forward \(inspection/test_report.py:\d+\)", text)
    assert "To see the modules, train for more than 7 steps" in text
    assert (document["modules"], document["costs"][0]["what"]) == ([], "forward")


@pytest.mark.parametrize(("start_s", "shown"), [(0.5, False), (0, True)])
def test_a_trial_that_mostly_starts_has_no_goodput(report, monkeypatch, start_s, shown):
    monkeypatch.setattr("otel_train.views.summary.TRIAL_STARTUP", 0.5 if start_s else 0.9)
    run(model_with(lambda step: start_s if step == 0 else 0.01), steps=7)
    text, document = report("runs")
    assert ("Goodput:" in text) == shown and document["goodput"]["ratio"] > 0


def test_a_module_of_every_other_step_is_not_taken_for_another(report):
    def forward(self, x):
        return self.cheap(self.penalty(x) if Clock.step % 2 == 0 else x)

    run(nn.Sequential(linear(), Apply(forward, cheap=sleeping(0.01), penalty=sleeping(0.08))))
    assert report("runs")[1]["costs"][0]["module"] == "1.penalty"


def test_what_only_other_steps_do_is_no_modules(report):
    run(model_with(lambda step: 0.01 + 0.15 * (step % 5 == 0 and step > 0)))
    [cost, *_] = report("runs")[1]["costs"]
    assert cost["what"] == "forward, in steps that are slower than the inspected ones"


def test_a_loop_over_samples_outside_the_model(report):
    model = nn.Sequential(linear(), nn.Tanh(), linear())

    def update(x):
        sum(model(row).sum() for row in x.repeat(80, 1)).backward()

    run(model, update, steps=25)
    found = finding(report("runs")[1], "many_small_calls")
    assert found["summary"] == "One line calls the module Sequential 320 times in each step."
    assert found["code"][0]["line"] == update.__code__.co_firstlineno + 1


def test_a_recurrence_of_operators(report):
    class Scan(nn.Module):
        def forward(self, x):
            state = x
            for _ in range(600):
                state = (0.9 * state + x).tanh()
            return state

    run(nn.Sequential(linear(), Scan()), steps=25)
    found = finding(report("runs")[1], "many_small_calls")
    assert found["summary"] == "The module 1 runs 1,800 small operators in each step."
    assert (found["module"], found["code"][0]["function"]) == ("1", "forward")


def test_a_forward_hook_on_every_module(report):
    def check_for_nan(module, inputs, output):
        time.sleep(0.01)

    model = model_with(0.005, 0.005)
    for module in model.modules():
        module.register_forward_hook(check_for_nan)
    run(model)
    found = finding(report("runs")[1], "slow_hook")
    assert "the forward hook check_for_nan runs 5 times" in found["evidence"]
    assert (found["phase"], found["code"][0]["function"]) == ("forward", "check_for_nan")


@pytest.mark.slow
@pytest.mark.parametrize(
    "added_s", [lambda step: 0.05 * (step >= 20), lambda step: 0.0012 * step], ids=["jump", "ramp"]
)
def test_a_slowdown_names_its_module(report, added_s):
    """The ramp's slowest steps come after the last inspected one."""
    run(model_with(0.01, lambda step: 0.01 + added_s(step), 0.01), steps=60)
    text, document = report("runs")
    assert finding(document, "slowdown")["module"] == "blocks.1"
    assert "In the model: module blocks.1." in text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seconds", "module"),
    [((0.01, 0.07, 0.01), "blocks.1"), ((0.01, 0.01, 0.01, 0.06), "blocks.3")],
)
def test_a_regression_names_its_module(report, seconds, module):
    run(model_with(0.01, 0.01, 0.01), folder="before")
    run(model_with(*seconds), folder="after")
    text, document = report("after", "--baseline", "before")
    assert finding(document, "regression")["module"] == module
    assert document["baseline"]["modules"][0]["name"] == module
    assert f"In the model: module {module}." in text and re.search(rf"{module} .* \+\d", text)


def slow_on_rank_1(rank):
    model = nn.parallel.DistributedDataParallel(model_with(0.01, 0.01 + 0.08 * rank))
    torch.manual_seed(rank)
    update = lambda x: model(torch.randn_like(x)).sum().backward()  # noqa: E731
    ot.instrument(train, dir="runs")(model, update, 16)


@pytest.mark.slow
def test_a_straggler_names_its_module_and_the_table_has_the_mean(report):
    jobs.run(slow_on_rank_1, 2)
    document = report("runs")[1]
    assert [(e["rank"], e["module"]) for e in document["stragglers"]] == [(1, "module.blocks.1")]
    assert document["modules"][0]["forward_seconds"] == pytest.approx(0.05, rel=0.3)


def test_the_report_says_that_it_saw_no_loader_and_no_module(report):
    weight = nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([weight], lr=0.01)
    with capture(dir="runs"):
        ot.instrument(lambda: [weight.sum().backward() or optimizer.step() for _ in range(6)])()
    notes = " ".join(report("runs")[1]["notes"])
    assert "No loader was seen" in notes and "No call of a module was seen" in notes
