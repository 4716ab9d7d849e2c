"""The stored runs in tests/samples, and the verdict that each of them must get.

After a change that makes a verdict better, run `python -m tests.report.samples` to store it.
"""

import json
import time
from pathlib import Path
from unittest import mock

from otel_train.store.reader.run import read_run
from otel_train.views.document import document
from otel_train.views.summary import RunReport

SAMPLES = Path(__file__).parents[1] / "samples"
RUNS = sorted([*SAMPLES.glob("format-*"), *SAMPLES.glob("runs/*")])
YEARS_LATER_S = 4e9


def years_later():
    """Sets the clock so that no rank of a sample can still be alive, whatever its file's age."""
    return mock.patch.object(time, "time", lambda: YEARS_LATER_S)


def verdict_of(path):
    with years_later():
        return json.loads(json.dumps(document(RunReport(read_run(path)))))


def verdict_file(path):
    return SAMPLES / "verdicts" / f"{path.name.partition('.')[0]}.json"


if __name__ == "__main__":
    for run in RUNS:
        verdict_file(run).write_text(json.dumps(verdict_of(run), indent=1) + "\n")
