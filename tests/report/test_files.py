"""OTLP JSON as people have it, the timeline, and the notebook."""

import bz2
import gzip
import html
import io
import json
import lzma
import re
import shutil
import tarfile
from collections import defaultdict
from pathlib import Path

import pytest
import torch
import zstandard

import otel_train as ot
from otel_train.cli import main
from otel_train.store.otlp import otlp_json
from otel_train.views import timeline
from otel_train.views.document import document
from otel_train.views.inputs.request import read_report
from tests.diagnose.synthetic import Job
from tests.models import evaluate, loader, setup, update
from tests.report.spans import ranks_of, requests_of, write_journals

REQUESTS = requests_of(ranks_of(Job.healthy(2, 10), steps_per_request=5))
LINES = "".join(f"{otlp_json.dumps(each)}\n" for each in REQUESTS)
DOCUMENTS = list(map(json.loads, LINES.splitlines()))
SHAPES = {
    "lines": LINES,
    "pretty": "\n".join(json.dumps(each, indent=2) for each in DOCUMENTS),
    "array": json.dumps(DOCUMENTS),
    "pretty array from Windows": "\ufeff\r\n"
    + json.dumps(DOCUMENTS, indent="\t").replace("\n", "\r\n"),
}


def in_two(pack):
    return lambda data: pack(data[:500]) + pack(data[500:])


def diagnosed(path):
    return document(read_report([Path(path)])[0])


@pytest.mark.parametrize("pack", [bytes, in_two(gzip.compress), in_two(zstandard.compress)])
@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_and_packing_gives_the_same_report(shape, pack):
    Path("clean").write_text(LINES)
    Path("folder").mkdir()
    Path("folder/any name").write_bytes(pack(SHAPES[shape].encode()))
    assert diagnosed("folder/any name") == diagnosed("folder") == diagnosed("clean")


def tarred(data):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("empty"))
    return packed.getvalue()


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("bzip2", bz2.compress),
        ("xz", lzma.compress),
        ("tar", tarred),
        ("UTF-16", lambda data: data.decode().encode("utf-16")),
        ("OTLP protobuf", lambda data: REQUESTS[0].SerializeToString()),
        ("Chrome trace", lambda data: b'{\n"schemaVersion": 1,\n"traceEvents": []}'),
        ("Jaeger", lambda data: b'{"data": [{"traceID": "1", "spans": []}]}'),
        ("Zipkin", lambda data: b'[{"traceId": "1", "id": "2"}]'),
        ("metrics or logs", lambda data: b'{"resourceMetrics": []}'),
    ],
)
def test_another_format_is_refused_by_name(name, make, capsys):
    Path("spans.json").write_bytes(make(LINES.encode()))
    assert main(["report", "spans.json"]) == 1
    assert name in capsys.readouterr().err


@pytest.mark.parametrize(
    "data",
    [gzip.compress(LINES.encode())[:-8], SHAPES["pretty"].encode()[:-9]],
    ids=["gzip", "pretty"],
)
def test_a_file_that_is_cut_off_gives_what_it_has_and_a_note(data):
    Path("spans").write_bytes(data)
    report = diagnosed("spans")
    assert report["iterations"] == 10 and report["notes"][0].startswith("spans ")


def test_no_file_is_left_out_without_a_note():
    Path("files/deeper").mkdir(parents=True)
    Path("files/a.jsonl.gz").write_bytes(gzip.compress(LINES.encode()))
    Path("files/readme.txt").write_text("hello")
    assert diagnosed("files")["notes"] == ["Left out deeper, readme.txt, as not OTLP JSON."]
    write_journals(Path("files/run"), ranks_of(Job.healthy(1, 10)))
    Path("files/run/first-rank00000/9.v2.journal.gz").touch()
    notes = diagnosed("files")["notes"]
    assert ["a.jsonl.gz" in notes[0], "journal.gz" in notes[1]] == [True, True]


def exported(*options):
    assert main(["export", "--format", "Chrome", "-o", "trace.json", *options]) == 0
    return json.loads(Path("trace.json").read_text())["traceEvents"]


def train():
    model, optimizer = setup()
    for _ in range(2):
        with ot.span("epoch"):
            for batch in loader(15, delay_s=0.01):
                with ot.span("mine"):
                    update(model, optimizer, batch)
        evaluate(model, loader(2))
        torch.save(model, "model.pt")


def test_a_real_runs_spans_nest_on_each_track_beside_its_counters():
    ot.instrument(train)()
    ot.shutdown()
    events, tracks = exported(), defaultdict(list)
    for event in sorted((e for e in events if e["ph"] == "X"), key=lambda e: (e["ts"], -e["dur"])):
        ends, end = tracks[event["tid"]], round(event["ts"] + event["dur"], 3)
        ends[:] = [each for each in ends if each > event["ts"]]
        assert not ends or end <= ends[-1], event
        ends.append(end)
    assert sum(event["name"] == "iteration" for event in events) == 34
    counters = {event["name"] for event in events if event["ph"] == "C"}
    assert counters >= {"step time (ms)", "samples/s", "loss"}


@pytest.mark.parametrize(
    ("steps", "wanted"), [("3:5", {3, 4}), (":2", {0, 1}), ("8:", {8, 9}), ("7", {7})]
)
def test_chosen_steps_of_all_ranks_on_one_clock(steps, wanted):
    job = Job.healthy(9, 10)
    ranks = list(ranks_of(job, clock_skew=0))
    ranks[8] = list(ranks_of(job, born=3600, start=3601))[8]
    write_journals(Path("otel_runs/run1"), ranks)
    events = exported("--steps", steps)
    iterations = [event for event in events if event["name"] == "iteration"]
    assert {(e["pid"], e["args"]["train.step"]) for e in iterations} == {
        (r, s) for r in range(1, 10) for s in wanted
    }
    starts = [e["ts"] for e in iterations if e["args"]["train.step"] == min(wanted)]
    assert max(starts) - min(starts) < 10_000
    assert {"name": "rank 8 on node1"} in [e["args"] for e in events if e["name"] == "process_name"]


def test_steps_that_it_lacks_or_too_many_are_refused(capsys, monkeypatch):
    write_journals(Path("otel_runs/run1"), ranks_of(Job.healthy(2, 10)))
    monkeypatch.setattr(timeline, "MOST_STEPS", 19)
    for options, message in ((["--steps", "50:60"], "last is step 9"), ([], "--steps A:B")):
        assert main(["export", "--format", "chrome", "-o", "trace.json", *options]) == 1
        assert message in capsys.readouterr().err
    assert list(Path().glob("trace*")) == []


def test_a_notebook_gets_the_page_of_this_processs_run_in_a_frame():
    ot.instrument(dir="mine", run_name="<b>")(train)()
    shown = ot.report()
    [source] = re.fullmatch(
        r'<iframe sandbox="allow-scripts" [^>]*srcdoc="([^"<]*)"></iframe>', shown._repr_html_()
    ).groups()
    assert html.unescape(source) == shown.page and "30 steps" in shown.page
    assert repr(shown) == "\n".join(shown.verdict) != ""
    ot.shutdown()
    shutil.rmtree("mine")
    with pytest.raises(FileNotFoundError, match="otel_runs"):
        ot.report()
