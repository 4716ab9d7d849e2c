"""An inspected step changes no weight, compiles nothing again, and needs no more memory."""

import copy
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import otel_train as ot
from otel_train.base import skips
from otel_train.testing import capture
from tests import jobs
from tests.inspection.parts import FIRST, Apply, Clock, inspected, linear, table_of, train


def scale_output(module, inputs, output):
    return output * 1.5


def build(middle=None):
    torch.manual_seed(0)
    block = nn.Sequential(linear(), nn.Dropout(0.2), nn.Tanh(), linear())
    block[0].register_forward_hook(scale_output)
    block[3].weight.register_hook(lambda gradient: gradient * 0.5)
    return nn.Sequential(linear(), Apply(middle or _plain, block=block), linear())


def _plain(self, x):
    return self.block(x)


def _changed_view(self, x):
    half, _ = x.chunk(2, dim=1)
    return self.block(x.relu_()) / half.shape[1]


def plain(compile):
    return build(), None


def changed_view(compile):
    return build(_changed_view), None


def reentrant(compile):
    return build(lambda self, x: checkpoint(self.block, x, use_reentrant=True)), None


def not_reentrant(compile):
    return build(lambda self, x: checkpoint(self.block, x, use_reentrant=False)), None


def double_backward(compile):
    model = build()

    def update(x):
        [gradient] = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        gradient.square().sum().backward()

    return model, update


def kept_graph(compile):
    model = build()

    def update(x):
        (loss := model(x).sum()).backward(retain_graph=True)
        loss.square().backward()

    return model, update


def functional(compile):
    model = build()

    def loss(weights, x):
        return torch.func.functional_call(model, weights, x).sum()

    def update(x):
        weights = {name: each.detach() for name, each in model.named_parameters()}
        each_sample = torch.func.vmap(torch.func.grad(loss), (None, 0), randomness="different")
        for name, gradient in each_sample(weights, x).items():
            model.get_parameter(name).grad = gradient.mean(0)

    return model, update


def compiled_model(compile):
    return compile(build()), None


def compiled_block(compile):
    model = build()
    model[1].block = compile(model[1].block)
    return model, None


def compiled_step(compile):
    model = build()
    return model, compile(lambda x: model(x).sum().backward())


EAGER = [plain, changed_view, reentrant, not_reentrant, double_backward, kept_graph, functional]
COMPILED = [compiled_model, compiled_block, compiled_step]


class Peaks(TorchDispatchMode):
    """Follows the bytes of all tensors that operators return, and keeps each step's peak."""

    def __init__(self):
        super().__init__()
        self.live, self.peaks = {}, {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        # We read single numbers, such as whether a gradient is zero.
        for tensor in (e for e in tree_leaves(result) if torch.is_tensor(e) and e.numel() >= 32):
            if (key := id(storage := tensor.untyped_storage())) not in self.live:
                self.live[key] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, key)
        self.peaks[Clock.step] = max(self.peaks.get(Clock.step, 0), sum(self.live.values()))
        return result


def outcome(case, traced):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    model, update = case(lambda target: torch.compile(target, backend=counter))
    with capture(dir="runs"):
        (ot.instrument(train) if traced else train)(model, update)
    return [each.detach().numpy().tobytes() for each in model.parameters()], counter.frame_count


@pytest.mark.parametrize("case", [*EAGER, *COMPILED])
def test_the_same_weights_and_compilations(case):
    assert outcome(case, traced=False) == outcome(case, traced=True)
    [found] = table_of().inspections[0]
    assert found.modules or case is compiled_step
    assert (skips.COMPILED in found.skipped) == (case in COMPILED)
    if case is compiled_block:
        assert {each.name for each in found.modules} == {"", "0", "1", "1.block", "2"}


@pytest.mark.filterwarnings("ignore:Using `torch.compile")
def test_a_global_hook_makes_no_compiled_block_compile_again():
    with nn.modules.module.register_module_forward_pre_hook(lambda module, inputs: None):
        assert outcome(compiled_block, traced=False) == outcome(compiled_block, traced=True)


@pytest.mark.parametrize("case", EAGER[:-1])
def test_no_higher_peak_of_memory(case):
    with capture(dir="runs"), Peaks() as memory:
        ot.instrument(train)(*case(None))
    assert memory.peaks[FIRST] == memory.peaks[FIRST - 2]
    assert next(iter(table_of().inspections[0])).backward_s


@pytest.mark.slow
def test_compiled_autograd_with_hooks_compiles_nothing_again():
    def with_hook(self, x):
        x.register_hook(double)
        return self.block(x)

    def case(compile):
        model = build(with_hook)

        def update(x):
            loss = model(x).sum()
            with torch._dynamo.compiled_autograd._enable(compile):
                loss.backward()

        return model, update

    try:
        assert outcome(case, traced=False) == outcome(case, traced=True)
    finally:
        torch._dynamo.utils.counters.clear()
    assert skips.COMPILED_BACKWARD in next(iter(table_of().inspections[0])).skipped


def double(gradient):
    return gradient * 2


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_one_module():
    from torch.jit._script import script

    model = nn.Sequential(linear(), script(nn.Sequential(linear(), nn.Tanh())))
    assert {each.name for each in inspected(model).modules} == {"", "0", "1"}


def test_the_users_code_still_finds_its_hook_and_torchs_method():
    model, register = build(), torch.Tensor.register_hook

    def update(x):
        model(x).sum().backward()
        assert torch.Tensor.register_hook is register
        if double not in (model[0].bias._backward_hooks or {}).values():
            model[0].bias.register_hook(double)

    inspected(model, update)
    assert len(model[0].bias._backward_hooks) == 1


def test_a_users_profiler_has_the_step_to_itself():
    with torch.profiler.profile(with_stack=True):
        found = inspected(build())
    assert (found.modules, found.skipped) == ([], [skips.PROFILER])


def test_hooks_can_be_removed_and_copied_meanwhile_and_are_left_as_they_were():
    copies, calls = [], []
    model = nn.Sequential(linear(), linear())

    def once(module, inputs):
        if Clock.step == FIRST:
            calls.append(handle.remove())
            copies.append(copy.deepcopy(module))
            copies.append(pickle.dumps(module))

    handle = model[1].register_forward_pre_hook(once)
    model[1].register_forward_hook(scale_output)
    model[0].bias.register_hook(torch.neg)
    before = torch.Tensor.register_hook
    inspected(model)
    assert len(calls) == 1 and b"otel_train" not in copies[1]
    for module in (model[1], copies[0]):
        assert [*module._forward_hooks.values(), *module._forward_pre_hooks] == [scale_output]
    assert [*model[0].bias._backward_hooks.values()] == [torch.neg]
    assert torch.Tensor.register_hook is before


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_an_error_in_the_step_is_the_users_and_leaves_nothing_behind(where):
    def fail(*_):
        if Clock.step == FIRST:
            raise KeyError("mine")

    model = build()
    model[2].register_forward_hook(fail) if where == "forward" else model[2].bias.register_hook(
        fail
    )
    with capture(), pytest.raises(KeyError, match="mine"):
        ot.instrument(train)(model)
    assert [*{**model[2]._forward_hooks, **(model[2].bias._backward_hooks or {})}.values()] == [
        fail
    ]


def test_no_module_is_kept_alive():
    made = []

    def forward(self, x):
        assert not any(each() for each in made)
        made.append(weakref.ref(temporary := linear()))
        return temporary(x).detach() + x

    model = build()
    inspected(model, lambda x: forward(None, forward(None, model(x))).sum().backward())


def on_two_ranks(rank, wrapper):
    from torch.distributed.fsdp import fully_shard

    results = []
    for traced in (False, True):
        model = build(lambda self, x: checkpoint(self.block, x * (1 + rank), use_reentrant=False))
        if wrapper == "fsdp":
            mesh = torch.distributed.init_device_mesh("cpu", (2,))
            for each in (model[1].block, model):
                fully_shard(each, mesh=mesh)
        else:
            model = nn.parallel.DistributedDataParallel(model)
        (ot.instrument(train, dir="runs") if traced else train)(model)
        local = (getattr(each, "_local_tensor", each) for each in model.parameters())
        results.append([each.detach().numpy().tobytes() for each in local])
    return results[0] == results[1]


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_the_same_weights_on_two_ranks(wrapper):
    assert jobs.run(on_two_ranks, 2, wrapper).results == [True, True]
    assert all(next(iter(each)).backward_s for each in table_of().inspections.values())
