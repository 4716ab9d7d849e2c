"""Runs real processes: ranks over gloo, and plain scripts.

Ranks are forked from a server that has imported torch, so a job starts in a fraction of a second.
"""

import contextlib
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import textwrap
import time
from datetime import timedelta
from pathlib import Path

import psutil

from otel_train.testing import Captured
from tests.receiver import free_port

ROOT = Path(__file__).parents[1]

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "torch",
        "torch._dynamo",
        "otel_train.runtime.session",
        "otel_train.hooks.install",
        "pytest",
        "wandb",
        "tests.frozen",
    ]
)


class Job:
    """`function(rank, *args)` in `world_size` processes, in the test's folder, after
    `init_process_group` unless `group` is False. `function` must be at the top of a module."""

    def __init__(self, function, world_size=1, *args, group=True, env=None, group_timeout_s=60):
        self._scratch = Path(tempfile.mkdtemp(prefix="job-", dir="."))
        variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        variables = {**os.environ, **variables, "WORLD_SIZE": str(world_size), **(env or {})}
        timeout_s = group_timeout_s if group and world_size > 1 else None
        self.processes = [
            _context.Process(
                target=_rank, args=(function, rank, args, variables, self._scratch, timeout_s)
            )
            for rank in range(world_size)
        ]
        for process in self.processes:
            process.start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in self.processes:
            with contextlib.suppress(psutil.Error):
                for worker in psutil.Process(process.pid).children() if process.is_alive() else ():
                    worker.kill()
            process.kill()
            process.join()

    def wait(self, timeout_s=120):
        """Returns the exit statuses; None for a rank that is still running."""
        end = time.monotonic() + timeout_s
        for process in self.processes:
            process.join(max(0, end - time.monotonic()))
        return [process.exitcode for process in self.processes]

    def output(self, rank=0):
        path = self._scratch / f"{rank}.log"
        return path.read_text() if path.exists() else ""

    @property
    def results(self):
        ranks = range(len(self.processes))
        return [pickle.loads((self._scratch / f"{rank}.pickle").read_bytes()) for rank in ranks]


def run(function, world_size=1, *args, **options):
    """Run a job to its end, check that all went well, and return it."""
    with Job(function, world_size, *args, **options) as job:
        statuses = job.wait()
    output = "\n".join(job.output(rank) for rank in range(world_size))
    assert statuses == [0] * world_size, output
    assert "internal error" not in output, output
    return job


def recorded(folder="otel_runs"):
    """The spans and metrics rows that the jobs of this test have stored."""
    return Captured().load(Path(folder))


def script(text, *args, launcher=(), env=None, name="script.py", folder=".", timeout_s=120):
    """Run `text` in a new interpreter, for what only a real start and exit can show."""
    Path(folder, name).write_text(textwrap.dedent(text))
    return subprocess.run(
        [sys.executable, *launcher, name, *args],
        env={**os.environ, "PYTHONPATH": str(ROOT), **(env or {})},
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=timeout_s,
    )


def torchrun(ranks, *options):
    """A `launcher` for `script`."""
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *address, *options]


def _rank(function, rank, args, variables, scratch, timeout_s):
    os.environ.clear()
    os.environ.update(variables, RANK=str(rank), LOCAL_RANK=str(rank))
    log = os.open(scratch / f"{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    if timeout_s is not None:
        import torch.distributed as dist

        dist.init_process_group("gloo", timeout=timedelta(seconds=timeout_s))
        # Or rank 0 could be done, and its store gone, before the others have joined.
        dist.barrier()
    result = function(rank, *args)
    if Path("wandb").exists():
        # This process leaves without atexit, where wandb waits for its files to be written.
        sys.modules["wandb"].teardown()
    (scratch / f"{rank}.pickle").write_bytes(pickle.dumps(result))
