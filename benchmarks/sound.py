"""Runs real, sound jobs several times each, and lists every finding that the report makes of them.

Run it on an idle machine. It downloads distilgpt2. The thresholds for CPUs were tuned on other runs
of five of these jobs.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measuring import verdict
from otel_train.store.reader.run import read_run
from otel_train.views.document import document
from otel_train.views.summary import RunReport
from tests import jobs

JOBS = {
    **dict.fromkeys(
        ("distilgpt2", "resnet", "huggingface", "lightning", "lora", "gan", "warm_up"), 1
    ),
    **dict.fromkeys(("ddp", "accumulation", "tensor_parallel"), 2),
}
"""With their ranks. Each is a function of benchmarks/sound_jobs.py."""


def report_of(job: str) -> dict:
    launcher = jobs.torchrun(JOBS[job]) if JOBS[job] > 1 else []
    command = [sys.executable, *launcher, "-m", "otel_train", "run"]
    with tempfile.TemporaryDirectory() as folder:
        variables = {"OTEL_TRAIN_ENDPOINT": "none", "OMP_NUM_THREADS": "1"}
        script = str(Path(__file__).with_name("sound_jobs.py"))
        done = subprocess.run(
            [*command, script, job], cwd=folder, env=os.environ | variables, capture_output=True
        )
        if done.returncode:
            raise SystemExit(done.stderr.decode(errors="replace"))
        return document(RunReport(read_run(Path(folder, "otel_runs"))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    arguments, alarmed = parser.parse_args(), 0
    runs, total = arguments.runs, arguments.runs * len(arguments.jobs)
    for job in arguments.jobs:
        for _ in range(runs):
            report = report_of(job)
            alarmed += report["status"] != "healthy"
            checks = f"{report['iterations']} steps, {len(report['checked'])} checks"
            print(f"{job}: {report['status']} ({checks})", flush=True)
            for each in report["stragglers"] + report["findings"]:
                print(f"  {each.get('kind', 'straggler')}: {each['evidence']}")
    print(
        f"{alarmed} of {total} runs were not healthy", verdict(25 * alarmed <= total, "one in 25")
    )


if __name__ == "__main__":
    main()
