"""A program does the same under the hooks as without them."""

import ctypes
import gc
import inspect
import io
import pickle
import signal
import threading
import traceback
from functools import partial

import cloudpickle
import pytest
import torch
import torch.distributed as dist
from torch.autograd import backward
from torch.distributed import all_reduce

import otel_train as ot
from otel_train.base.background import is_ours
from otel_train.hooks import detours
from otel_train.testing import capture
from tests.models import loader, setup, update


class Preempted(RuntimeError):
    pass


class Reduces(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.reduce = dist.all_reduce

    def forward(self, x):
        y = x + 1
        dist.all_reduce(y)
        return y


@pytest.fixture
def group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    ot.shutdown()
    dist.destroy_process_group()


@pytest.fixture
def usr1():
    before = signal.getsignal(signal.SIGUSR1)
    yield partial(signal.signal, signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, before)


def after_training(check):
    @ot.instrument
    def train():
        model, optimizer = setup()
        for batch in loader(2):
            update(model, optimizer, batch)
        return check()

    return train()


def test_a_collective_is_exported_as_without_the_hooks(group):
    def export():
        return torch.export.export(Reduces(), (torch.ones(2),)).graph_module.code

    assert after_training(export) == export()


def test_a_model_that_holds_a_hooked_function_is_saved_and_loaded():
    made_before = Reduces()

    def save_and_load():
        torch.save([made_before, Reduces()], file := io.BytesIO())
        file.seek(0)
        return torch.load(file, weights_only=False)

    assert [each.reduce for each in after_training(save_and_load)] == [all_reduce] * 2


@pytest.mark.skipif(torch.__version__ < "2.16", reason="its backward asks no subclass")
def test_a_table_of_torchs_functions_finds_them():
    table = {backward: "backward"}

    class Handled(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return table[function]

    tensor = torch.ones(1).as_subclass(Handled)
    assert after_training(lambda: torch.autograd.backward(tensor)) == "backward"


def test_a_function_looks_the_same_while_it_is_hooked_and_afterwards():
    def look():
        return [(f, inspect.signature(f), inspect.getsource(f)) for f in (backward, all_reduce)]

    def insides():
        return [(f.__code__, f.__kwdefaults__, dict(vars(f))) for f in (backward, all_reduce)]

    looks, before = look(), insides()
    assert after_training(look) == looks
    assert insides() == before


def test_a_traceback_through_a_hook_shows_the_lines_that_ran():
    with pytest.raises(RuntimeError, match="does not require grad") as caught:
        after_training(lambda: backward(torch.ones(1)))
    lines = {frame.name: frame.line for frame in traceback.extract_tb(caught.tb)}
    assert lines["detour"].endswith("(*args, **kwargs)")


def test_a_collective_is_timed_under_any_name(group):
    kept = {"reduce": all_reduce}
    with capture() as captured:
        after_training(lambda: kept["reduce"](torch.ones(1)))
    assert len(captured.named("collective")) == 1


def get_batch(size=8, *, width=4):
    return torch.ones(size, width)


def test_the_scripts_own_function_for_batches_can_be_pickled():
    kept = get_batch

    @ot.instrument
    def train():
        model, optimizer = setup()
        for _ in range(3):
            update(model, optimizer, get_batch())
        assert detours.is_diverted(get_batch)
        return [pickle.loads(module.dumps(kept)) for module in (pickle, cloudpickle)]

    assert train() == [get_batch] * 2


def test_a_diverted_function_keeps_its_cells_and_defaults():
    first, second = 1, 20

    def add(third=300, *, fourth=4000):
        return first + second + third + fourth

    detour = detours.Detour(add, lambda copy: lambda *args, **kwargs: -copy(*args, **kwargs))
    detour.on()
    assert (add(), add(0, fourth=0)) == (-4321, -21)
    detour.off()
    assert add() == 4321


@pytest.mark.parametrize("order", [[1, 0], [0, 1]])
def test_two_hooks_on_one_function_both_run_and_leave_no_trace(order):
    def one():
        return 1

    code, both = one.__code__, []
    for factor in (2, 3):
        both.append(detours.Detour(one, lambda copy, factor=factor: lambda: factor * copy()))
        both[-1].on()
    assert one() == 6
    for index in order:
        both[index].off()
    assert (one(), one.__code__, one.__kwdefaults__, vars(one)) == (1, code, None, {})


def resets(number, frame):
    signal.signal(number, signal.SIG_DFL)
    raise Preempted


def resets_without_names(*_):
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    raise Preempted


def resets_and_deletes(number, frame):
    del number, frame
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    raise Preempted


class Resets:
    def __call__(self, number, frame):
        resets(number, None)


@pytest.mark.parametrize("handler", [resets, resets_without_names, resets_and_deletes, Resets()])
def test_the_exception_of_a_handler_that_resets_itself_is_raised(handler, usr1, monkeypatch):
    ot.init()
    usr1(handler)
    signalled = partial(signal.raise_signal, signal.SIGUSR1)
    monkeypatch.setattr("otel_train.record.values.plain", lambda *_: signalled())
    with pytest.raises(Preempted):
        ot.log(loss=1.0)


def test_a_signal_during_a_garbage_collection_raises_its_exception(usr1):
    class Signals:
        # Not `raise_signal`, which would run the handler at once, inside the finalizer.
        __del__ = partial(getattr(ctypes.CDLL(None), "raise"), int(signal.SIGUSR1))

    def collect():
        usr1(resets)
        gc.collect()
        garbage = Signals()
        garbage.cycle = garbage
        del garbage
        with pytest.raises(Preempted):
            gc.collect()
        return True

    # Hypothesis has a callback that does swallow it.
    others, gc.callbacks[:] = gc.callbacks[:], []
    try:
        assert after_training(collect)
    finally:
        gc.callbacks[:] = others


def test_our_threads_leave_signals_to_the_users():
    def blocked():
        masks = {}
        for thread in filter(is_ours, threading.enumerate()):
            with open(f"/proc/self/task/{thread.native_id}/status") as status:
                mask = next(line.split()[1] for line in status if line.startswith("SigBlk"))
            masks[thread.name] = int(mask, 16)
        return masks

    masks = after_training(blocked)
    assert "otel_train-worker" in masks
    for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT, signal.SIGALRM, signal.SIGCHLD):
        assert [name for name, mask in masks.items() if not mask >> (number - 1) & 1] == []
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, ())
