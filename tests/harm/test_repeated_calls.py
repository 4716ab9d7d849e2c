"""A decorated function that is called again and again: nothing waits, and nothing is lost."""

import json
import os
from pathlib import Path

import pytest
import torch

import otel_train as ot
from otel_train.runtime import flusher
from otel_train.testing import capture
from tests import jobs
from tests.models import STEP, loader, setup, update
from tests.receiver import eventually


@ot.instrument
def epoch(model, optimizer, error=None):
    for batch in loader(2):
        update(model, optimizer, batch)
    if error is not None:
        raise error


@pytest.fixture
def flushes(monkeypatch):
    calls, flush = [], flusher.Flusher.flush
    monkeypatch.setattr(flusher, "RECENT_S", 1000)
    monkeypatch.setattr(flusher.Flusher, "flush", lambda *args: calls.append(1) or flush(*args))
    return calls


def test_only_the_first_call_waits_and_the_others_are_stored_without_a_flush(flushes):
    model, optimizer = setup()
    for _ in range(5):
        epoch(model, optimizer)

    def summarized_steps():
        text = "".join(p.read_text() for p in Path().rglob("telemetry_callback_rank0000.json"))
        return text.endswith("\n}") and json.loads(text)["timers"]["steps"]["count"]

    eventually(lambda: len(jobs.recorded().named("training_loop")) == 5)
    # The first step is the warm-up.
    eventually(lambda: summarized_steps() == 9)
    assert jobs.recorded().tree() == [("training_loop", [STEP] * 2)] * 5
    assert len(flushes) == 1


def test_a_call_that_fails_waits(flushes):
    model, optimizer = setup()
    epoch(model, optimizer)
    with pytest.raises(KeyError):
        epoch(model, optimizer, KeyError())
    assert len(flushes) == 2


def forks(rank):
    if (child := os.fork()) == 0:
        model, optimizer = setup()
        for _ in range(3):
            epoch(model, optimizer)
        os._exit(0)
    os.waitpid(child, 0)


def test_a_forked_child_that_leaves_at_once_keeps_every_call():
    jobs.run(forks)
    assert len(jobs.recorded().named("training_loop")) == 3


def test_what_the_user_patches_between_two_calls_is_used(monkeypatch):
    (model, optimizer), seen = setup(), []
    backward, call = torch.autograd.backward, torch.nn.Module.__call__
    with capture() as captured:
        epoch(model, optimizer)
        monkeypatch.setattr(
            torch.autograd, "backward", lambda *a, **k: seen.append("back") or backward(*a, **k)
        )
        monkeypatch.setattr(torch.nn.Module, "__call__", lambda *a: seen.append("call") or call(*a))
        epoch(model, optimizer)
    assert set(seen) == {"back", "call"}
    assert captured.tree() == [("training_loop", [STEP] * 2)] * 2
