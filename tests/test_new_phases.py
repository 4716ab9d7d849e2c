"""A new row in the table of phases is all that a phase needs."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import otel_train
from tests.diagnose.scenarios import report_of

SCRIPT = """
import json, time
import otel_train as ot
from otel_train.store.reader.run import read_run
from otel_train.views.document import document
from otel_train.views.summary import RunReport
from pathlib import Path

ot.init(endpoint="none", wandb=False, dir="runs")
with ot.training_loop():
    for step in range(12):
        with ot.iteration(), ot.forward():
            time.sleep(0.01)
        if step % 6 == 1:
            with ot.span("upload"):
                time.sleep(0.05)
ot.shutdown(60)
print(json.dumps(document(RunReport(read_run(Path("runs"))))))
"""


def report_of_a_version_with(kind, folder):
    """Train with a copy of the package that has the phase "upload", and return its report."""
    copy = shutil.copytree(Path(otel_train.__file__).parent, folder / "otel_train")
    row = f'PhaseRow(name="upload", kind="{kind}", label="upload", colour="#7f7fbf"),'
    table = copy / "base" / "phases.py"
    table.write_text(table.read_text().replace("_ROWS = (", f"_ROWS = ({row}"))
    environment = os.environ | {"PYTHONPATH": str(folder)}
    command = [sys.executable, "-c", SCRIPT]
    return json.loads(subprocess.check_output(command, cwd=folder, env=environment))


def test_a_new_pause_is_counted_under_its_own_name(tmp_path):
    report = report_of_a_version_with("pause", tmp_path)
    assert {name: pause["count"] for name, pause in report["pauses"].items()} == {"upload": 2}
    assert report["ranks"][0]["iterations"] == 12
    assert report["goodput"]["lost_seconds"]["upload"] >= 0.09


def test_a_version_without_the_phase_gives_no_all_clear(tmp_path):
    assert report_of_a_version_with("pause", tmp_path)["doubts"] == []
    report = report_of(tmp_path / "runs")
    assert report["status"] != "healthy"
    assert report["doubts"][0].startswith("A later version recorded this run")
