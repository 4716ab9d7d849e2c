"""Starts the ranks of a job against the stack."""

import uuid

import pytest

from tests.jobs import Job
from tests.stack import scenarios
from tests.stack.stacks import PATIENCE_S


class Run:
    """A job that runs one of the scenarios, and sends to `endpoint`."""

    def __init__(
        self, scenario, folder, *, endpoint, ranks=2, run_id=None, name="gpt", **variables
    ):
        self.folder, self.name = folder, name
        self.run_id = run_id or uuid.uuid4().hex
        self.runs = folder / "runs"
        variables |= {
            "OTEL_TRAIN_RUN_NAME": self.name,
            "OTEL_TRAIN_RUN_ID": self.run_id,
            "OTEL_TRAIN_DIR": str(self.runs),
            "OTEL_TRACES_EXPORTER": "otlp",
            "OTEL_METRICS_EXPORTER": "otlp",
            "OTEL_EXPORTER_OTLP_ENDPOINT": endpoint,
        }
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)
            self.job = Job(
                scenarios.main, ranks, scenario, folder, env=variables, group_timeout_s=PATIENCE_S
            )

    def running(self):
        return all(process.is_alive() for process in self.job.processes)

    def finish(self):
        (self.folder / "release").touch()
        statuses = self.job.wait(2 * PATIENCE_S)
        output = "".join(log.read_text() for log in self.folder.glob("job-*/*.log"))
        assert set(statuses) == {0} and "internal error" not in output, output

    def kill(self):
        for process in self.job.processes:
            process.kill()
        self.job.wait()
