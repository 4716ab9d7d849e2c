"""Runs a real trainer's script under `otel-train run`, and reads what both sides have counted."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil

from tests import jobs
from tests.receiver import free_port

SCRIPTS = Path(__file__).with_name("scripts")
BIN = Path(sys.executable).parent
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "DS_ACCELERATOR": "cpu",
    "KERAS_BACKEND": "torch",
}


def torchrun():
    return [
        "torchrun",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]


class Trained:
    def __init__(self, *command, before=("otel-train", "run"), env=None):
        Path("home").mkdir(exist_ok=True)
        places = {"HOME": str(Path("home").absolute()), "PATH": f"{BIN}:{os.environ['PATH']}"}
        self._env = {**os.environ, **OFFLINE, **places, **(env or {})}
        self.output = self._call(*before, *map(str, command))
        assert "internal error" not in self.output, self.output
        assert "cannot hook" not in self.output, self.output
        self.report = json.loads(self._call("otel-train", "report", "otel_runs", "--json"))
        self.captured = jobs.recorded()

    def own(self, rank=0):
        """What the trainer has counted and timed itself."""
        return json.loads(Path(f"own-{rank}.json").read_text())

    def spans(self, name, rank=0, **attributes):
        wanted = {"train.rank": rank} | {f"train.{key}": each for key, each in attributes.items()}
        return [s for s in self.captured.named(name) if wanted.items() <= s["attributes"].items()]

    def updates(self, rank=0):
        return self.spans("iteration", rank, mode="train")

    def steps(self, rank=0):
        return [span["attributes"]["train.step"] for span in self.updates(rank)]

    def total(self, name, ranks=(0, 1)):
        return sum(
            s["attributes"].get(f"train.{name}", 0) for rank in ranks for s in self.updates(rank)
        )

    def seconds(self, *names, rank=0):
        return sum(span["duration_s"] for name in names for span in self.spans(name, rank))

    def stragglers(self):
        return [(each["rank"], each["phase"]) for each in self.report["stragglers"]]

    def _call(self, *command):
        with open("output.log", "w+") as log:
            process = psutil.Popen(command, env=self._env, stdout=log, stderr=subprocess.STDOUT)
            try:
                status = process.wait(timeout=400)
            finally:
                for each in (
                    [*process.children(recursive=True), process] if process.is_running() else ()
                ):
                    each.kill()
            log.seek(0)
            output = log.read()
        assert status == 0, output
        return output
