"""The journal's format and the OTLP JSON reader, with sound, damaged and foreign input."""

import contextlib
import io
import json
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from otel_train.cli import main
from otel_train.export.otlp.delivery import halves
from otel_train.store.journal import frames
from otel_train.store.journal.frames import Frame
from otel_train.store.journal.segments import Journal
from otel_train.store.otlp import attributes, otlp_json
from otel_train.store.reader import stored
from otel_train.testing import Spans

SAMPLES = Path(__file__).parent / "samples"


def request(*groups):
    message = ExportTraceServiceRequest()
    for names in groups:
        scope = message.resource_spans.add().scope_spans.add()
        for name in names:
            scope.spans.add(name=name, trace_id=b"\xfe" * 16, span_id=b"\x01" * 8)
    return message


def names(requests):
    return [
        x.name for r in requests for g in r.resource_spans for s in g.scope_spans for x in s.spans
    ]


def read(path):
    notes = []
    return names(stored.read(Path(path), notes)), notes


def write(folder, count, max_bytes=1 << 20):
    journal = Journal(Path(folder), max_bytes)
    for number in range(count):
        journal.append(Frame.of(request([str(number)]), number))
    journal.close()
    return sorted(Path(folder).iterdir())


@given(st.lists(st.binary(max_size=200), min_size=1, max_size=8), st.data())
def test_every_frame_that_damage_spares_is_read(payloads, data):
    written = [Frame(payload, number, 1) for number, payload in enumerate(payloads)]
    packed = [frames.Packer().pack(frame) for frame in written]
    whole = b"".join(packed)
    start = data.draw(st.integers(0, len(whole)))
    end = data.draw(st.integers(start, len(whole)))
    damaged = whole[:start] + data.draw(st.binary(max_size=40)) + whole[end:]
    lost = []
    found = list(frames.unpack(io.BytesIO(damaged), lambda size, at_end: lost.append(size)))
    assert found == [frame for frame, each in zip(written, packed, strict=True) if each in damaged]
    assert sum(lost) + sum(len(packed[frame.first]) for frame in found) == len(damaged)


@given(st.lists(st.sampled_from([b"\x89OTJ", b"\xff" * 8, b"\0" * 8]) | st.binary(), max_size=20))
def test_noise_holds_no_frames(pieces):
    assert list(frames.unpack(io.BytesIO(b"".join(pieces)), lambda size, at_end: None)) == []


def test_damage_and_a_torn_end_are_reported():
    [segment] = write("run/a", 4)
    data = bytearray(segment.read_bytes())
    data[len(data) // 4 + 30] ^= 1
    segment.write_bytes(data[:-3])
    found, notes = read("run")
    assert found == ["0", "2"]
    assert ["has damage" in notes[0], "torn" in notes[1], "lacks 1 spans" in notes[2]] == [True] * 3


def test_the_cap_removes_the_oldest_spans_and_says_how_many():
    segments = write("run/a", 200, max_bytes=3000)
    assert sum(segment.stat().st_size for segment in segments) <= 3000
    found, [note] = read("run")
    assert found == [str(number) for number in range(200 - len(found), 200)]
    assert f"lacks {200 - len(found)} spans" in note


def test_a_newer_format_is_refused_by_name():
    [segment] = write("run/a", 1)
    segment.rename(str(segment).replace(".v2.", ".v3."))
    with pytest.raises(stored.Unreadable, match=r"format 3.*upgrade"):
        read("run")


def test_the_folder_above_gives_the_newest_run():
    write("runs/b/x", 1)
    os.utime(write("runs/c/x", 2)[0], (0, 0))
    assert read("runs") == (["0"], [])


def test_the_sample_of_format_1_opens_whole(capsys):
    notes = []
    spans = Spans(stored.read(SAMPLES / "format-1", notes))
    step = ("iteration", ["dataloading", "forward", "backward", "optimizer_step"])
    validation = ("validation_loop", [("iteration", ["dataloading"])])
    assert spans.tree() == [("training_loop", [step, step, step, validation, "checkpoint_save"])]
    assert [span["attributes"]["train.loss"] for span in spans.named("iteration")] == [3, 2, 1, 0.5]
    assert spans.spans[0]["resource"]["train.run.id"] == "format-1"
    assert notes == []
    assert main(["report", "--json", str(SAMPLES / "format-1")]) == 0
    said = json.loads(capsys.readouterr().out)
    assert (said["iterations"], said["status"]) == (3, "inconclusive")
    assert said["state"] == "unknown"
    assert said["verdict"] == ["Too few steps to judge: 2 timed steps after warm-up."]
    assert said["phases"]["other"]["mean"] == pytest.approx(0.013023138)
    assert said["goodput"]["wall_seconds"] == pytest.approx(1.5437338)
    parts = {"startup", "dataloading", "validation", "checkpoints", "other"}
    assert said["goodput"]["lost_seconds"].keys() == parts


def test_the_sample_of_format_2_opens_whole(capsys):
    """It has 12 steps, and the spans of every second trace of 3."""
    notes = []
    spans = Spans(stored.read(SAMPLES / "format-2", notes))
    step = ("iteration", ["dataloading", "forward", "backward", "optimizer_step"])
    assert spans.tree() == [("training_loop", [step] * 3)] * 2
    losses = [span["attributes"]["train.loss"] for span in spans.named("iteration")]
    assert (losses, notes) == ([12, 11, 10, 6, 5, 4], [])
    assert main(["report", "--json", str(SAMPLES / "format-2")]) == 0
    said = json.loads(capsys.readouterr().out)
    assert (said["iterations"], said["verdict"]) == (12, ["The job is waiting for data."])
    assert said["phases"]["dataloading"]["mean"] == pytest.approx(0.10015209)
    assert said["pauses"]["checkpoint_save"] == {"count": 1, "mean": pytest.approx(0.01024922)}
    assert said["goodput"]["wall_seconds"] == pytest.approx(4.0156906)


def test_the_sample_of_format_2_with_notes_and_signs_of_life_opens_whole(capsys):
    assert main(["report", "--json", str(SAMPLES / "format-2-notes")]) == 0
    said = json.loads(capsys.readouterr().out)
    assert (said["state"], said["iterations"], said["notes"]) == ("finished", 12, [])
    assert (said["loss"], list(said["spans"])) == ({"first": 12, "last": 1}, ["logging"])
    assert said["code"]["other"][0]["function"] == "write_logs"
    [hang] = said["hangs"]
    assert (hang["step"], hang["ended"], hang["code"][0]["line"]) == (8, True, 6)
    assert said["memory"]["host_bytes"] > 10**7


values = st.one_of(
    st.booleans(),
    st.integers(-(2**63), 2**63 - 1),
    st.floats(allow_nan=False, allow_infinity=False),
    st.text(max_size=20),
)


@given(st.dictionaries(st.text(max_size=10), values | st.lists(values, max_size=3).map(tuple)))
def test_attributes_survive_the_journal_and_json(given_values):
    message = request(["x"])
    attributes.fill(message.resource_spans[0].scope_spans[0].spans[0].attributes, given_values)
    [frame] = frames.unpack(io.BytesIO(frames.Packer().pack(Frame.of(message, 0))), print)
    [span] = Spans([otlp_json.loads(otlp_json.dumps(frame.request()))]).spans
    assert span["attributes"] == given_values


@given(
    st.lists(st.lists(st.text(max_size=3), max_size=4), max_size=4).filter(
        lambda g: sum(map(len, g)) > 1
    )
)
def test_halving_keeps_every_span_once(groups):
    first, second = halves(Frame.of(request(*groups), 10))
    assert names([first.request(), second.request()]) == [
        name for group in groups for name in group
    ]
    assert first.count and second.first == first.end


def test_json_spells_ids_in_hex():
    [span] = json.loads(otlp_json.dumps(request(["x"])))["resourceSpans"][0]["scopeSpans"][0][
        "spans"
    ]
    assert span == {"name": "x", "traceId": "fe" * 16, "spanId": "01" * 8}


KEYS = "resourceSpans resource scopeSpans spans links traceId spanId name attributes value status"
documents = st.recursive(
    st.none() | values | st.floats() | st.integers() | st.just("\udce9"),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from([*KEYS.split(), "kind", "endTimeUnixNano", "intValue"]), inner
        )
    ),
)


@given(documents, st.integers(0, 3))
def test_any_json_is_read_or_refused(document, depth):
    for key in ("spans", "scopeSpans", "resourceSpans")[3 - depth :]:
        document = {key: [document]}
    with contextlib.suppress(ValueError):
        assert isinstance(otlp_json.loads(json.dumps(document)), ExportTraceServiceRequest)


def test_json_lines_as_people_save_them():
    first, second = (otlp_json.dumps(request([name])) for name in "ab")
    Path("saved.json").write_bytes(f"\ufeff{first}  \r\n\r\n{second}".encode())
    assert read("saved.json") == (["a", "b"], [])
    bare = '"attributes":[{"key":"loss","value":{"doubleValue":NaN}}],"name"'
    Path("nan.json").write_text(first.replace('"name"', bare))
    assert read("nan.json") == (["a"], [])
    Path("torn.json").write_text(f"{first[:30]}{second}\n{first}{second}\n{first[:30]}")
    assert read("torn.json")[0] == ["b", "a", "b"]


@pytest.mark.parametrize("command", [["report"], ["export", "-o", "out.json"]])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (b'{"iteration": 1}\n', "no resourceSpans"),
        (b"\x80\x02binary", "not a whole JSON object"),
    ],
)
def test_foreign_input_gets_its_cause_and_costs_no_file(command, content, cause, capsys):
    if content is not None:
        Path("input").write_bytes(content)
    Path("out.json").write_text("precious")
    assert main([*command, "input"]) == 1
    assert cause in capsys.readouterr().err
    assert Path("out.json").read_text() == "precious"


def test_export_gives_what_the_journal_has():
    shutil.copytree(SAMPLES / "format-1", "runs/sample")
    assert main(["export", "runs", "-o", "out.json"]) == 0
    assert (
        Spans(stored.read(Path("out.json"), [])).spans == Spans(stored.read(Path("runs"), [])).spans
    )
