import subprocess
import sys
from pathlib import Path

import pytest

from tests import jobs


@pytest.mark.slow
def test_the_demo_names_its_straggler_and_its_page(receiver):
    command = [sys.executable, "-m", "otel_train", "demo", "--endpoint", receiver.url]
    done = subprocess.run(command, capture_output=True, text=True, timeout=170)
    assert done.returncode == 0, done.stderr
    assert "epoch 3 of 3" in done.stdout
    assert "is slow in dataloading" in done.stdout.partition("Rank 1 ")[2]
    assert Path(done.stdout.split()[-1]).read_text().lower().startswith("<!doctype html>")
    received = receiver.received()
    counts = [
        len(received.named(name))
        for name in ("gradient_sync", "validation_loop", "checkpoint_save")
    ]
    assert counts == [120, 6, 3]
    assert len(received.spans) == len(jobs.recorded().spans)
