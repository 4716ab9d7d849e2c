"""On a GPU, a module's time is that of its kernels, and the host is never made to wait."""

import torch
from torch import nn

from otel_train.base import skips
from tests.gpu.devices import traced
from tests.inspection.parts import FIRST, Apply, Clock, linear, table_of, train

WORK_S = 0.1


def model_on(gpu):
    class Busy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            work()
            return gradient

    def work():
        if Clock.step == FIRST:
            gpu.work(WORK_S)

    layers = Apply(lambda self, x: work() or x * 2), linear(), Apply(lambda _, x: Busy.apply(x))
    return nn.Sequential(linear(), *layers, linear()).to(gpu.device)


def inspection(gpu, model, update=None, **settings):
    def loop():
        train(model, update or (lambda x: model(x.to(gpu.device)).sum().backward()))
        gpu.cuda.synchronize()

    traced(loop, "runs", **settings)
    return next(iter(table_of().inspections[0]))


def test_kernels_count_for_the_module_that_launched_them(gpu):
    found = inspection(gpu, model_on(gpu))
    assert [each.name for each in found.modules if each.forward_s > 0.8 * WORK_S] == ["1"]
    assert [each.name for each in found.modules if each.backward_s > 0.8 * WORK_S] == ["3"]


def test_the_hosts_clock_gives_no_modules(gpu):
    found = inspection(gpu, model_on(gpu), clock="host")
    assert (found.modules, found.skipped) == ([], [skips.UNTIMED_DEVICE])


def test_a_second_derivative_is_not_split(gpu):
    model = model_on(gpu)

    def update(x):
        x = x.to(gpu.device).requires_grad_()
        [gradient] = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        gradient.sum().backward()

    found = inspection(gpu, model, update)
    assert (found.backward_s, found.skipped) == (0, [skips.MIXED_GRAPH]) and found.forward_s
