"""A new torch may rename what we hook, and that must not go unnoticed."""

import importlib
import pickle
import sys

import pytest
import torch

import otel_train as ot
from otel_train.cli.doctor import surroundings
from otel_train.cli.doctor.results import Grade
from otel_train.hooks import patching
from otel_train.runtime import imports
from otel_train.testing import capture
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
    monkeypatch.setattr(patching, "missing", set())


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
