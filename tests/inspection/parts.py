"""Modules with a planted time, and a loop that reaches the first inspected step."""

import gc
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

import otel_train as ot
from otel_train.diagnose.table.modules import module_costs
from otel_train.record.inspections import EARLY_STEPS
from otel_train.store.reader.run import read_run
from otel_train.testing import capture

FIRST = EARLY_STEPS[0]
STEPS = FIRST + 2
PLANTED_S = 0.1
"""Only the inspected step sleeps, so that a test is quick."""


class Clock:
    step = 0

    @classmethod
    def sleep(cls, seconds=PLANTED_S):
        """A collection in another thread would be taken off the planted time, so none runs."""
        gc.disable()
        try:
            time.sleep(seconds * (cls.step in EARLY_STEPS))
        finally:
            gc.enable()


class SlowBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        Clock.sleep()
        return gradient


class Apply(nn.Module):
    """Its forward pass is `function(self, x)`."""

    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, x):
        return self.function(self, x)


def linear():
    return nn.Linear(8, 8)


def slow_forward():
    return Apply(lambda self, x: Clock.sleep() or x * 2)


def slow_backward():
    return Apply(lambda self, x: SlowBackward.apply(x))


def train(model, update=None, steps=STEPS, others=()):
    weights = [p for each in (model, *others) for p in each.parameters()]
    optimizer = torch.optim.SGD(weights, lr=0.01)
    for Clock.step, x in enumerate(DataLoader(torch.arange(steps * 32.0).sin().view(-1, 8), 4)):
        update(x) if update else model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def table_of(folder="runs"):
    return read_run(Path(folder)).launches[-1].table


def inspected(model, update=None, **options):
    """Train, and return the first inspection."""
    with capture(dir="runs"):
        ot.instrument(train)(model, update, **options)
    return next(iter(table_of().inspections[0]))


def costs(folder="runs"):
    return module_costs(table := table_of(folder), table.whole())


def slow_ones(inspection, field):
    """Return the modules that have the planted time."""
    return [each.name for each in inspection.modules if getattr(each, field) > 0.9 * PLANTED_S]
