import gc
import os
import signal

import pytest
from hypothesis import settings

import otel_train as ot
from otel_train.base import guard
from otel_train.runtime import session
from tests.receiver import Receiver

pytest.register_assert_rewrite("tests.diagnose.scenarios", "tests.hangs.running")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# A script's background job ignores Ctrl-C, and so would the processes that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)

for variable in [name for name in os.environ if name.startswith(("OTEL_", "WANDB_", "SLURM_"))]:
    del os.environ[variable]
os.environ.update(
    # A test that wants to send gives the address of a server that it has started.
    OTEL_TRACES_EXPORTER="none",
    OTEL_METRICS_EXPORTER="none",
    WANDB_MODE="offline",
    WANDB_SILENT="true",
    WANDB_ERROR_REPORTING="false",
    GLOO_SOCKET_IFNAME="lo0" if os.uname().sysname == "Darwin" else "lo",
    OMP_NUM_THREADS="1",
    NO_PROXY="127.0.0.1,localhost",
)


@pytest.fixture(autouse=True, scope="session")
def no_run_is_the_first():
    """A process's first run counts the time since the process started, which here is minutes."""
    next(session._ordinals)


@pytest.fixture(autouse=True)
def clean_process(tmp_path, monkeypatch):
    """Each test has a folder of its own, leaves no run behind, and fails on a contained fault."""
    monkeypatch.chdir(tmp_path)
    for variable in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(variable, str(tmp_path / "wandb-home"))
    guard.faults.clear()
    guard.forget_warnings()
    yield
    ot.shutdown()
    assert not guard.faults


@pytest.fixture
def receiver():
    with Receiver() as server:
        yield server


@pytest.fixture
def warned(caplog):
    """Call it for the warnings so far, without the live findings: a busy machine really does
    stall a test's loop."""
    return lambda: [
        record.getMessage()
        for record in caplog.records
        if record.name == "otel_train" and record.levelname == "WARNING" and record.module != "live"
    ]


def pytest_itemcollected(item):
    # Each starts a browser or several interpreters.
    if item.path.name.startswith(("test_page", "test_commands")):
        item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    # Each full collection would go through all of torch and transformers.
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
