"""Ray asks cloud metadata addresses as it starts, unless its HOME has `ray_bootstrap_config.yaml`.

So it gets that file, and also a network of its own with nothing but loopback. Read
`ray/_common/usage/usage_lib.py` again when Ray changes.
"""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.trainers.running import SCRIPTS, Trained

ALONE = ("unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")
LOCAL = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this makes Ray use 127.0.0.1 on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "PYTHONPATH": str(SCRIPTS),
}


@pytest.mark.parametrize("way", ["run", "decorated"])
def test_two_workers(way):
    if subprocess.run([*ALONE, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make a network namespace")
    Path("home").mkdir()
    Path("home/ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    program = ("otel-train", "run") if way == "run" else (sys.executable,)
    run = Trained(SCRIPTS / "with_ray.py", way, before=(*ALONE, *program), env=LOCAL)
    [folder] = Path("otel_runs").iterdir()
    assert folder.name.startswith("with_ray-")
    assert f"the run is in {folder.absolute()}" in run.output
    own = run.own()
    assert run.steps(0) == run.steps(1) == list(range(own["steps"]))
    assert run.total("samples") == own["samples"] + run.own(1)["samples"]
    sizes = [span["attributes"]["train.checkpoint.bytes"] for span in run.spans("checkpoint_save")]
    assert sizes == [own["size"]] * 2
    seconds = sum(span["duration_s"] for span in run.updates())
    assert seconds == pytest.approx(own["steps_s"], rel=0.1)
    assert run.stragglers() == [(1, "forward")]
    assert (run.report["state"], run.report["failures"]) == ("finished", [])
