"""Scripts under `otel-train run` that go wrong, or take long, before their first step."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

from tests import jobs
from tests.frameworks.test_runner import LOOP, RUN, forked

SHORT_TIMEOUT = {"OTEL_TRAIN_HANG_TIMEOUT": "1"}
WORKS = """
def tokenize():
    while not os.path.exists("go"):
        sum(range(10_000))
"""


def write(text, name="train.py", *, loop=True):
    Path(name).write_text(LOOP * loop + textwrap.dedent(text))


def job(text, world_size=1, env=None):
    """Start the script in forked ranks, which have no process group yet."""
    write(text)
    return jobs.Job(forked, world_size, "train.py", group=False, env=env)


def command(*words, env=None):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    variables = {**os.environ, "PYTHONPATH": str(jobs.ROOT), "PATH": path, **(env or {})}
    words = [sys.executable, *RUN, *words]
    return subprocess.run(words, env=variables, capture_output=True, text=True, timeout=170)


def names():
    """The names of all runs."""
    return sorted(each.name.split("-")[0] for each in Path("otel_runs").glob("*"))


def places(entries):
    """The rank, the phase and the function of each failure or hang."""
    return [(e["rank"], e["phase"], *(each["function"] for each in e["code"])) for e in entries]
