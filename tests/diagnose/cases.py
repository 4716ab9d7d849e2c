"""Jobs with an everyday fault, each with the fix that its finding advises.

The tests check the finding and its code. `benchmarks.advice` checks that the fix helps.
"""

import contextlib
import gc
import hashlib
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, IterableDataset

import otel_train as ot
from tests import jobs
from tests.diagnose.scenarios import report_of


class Case(NamedTuple):
    job: object
    kind: str
    phase: str | None
    function: str | None
    """The first place in the finding's code."""
    advice: str
    ranks: int


CASES = {}


def case(kind, phase, function, advice, ranks=1):
    def add(job):
        CASES[job.__name__] = Case(job, kind, phase, function, advice, ranks)
        return job

    return add


def outcome(name, *, fixed):
    """Run that case in the current folder, and return its report."""
    folder = f"{name}-{fixed}"
    jobs.run(_rank, CASES[name].ranks, name, fixed, folder)
    return report_of(folder)


def _rank(rank, name, fixed, folder):
    gc.disable()
    ot.instrument(wandb=False, dir=folder, endpoint="none")(CASES[name].job)(fixed)
    ot.shutdown(60)


class Net(torch.nn.Linear):
    def __init__(self, seconds=0.03):
        super().__init__(4, 1)
        self.seconds = seconds
        self.optimizer = torch.optim.SGD(self.parameters(), lr=0.01)

    def forward(self, x):
        time.sleep(self.seconds)
        return super().forward(x)

    def update(self, loss):
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def steps(self, loader):
        for step, x in enumerate(loader):
            self.update(self(x).square().mean())
            yield step

    def fit(self, loader):
        for _ in self.steps(loader):
            pass


def batches(count):
    return DataLoader(torch.ones(count, 4))


def record_activations(*_):
    time.sleep(0.002)


@case("slowdown", "forward", "record_activations", "hooks that are added again")
def hooks_pile_up(fixed):
    model = Net(0.02)
    for step in model.steps(batches(45)):
        if step == 0 or not fixed:
            model.register_forward_hook(record_activations)


def upload(seconds):
    time.sleep(seconds)


@case("outside_phases", "other", "upload", "a background thread")
def logs_before_each_update(fixed):
    model = Net()
    with ThreadPoolExecutor(2) as pool:
        for x in batches(24):
            loss = model(x).mean()
            loss.backward()
            pool.submit(upload, 0.05) if fixed else upload(0.05)
            model.optimizer.step()


@case("periodic_stall", "other", "upload", "a background thread")
def uploads_every_seventh_step(fixed):
    with ThreadPoolExecutor(2) as pool:
        for step in Net().steps(batches(36)):
            if step % 7 == 4:
                pool.submit(upload, 0.3) if fixed else upload(0.3)


def tokenize(items):
    time.sleep(0.15)
    return torch.stack(items)


@case("input_bound", "dataloading", "tokenize", "num_workers")
def tokenizes_in_one_worker(fixed):
    options = {"num_workers": 6 if fixed else 1, "multiprocessing_context": "fork"}
    Net().fit(DataLoader(torch.ones(30, 4), collate_fn=tokenize, **options))


def connect(worker):
    time.sleep(0.6)


@case("periodic_stall", "dataloading", "connect", "persistent_workers=True")
def workers_connect_each_epoch(fixed):
    options = {"num_workers": 1, "multiprocessing_context": "fork", "persistent_workers": fixed}
    model, loader = Net(), DataLoader(torch.ones(9, 4), worker_init_fn=connect, **options)
    for _ in range(5):
        model.fit(loader)


def retry_read():
    time.sleep(0.25)


class Remote(Dataset):
    def __len__(self):
        return 60

    def __getitem__(self, index):
        if index in (9, 13, 24, 33, 47, 53):
            retry_read()
        return torch.ones(4)


@case("frequent_stalls", "dataloading", "retry_read", "prefetch_factor")
def flaky_storage(fixed):
    options = {"num_workers": 2, "prefetch_factor": 8, "multiprocessing_context": "fork"}
    Net().fit(DataLoader(Remote(), **options if fixed else {}))


def skip_batch():
    time.sleep(0.01)


class Stream(IterableDataset):
    def __init__(self, skipped):
        self.skipped = skipped

    def __iter__(self):
        for _ in range(self.skipped):
            skip_batch()
        yield from torch.ones(20, 4)


@case("slow_start", "dataloading", "skip_batch", "save the loader's position")
def resumes_by_skipping(fixed):
    Net().fit(DataLoader(Stream(0 if fixed else 330)))


def evaluate(model):
    with ot.validation():
        time.sleep(0.35)


@case("validation_heavy", "validation_loop", "evaluate", "Validate less often")
def validates_every_third_step(fixed):
    model = Net()
    for step in model.steps(batches(18)):
        if (step + 1) % (18 if fixed else 3) == 0:
            evaluate(model)


def scale(x, name):
    return x * len(name)


@case("recompiles", "compile", "scale", "the same in every step")
def compiles_for_each_label(fixed):
    def backend(graph, inputs):
        time.sleep(0.15)
        return graph

    model, compiled = Net(), torch.compile(scale, backend=backend)
    for step, x in enumerate(batches(20)):
        model.update(model(compiled(x, "run" if fixed else f"run{step // 3}")).mean())


def slow_link(state, bucket):
    done = torch.futures.Future()

    def arrive(future):
        threading.Timer(0.09, done.set_result, [future.value()[0] / 2]).start()

    dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(arrive)
    return done


@case("communication_bound", "gradient_sync", None, "no_sync()", ranks=2)
def reduces_every_micro_batch(fixed):
    net = Net(0.04)
    model = torch.nn.parallel.DistributedDataParallel(net)
    model.register_comm_hook(None, slow_link)
    for index, x in enumerate(batches(6 * 8)):
        last = index % 6 == 5
        with model.no_sync() if fixed and not last else contextlib.nullcontext():
            model(x).mean().backward()
        if last:
            net.optimizer.step()


class Busy(Net):
    def forward(self, x):
        hashlib.sha512(bytes(1 << 24))
        return super().forward(x)


@case("cpu_oversubscribed", None, None, "cores of its own")
def shares_its_core(fixed):
    """Another program is busy on the job's only core."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    if not (other := os.fork()):
        end = time.monotonic() + 30 * (not fixed)
        while time.monotonic() < end:
            pass
        os._exit(0)
    try:
        Busy(0).fit(batches(40))
    finally:
        os.kill(other, 9)


class Cached(Dataset):
    def __init__(self, most):
        self.cache, self.most = {}, most

    def __len__(self):
        return 70

    def __getitem__(self, index):
        self.cache[index % self.most] = b"x" * 6_000_000
        return torch.ones(4)


@case("memory_growth", None, None, "a cache in the dataset")
def workers_cache_everything(fixed):
    data = Cached(3 if fixed else 10**9)
    Net(0.05).fit(DataLoader(data, num_workers=1, multiprocessing_context="fork"))


@case("nonfinite_loss", None, None, "the log of zero")
def takes_the_log_of_zero(fixed):
    model = Net()
    for step, x in enumerate(batches(12)):
        probability = torch.tensor(float(step != 7)) + 1e-8 * fixed
        model.update(model(x).mean() - probability.log())


def print_samples():
    time.sleep(0.08)


@case("straggler", "other", "print_samples", "code that only this rank runs", ranks=2)
def rank_zero_prints(fixed):
    net = Net()
    model = torch.nn.parallel.DistributedDataParallel(net)
    for x in batches(24):
        net.update(model(x).mean())
        if dist.get_rank() == 0 and not fixed:
            print_samples()
