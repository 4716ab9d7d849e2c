"""Tracing adds no graph, graph break or recompilation to compiled code."""

import contextlib

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

import otel_train as ot
from otel_train.hooks.patching import uncompiled
from otel_train.testing import capture
from tests.frameworks.reading import in_updates, inside, values
from tests.models import BATCH, STEP, loader, setup, update, weights

COMPILE = {"backend": "eager", "fullgraph": True}


class Model(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, x):
        with ot.span("compiled away"):
            return self.layers(x)


def in_place(model):
    model.compile(**COMPILE)
    return model


WAYS = {
    "module": lambda layers: torch.compile(Model(layers), **COMPILE),
    "torch's own module": lambda layers: torch.compile(layers, **COMPILE),
    "in place": lambda layers: in_place(Model(layers)),
    "function": lambda layers: torch.compile(lambda x: layers(x) * 2, **COMPILE),
}


def compiled_so_far():
    breaks = sum(counters["graph_break"].values())
    return counters["tests"]["compilations"], counters["stats"]["unique_graphs"], breaks


@pytest.fixture(autouse=True)
def nothing_compiled():
    start_afresh()
    yield
    torch.compiler.reset()


def start_afresh():
    torch.compiler.reset()
    counters.clear()
    torch._dynamo.on_compile_start(lambda *_: counters["tests"].update(["compilations"]))


@pytest.mark.parametrize("warmed_up", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_twenty_steps(way, warmed_up):
    def run(decorate):
        start_afresh()
        layers, optimizer = setup()
        model = [WAYS[way](layers)] if warmed_up else []
        batch = next(iter(loader(1)))
        if warmed_up:
            model[0](batch)

        @decorate
        def train():
            model[:] = model or [WAYS[way](layers)]
            for batch in loader(20):
                update(model[0], optimizer, batch)

        train()
        model[0](batch)
        return weights(layers), compiled_so_far()

    plain = run(lambda train: train)
    with capture() as captured:
        assert run(ot.instrument) == plain
    assert plain[1] == (1, 1, 0)
    first = ("iteration", ["dataloading", ("forward", ["compile"]), "backward", "optimizer_step"])
    assert inside(captured) == [STEP if warmed_up else first, *[STEP] * 19]


@pytest.mark.parametrize("warmed_up", [False, True])
def test_a_submodule_with_hooks_of_its_own_is_compiled_once_under_ours(warmed_up):
    """Newer torch follows such a module's `__call__`, so code from before our hooks misfits."""
    layers, optimizer = setup()
    layers[0].register_forward_hook(lambda module, args, output: output * 2)
    model = WAYS["module"](layers)
    if warmed_up:
        model(next(iter(loader(1))))
    counters.clear()

    @ot.instrument
    def epoch():
        for batch in loader(10):
            update(model, optimizer, batch)

    with capture() as captured:
        epoch()
        epoch()
    still_fits = warmed_up and torch.__version__ < "2.16"
    assert compiled_so_far() == ((0, 0, 0) if still_fits else (1, 1, 0))
    assert in_updates(captured) == [20] * 4


def test_a_recompilation_shows_at_its_step_also_after_a_reset():
    layers, optimizer = setup()

    @ot.instrument
    def train():
        torch.compiler.reset()
        model = torch.compile(layers, dynamic=False, **COMPILE)
        for size in (2, 2, 3, 3):
            update(model, optimizer, torch.ones(size, 4))

    with capture() as captured:
        train()
    assert values(captured.named("compile"), "step") == [0, 2]


def test_validation_and_failure_in_a_compiled_function():
    layers, optimizer = setup()
    function = WAYS["function"](layers)

    @ot.instrument
    def train():
        for batch in loader(1):
            update(function, optimizer, batch)
        with torch.no_grad():
            for batch in loader(2):
                function(batch)
        for batch in loader(1):
            with pytest.raises(RuntimeError):
                function(batch[:, :3])
            update(function, optimizer, batch)

    with capture() as captured:
        train()
    retried = ("iteration", ["dataloading", "forward", *STEP[1][1:]])
    assert inside(captured, ["gc", "compile"]) == [STEP, ("validation_loop", [BATCH] * 2), retried]
    assert [span["status"] for span in captured.named("forward")][-2:] == ["ERROR", "UNSET"]


def test_compiled_functions_are_still_seen_after_torchs_wrapper_has_raised():
    layers, optimizer = setup()
    function = WAYS["function"](layers)

    @ot.instrument
    def train():
        # It finds nothing to compile, which newer versions of torch complain of as the call ends.
        with contextlib.suppress(RuntimeError):
            torch.compile(uncompiled(lambda: None), **COMPILE)()
        for batch in loader(3):
            update(function, optimizer, batch)

    with capture() as captured:
        train()
    assert inside(captured, ["gc", "compile"])[-2:] == [STEP] * 2


@pytest.mark.parametrize("whole_update", [False, True])
def test_a_compiled_optimizer_step(whole_update):
    def run(decorate):
        start_afresh()
        model, optimizer = setup()
        step = torch.compile(lambda: optimizer.step(), backend="eager")
        whole = torch.compile(lambda batch: update(model, optimizer, batch), backend="eager")

        @decorate
        def train():
            for batch in loader(4):
                if whole_update:
                    whole(batch)
                else:
                    model(batch).mean().backward()
                    step()

        train()
        return weights(model), compiled_so_far()

    plain = run(lambda train: train)
    with capture() as captured:
        assert run(ot.instrument) == plain
    assert in_updates(captured) == [4] * 4
    assert inside(captured, ["gc", "compile"]) == [STEP] * 4
