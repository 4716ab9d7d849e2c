"""A new row in the table of phases is all that a pause needs."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import otel_train

ROW = 'PhaseRow(name="upload", kind="pause", label="upload", colour="#7f7fbf"),'
SCRIPT = """
import json, time
import otel_train as ot
from otel_train.store.reader.run import read_run
from otel_train.views.document import document
from otel_train.views.summary import RunReport
from pathlib import Path

ot.init(endpoint="none", wandb=False, dir="runs")
with ot.training_loop():
    for step in range(6):
        with ot.iteration(), ot.forward():
            time.sleep(0.01)
        if step % 3 == 1:
            with ot.span("upload"):
                time.sleep(0.05)
ot.shutdown(60)
print(json.dumps(document(RunReport(read_run(Path("runs"))))))
"""


def test_a_new_pause_is_counted_under_its_own_name(tmp_path):
    copy = shutil.copytree(Path(otel_train.__file__).parent, tmp_path / "otel_train")
    table = copy / "base" / "phases.py"
    table.write_text(table.read_text().replace("_ROWS = (", f"_ROWS = ({ROW}"))

    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=tmp_path, env=environment)

    report = json.loads(output)
    assert {name: pause["count"] for name, pause in report["pauses"].items()} == {"upload": 2}
    assert report["ranks"][0]["iterations"] == 6
    assert report["goodput"]["lost_seconds"]["upload"] >= 0.09
