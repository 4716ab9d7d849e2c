"""Jobs that get stuck or die, and how to read them while they do."""

import contextlib
import re
import time

import torch
import torch.distributed as dist

import otel_train as ot
from otel_train.store.journal.segments import Unreadable
from tests.diagnose.cases import Net, batches
from tests.diagnose.scenarios import report_of
from tests.receiver import eventually

TIMEOUT_S = 2
AT = 6


def train(each_step, steps=1000):
    """`each_step(step)` is called between the forward and the backward pass."""
    net = Net(0.02)
    model = torch.nn.parallel.DistributedDataParallel(net) if dist.is_initialized() else net
    for step, x in enumerate(batches(steps)):
        loss = model(x).mean()
        if step == AT - 2:
            ot.flush(30)  # A rank that dies in its first second has no journal.
        each_step(step)
        net.update(loss)


def traced(function):
    return ot.instrument(hang_timeout=TIMEOUT_S, wandb=False)(function)


def for_ever():
    time.sleep(600)


def report_when(condition):
    reports = [None]

    def met():
        with contextlib.suppress(Unreadable):
            reports.append(report_of("otel_runs"))
            return condition(reports[-1])

    try:
        eventually(met, 60)
    except AssertionError:
        raise AssertionError(reports[-1] and reports[-1]["verdict"]) from None
    return reports[-1]


def verdict_of(job):
    """Wait for the verdict in the log, which only one rank may give. Return it and the report."""

    def said():
        logs = "".join(job.output(rank) for rank in range(len(job.processes)))
        assert "internal error" not in logs, logs
        return re.findall(r"(?s)otel_train: hang: (.*?)(?=otel_train: |\Z)", logs)

    [text] = eventually(said, 90)
    report = report_when(lambda report: text.startswith(report["verdict"][0][:25]))
    return text, report


def culprits(report):
    return [(each["rank"], each["kind"], each["operation"]) for each in report["hangs"]]
