"""One rank: on CPUs, Oumi's own trainer cannot make its DDP model."""

import sys

import pytest

from tests.trainers.running import SCRIPTS, Trained


def test_its_own_trainer():
    run = Trained(SCRIPTS / "with_oumi.py", before=(sys.executable,))
    own = run.own()
    assert run.steps() == list(range(own["steps"]))
    assert (run.total("samples", [0]), run.total("tokens", [0])) == (20 * 4, 20 * 4 * 8)
    assert [span["attributes"]["train.step"] for span in run.spans("checkpoint_save")] == [10, 20]
    assert run.seconds("forward") == pytest.approx(own["seconds"]["model forward"], rel=0.1)
