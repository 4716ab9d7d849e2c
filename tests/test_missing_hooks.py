"""A new torch may rename what we hook, and that must not go unnoticed."""

import importlib
import pickle
import queue
import sys
import time
from types import ModuleType

import pytest
import torch

import otel_train as ot
from otel_train.base import imports
from otel_train.cli.doctor import surroundings
from otel_train.cli.doctor.results import Grade
from otel_train.hooks import missing
from otel_train.testing import capture
from tests import jobs
from tests.diagnose.scenarios import report_of
from tests.frameworks.reading import inside
from tests.models import STEP, loader, setup, update

LIBRARIES = (
    "accelerate",
    "gymnasium",
    "safetensors.torch",
    "torchdata.nodes",
    "transformers.trainer",
)


@pytest.fixture(autouse=True)
def none_known(monkeypatch):
    monkeypatch.setattr(missing, "names", set())


def test_the_installed_versions_have_all_that_we_hook():
    for name in LIBRARIES:
        importlib.import_module(name)
    result = surroundings.hooks()
    assert result.grade is Grade.OK, result.detail


@pytest.mark.parametrize(
    ("owner", "name"),
    [(torch.nn.parallel.DistributedDataParallel, "_sync_buffers"), (torch.amp, "GradScaler")],
)
def test_what_is_missing_is_named_and_training_goes_on(owner, name, monkeypatch, warned):
    monkeypatch.delattr(owner, name)
    model, optimizer = setup()
    with capture() as captured:
        ot.instrument(lambda: [update(model, optimizer, batch) for batch in loader(2)])()
    assert inside(captured) == [STEP] * 2
    assert [name in warning for warning in warned()] == [True]
    result = surroundings.hooks()
    assert result.grade is Grade.FAILED and name in result.detail


def without_the_callbacks(monkeypatch):
    monkeypatch.delattr(torch._dynamo.callback, "CompilationCallbackHandler")


def with_another_wrapper(monkeypatch):
    original = torch._dynamo.eval_frame._TorchDynamoContext.__call__
    context = torch._dynamo.eval_frame._TorchDynamoContext
    monkeypatch.setattr(context, "__call__", lambda self, function: original(self, function))


def without_skip_code(monkeypatch):
    for name in ("install", "patching", "detours"):
        importlib.import_module(f"otel_train.hooks.{name}")
    for name in ("install", "patching", "detours"):
        monkeypatch.delitem(sys.modules, f"otel_train.hooks.{name}")
        monkeypatch.delattr(f"otel_train.hooks.{name}")
    monkeypatch.setitem(
        sys.modules, "torch._dynamo.eval_frame", ModuleType("torch._dynamo.eval_frame")
    )


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (without_the_callbacks, "torch._dynamo.callback.CompilationCallbackHandler"),
        (with_another_wrapper, "torch._dynamo.eval_frame._TorchDynamoContext.__call__"),
        (without_skip_code, "torch._dynamo.eval_frame.skip_code"),
    ],
)
def test_the_verdict_says_which_hook_was_off(change, name, monkeypatch):
    model, optimizer = setup()
    change(monkeypatch)
    ot.instrument(lambda: [update(model, optimizer, batch) for batch in loader(20)])()
    ot.shutdown()
    report = report_of("otel_runs")
    assert report["status"] != "healthy"
    assert f"Some hooks were off, as the installed versions lack {name}." in report["doubts"][0]


class WithBuffers(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))


def waits_unseen(rank):
    """Rank 0 waits for longer than rank 1, in a function that has no hook."""
    ddp = torch.nn.parallel.DistributedDataParallel
    sync_buffers = ddp._sync_buffers
    del ddp._sync_buffers

    @ot.instrument
    def train():
        model = ddp(WithBuffers())
        model._sync_buffers = lambda: (sync_buffers(model), time.sleep(0.05 * (rank == 0)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for batch in loader(30):
            update(model, optimizer, batch)

    train()


def test_no_rank_is_blamed_for_a_wait_whose_hook_is_off():
    jobs.run(waits_unseen, 2)
    report = report_of("otel_runs")
    assert report["stragglers"] == []
    assert "_sync_buffers" in report["doubts"][0]


def test_a_loop_with_a_loader_leaves_queues_alone():
    (model, optimizer), plain = setup(), queue.Queue.get

    @ot.instrument
    def train():
        return [(update(model, optimizer, batch), queue.Queue.get)[1] for batch in loader(2)]

    assert train() == [plain, plain]


def test_a_module_that_is_being_imported_is_patched_once_it_is_whole(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "listening", imports)
    (tmp_path / "half_made.py").write_text(
        "import listening\n"
        "seen = []\n"
        "for _ in 'ab': listening.after_import(__name__, lambda module: seen.append(module.last))\n"
        "last = 1"
    )
    assert importlib.import_module("half_made").seen == [1, 1]
    del sys.modules["half_made"]


def test_a_hooked_function_can_be_pickled():
    @ot.instrument
    def train():
        assert pickle.loads(pickle.dumps(torch.distributed.barrier)) is torch.distributed.barrier

    train()
