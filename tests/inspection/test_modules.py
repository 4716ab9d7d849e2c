"""An inspected step gives each moment to the module or the hook that it belongs to."""

import gc
import threading
import time

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import otel_train as ot
from otel_train.base import skips
from otel_train.hooks.torch.inspection import timer
from otel_train.hooks.torch.inspection.names import note_model
from otel_train.record import stretches
from otel_train.record.inspections import Inspections
from otel_train.testing import capture
from tests import jobs
from tests.inspection.parts import (
    FIRST,
    PLANTED_S,
    STEPS,
    Apply,
    Clock,
    SlowBackward,
    inspected,
    linear,
    slow_backward,
    slow_forward,
    slow_ones,
    table_of,
    train,
)

SHAPES = {
    "before its child": lambda self, x: self.child(SlowBackward.apply(x)),
    "after its child": lambda self, x: SlowBackward.apply(self.child(x)),
    "beside its child": lambda self, x: SlowBackward.apply(x) + self.child(x),
    "between two calls": lambda self, x: self.child(SlowBackward.apply(self.child(x))),
    "in place": lambda self, x: self.child(SlowBackward.apply(x).relu_()),
    "on a view": lambda self, x: self.child(SlowBackward.apply(x.t()).t()),
}


def around(block):
    return nn.Sequential(linear(), block, linear())


@pytest.mark.parametrize("shape", SHAPES)
def test_a_slow_node_is_its_makers(shape):
    found = inspected(around(Apply(SHAPES[shape], child=linear())))
    assert (slow_ones(found, "backward_s"), slow_ones(found, "forward_s")) == (["1"], [])


def test_a_parent_has_only_its_own_time_and_all_add_up_to_the_phases():
    block = nn.Sequential(slow_forward(), slow_backward())
    found = inspected(around(Apply(lambda self, x: self.block(self.block(x)), block=block)))
    assert slow_ones(found, "forward_s") == ["1.block.0"]
    assert slow_ones(found, "backward_s") == ["1.block.1"]
    assert {each.name: (each.kind, each.calls) for each in found.modules} == {
        "": ("Sequential", 1),
        "0": ("Linear", 1),
        "1": ("Apply", 1),
        "1.block": ("Sequential", 2),
        "1.block.0": ("Apply", 2),
        "1.block.1": ("Apply", 2),
        "2": ("Linear", 1),
    }
    assert (
        1.8 * PLANTED_S <= sum(each.forward_s for each in found.modules) <= found.forward_s + 1e-5
    )
    assert 1.8 * PLANTED_S <= sum(e.backward_s for e in found.modules) <= found.backward_s + 1e-5


def test_a_slow_loss_function_is_no_modules():
    model = around(linear())
    found = inspected(model, lambda x: SlowBackward.apply(model(x)).sum().backward())
    assert slow_ones(found, "backward_s") == [] and found.backward_s > PLANTED_S


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputation_is_the_backward_time_of_what_is_recomputed(reentrant):
    def forward(self, x):
        def segment(x):
            Clock.sleep()
            return self.last(self.slow(self.back(x)))

        return checkpoint(segment, x, use_reentrant=reentrant)

    block = Apply(forward, back=slow_backward(), slow=slow_forward(), last=linear())
    found = inspected(around(block))
    assert sorted(slow_ones(found, "forward_s")) == ["1", "1.slow"]
    assert sorted(slow_ones(found, "backward_s")) == ["1", "1.back", "1.slow"]
    assert "1.slow" in slow_ones(found, "recomputed_s")
    assert "1.back" not in slow_ones(found, "recomputed_s")
    assert {each.calls for each in found.modules} == {1}


def test_a_pass_that_leaves_out_branches():
    model = Apply(lambda self, x: self.unused(x) + self.slow(self.first(x)), first=linear())
    model.unused, model.slow = linear(), slow_backward()
    found = inspected(model, lambda x: model(x).sum().backward(inputs=[model.first.weight]))
    assert slow_ones(found, "backward_s") == ["slow"]


def test_a_double_backward():
    model = nn.Sequential(linear(), slow_backward(), nn.Tanh(), linear())

    def update(x):
        [gradient] = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        gradient.square().sum().backward()

    found = inspected(model, update)
    assert slow_ones(found, "backward_s") == ["1"] and not found.skipped
    assert max(each.backward_s for each in found.modules) > 2 * PLANTED_S


def test_a_forward_in_another_thread_is_no_other_modules():
    def forward(self, x):
        results = []
        thread = threading.Thread(target=lambda: results.append(self.slow(x)))
        thread.start()
        thread.join()
        return self.last(results[0])

    found = inspected(around(Apply(forward, slow=slow_backward(), last=linear())))
    assert slow_ones(found, "backward_s") == []


def test_several_models_are_told_apart_by_their_classes():
    class Critic(nn.Sequential):
        pass

    first, second, critic = around(linear()), around(slow_forward()), Critic(slow_backward())

    def update(x):
        nn.MSELoss()(critic(second(first(x))), x).backward()

    found = inspected(first, update, others=[second])
    assert slow_ones(found, "forward_s") == ["Sequential#2.1"]
    assert slow_ones(found, "backward_s") == ["Critic.0"]
    assert {"Sequential.1", "Critic", "MSELoss"} < {each.name for each in found.modules}


@pytest.mark.parametrize("first", [True, False])
def test_a_part_that_is_also_called_by_itself_keeps_its_name(first):
    model = Apply(lambda self, x: self.body(x), body=linear(), part=around(slow_forward()))

    def update(x):
        (model(model.part(x)) if first else model.part(model(x))).sum().backward()

    assert slow_ones(inspected(model, update), "forward_s") == ["part.1"]


def test_a_trainers_model_names_its_parts_though_it_is_never_called():
    model = Apply(None, generator=around(linear()), critic=around(slow_forward()))
    note_model(model)
    found = inspected(model, lambda x: model.critic(model.generator(x)).sum().backward())
    assert slow_ones(found, "forward_s") == ["critic.1"]


def test_a_garbage_collection_is_no_modules():
    class Litter:
        def __del__(self):
            Clock.sleep()

    def collect(self, x):
        litter = Litter()
        litter.cycle = litter
        del litter
        gc.collect(0)
        return x

    assert slow_ones(inspected(around(Apply(collect))), "forward_s") == []


def slow(*_):
    Clock.sleep()


def on_activation(model):
    model[1].function = lambda self, x: x.register_hook(slow) and x * 2


HOOKS = {
    "forward": lambda model: model[0].register_forward_hook(slow),
    "forward pre": lambda model: model[2].register_forward_pre_hook(slow),
    "backward": lambda model: model[2].register_full_backward_hook(slow),
    "gradient": lambda model: model[0].bias.register_hook(slow),
    "gradient of an activation": on_activation,
    "post-accumulate": lambda model: model[0].weight.register_post_accumulate_grad_hook(slow),
}


@pytest.mark.parametrize("kind", HOOKS)
def test_a_hooks_time_is_its_own(kind):
    model = around(Apply(lambda self, x: x * 2))
    HOOKS[kind](model)
    found = inspected(model)
    [hook] = found.hooks
    assert (hook.name, hook.kind, hook.calls) == ("slow", kind.split()[0], 1)
    assert hook.place[:2] == (__file__, slow.__code__.co_firstlineno)
    assert (hook.forward_s if hook.kind == "forward" else hook.backward_s) > PLANTED_S
    assert slow_ones(found, "forward_s") == slow_ones(found, "backward_s") == []


def test_a_global_hook_is_timed_and_torchs_own_are_their_modules():
    model = around(nn.utils.spectral_norm(linear()))
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert [(e.name, e.calls) for e in inspected(model).hooks] == [("<lambda>", 4)]


def test_loops_of_modules_and_of_operators():
    def cells(self, x):
        for _ in range(60):
            x = self.cell(x)
        return x

    def operators(self, x):
        for _ in range(250):
            x = (x * 0.5).tanh()
        return x

    found = inspected(nn.Sequential(Apply(cells, cell=around(nn.Tanh())), Apply(operators)))
    loops = {each[:2]: (each.calls, each.place.line) for each in found.loops}
    assert loops.keys() == {("0", "0.cell"), ("1", None)}
    assert loops["0", "0.cell"] == (60, cells.__code__.co_firstlineno + 2)
    assert loops["1", None][0] == 500


def test_many_layers_or_many_micro_batches_are_no_loop():
    model = nn.Sequential(*(linear() for _ in range(60)))
    found = inspected(model, lambda x: [model(x).sum().backward() for _ in range(60)])
    assert not found.loops and not found.skipped
    assert {each.calls for each in found.modules} == {60}


def test_micro_batches_that_are_not_timed_count_like_the_others(monkeypatch):
    monkeypatch.setattr(timer, "MOST_CHANGES", 30)
    model = around(Apply(lambda self, x: Clock.sleep(PLANTED_S / 6) or x * 2))
    found = inspected(model, lambda x: [model(x).sum().backward() for _ in range(6)])
    assert slow_ones(found, "forward_s") == ["1"] and {e.calls for e in found.modules} == {6}


def test_past_the_limit_calls_count_for_their_caller(monkeypatch):
    monkeypatch.setattr(timer, "MOST_CHANGES", 20)
    block = nn.Sequential(*(nn.Tanh() for _ in range(10)), slow_forward())
    found = inspected(around(block))
    assert (slow_ones(found, "forward_s"), found.skipped) == (["1"], [skips.MANY_CALLS])


def test_validation_between_the_steps_is_not_inspected():
    model = around(Apply(lambda self, x: x if self.training else Clock.sleep() or x))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    @ot.instrument
    def loop():
        for step, x in enumerate(DataLoader(torch.ones(STEPS, 8))):
            model.train()(x).sum().backward()
            optimizer.step()
            Clock.step = step + 1
            with torch.no_grad():
                for x in DataLoader(torch.ones(2, 8)):
                    model.eval()(x)

    with capture(dir="runs"):
        loop()
    [found] = table_of().inspections[0]
    assert (found.step, slow_ones(found, "forward_s")) == (FIRST, [])
    assert {each.calls for each in found.modules} == {1}


def test_phases_by_hand_and_a_call_for_each_step():
    model = around(slow_forward())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    @ot.instrument
    def step():
        with ot.iteration():
            with ot.forward():
                loss = model(torch.ones(8)).sum()
            with ot.backward():
                loss.backward()
            optimizer.step()

    with capture(dir="runs"):
        for Clock.step in range(STEPS):
            step()
    [found] = table_of().inspections[0]
    assert slow_ones(found, "forward_s") == ["1"] and found.backward_s


def test_modules_are_spans_in_their_phases():
    model = around(nn.Sequential(slow_forward(), slow_backward()))
    model[0].bias.register_hook(slow)
    with capture() as captured:
        ot.instrument(train)(model)
    assert [each["attributes"]["train.step"] for each in captured.spans if _inspected(each)] == [7]
    long = [each for each in captured.spans if each["duration_s"] > PLANTED_S]
    captured.spans = [each for each in long if each["attributes"].get("train.step") == FIRST]
    [(_, [forward, (_, backward)])] = captured.tree(modules=True)
    assert forward == ("forward", [("module Sequential", [("module 1", ["module 1.0"])])])
    assert backward == [
        ("module Sequential", [("module 1", ["module 1.1"]), ("module 0", ["hook slow"])])
    ]
    assert captured.named("module 1.0")[0]["attributes"]["train.module.class"] == "Apply"


def _inspected(span):
    return span["attributes"].get("train.inspected")


def test_the_number_of_spans_is_bounded_and_each_lies_in_its_parent(monkeypatch):
    monkeypatch.setattr(stretches, "LEAST_SHARE", 0)
    with capture() as captured:
        ot.instrument(train)(nn.Sequential(*(around(nn.Tanh()) for _ in range(60))))
    spans = [each for each in captured.spans if each["name"].startswith("module ")]
    assert 100 < len(spans) <= stretches.MOST_SPANS
    for span, parent in zip(spans, map(captured.parent, spans), strict=True):
        assert parent["start_ns"] <= span["start_ns"] <= span["end_ns"] <= parent["end_ns"]


def test_a_setting_turns_it_off():
    with capture(dir="runs", inspect_steps=False) as captured:
        ot.instrument(train)(around(linear()))
    assert not table_of().inspections[0] and not any(map(_inspected, captured.spans))


@pytest.mark.parametrize("stalls", [False, True])
def test_an_inspected_step_is_left_out_of_the_checks_unless_it_stalls(stalls):
    def forward(self, x):
        time.sleep(0.1 + 0.6 * (Clock.step in (FIRST - 1, FIRST) and stalls))
        return x

    inspected(around(Apply(forward)))
    table = table_of()
    assert (FIRST in table.whole().first_steps, table.steps) == (stalls, STEPS)


def test_steps_are_inspected_early_and_then_rarely():
    steps = []
    inspections = Inspections(warm_up_steps=11)
    inspections.use(lambda: steps.append(updates), updates := 0)
    for updates in range(11_000):
        inspections.begin_if_due(updates)
    assert steps == [17, 24, 33, 54, 93, 176, 327, 654, 1293, 2568, 6569, 10570]


def wait_for_rank_1(rank, wrapper):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    late = Apply(lambda self, x: Clock.sleep(3 * PLANTED_S * rank) or x * 2)
    back = Apply(lambda self, x: SlowBackward.apply(x) if rank else x.clone())
    model = nn.Sequential(linear(), nn.BatchNorm1d(8), late, linear(), back, back, linear())
    if wrapper == "fsdp":
        mesh = torch.distributed.init_device_mesh("cpu", (2,))
        for each in (model[0], model[3], model[6], model):
            fully_shard(each, mesh=mesh)
    elif wrapper == "tensor_parallel":
        plan = {"0": parallel.ColwiseParallel(), "3": parallel.RowwiseParallel()}
        plan["6"] = parallel.ColwiseParallel(output_layouts=torch.distributed.tensor.Replicate())
        model[1] = nn.Identity()
        parallel.parallelize_module(model, torch.distributed.init_device_mesh("cpu", (2,)), plan)
    else:
        model = nn.parallel.DistributedDataParallel(model)

    def update(x):
        Clock.sleep(2 * PLANTED_S * rank)
        model(x.requires_grad_() * 2).sum().backward()

    ot.instrument(train, dir="runs")(model, update)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp", "tensor_parallel"])
def test_a_wait_for_another_rank_is_no_modules_time(wrapper):
    jobs.run(wait_for_rank_1, 2, wrapper)
    [waiting], [late] = table_of().inspections.values()
    prefix = "module." * (wrapper == "ddp")
    assert waiting.step == late.step == FIRST
    assert slow_ones(waiting, "forward_s") == slow_ones(waiting, "backward_s") == []
    assert all(each.forward_s + each.backward_s < 2 * PLANTED_S for each in waiting.hooks)
    assert slow_ones(late, "forward_s") == [f"{prefix}2"]
    assert slow_ones(late, "backward_s") == [f"{prefix}4"]
