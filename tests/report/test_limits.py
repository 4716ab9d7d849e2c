"""Input that would take far more time or memory than its size suggests."""

import contextlib
import gzip
import io
import json
import os
import struct
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import zstandard

from otel_train.cli import main
from otel_train.store.journal import frames
from otel_train.store.journal.frames import Frame, count_spans
from otel_train.store.otlp import files, otlp_json
from otel_train.store.reader import stored
from tests.diagnose.synthetic import Job
from tests.report.spans import ranks_of, requests_of

SPANS = b'{"resourceSpans":[{"scopeSpans":[{"spans":['
SHAPES = {
    "empty objects": (b'{"resourceSpans":[', b"{},"),
    "empty objects, pretty": (b'{\n "resourceSpans": [\n', b"  {},\n"),
    "array": (b"[", b"{},"),
    "line ends": (b"", b"\n"),
    "line ends after a request": (SPANS + b"{}]}]}]}", b"\n"),
    "spaces": (b"", b" "),
    "spaces, pretty": (b"{\n", b" "),
    "invalid lines": (b"", b"x\n"),
    "lines without spans": (b"", b'{"resourceSpans":[]}\n'),
    "torn requests": (b"x", b'{"resourceSpans"'),
    "string": (SPANS + '{"name":"😀'.encode(), b"a"),
    "string, pretty": ('{\n"name": "😀'.encode(), b"a"),
    "nesting": (b'{"resourceSpans":', b'{"a":'),
    "nesting, pretty": (b"{\n", b'"a": {\n'),
    "brackets": (b"", b"["),
}
TINY_SPANS = {"lines with tiny spans": (b"", SPANS + b"{}]}]}]}\n")}
PACKINGS = {"gzip": gzip.compress, "zstd": zstandard.compress}


def block_of(unit):
    return unit * ((1 << 20) // len(unit))


def write_bomb(shape, pack):
    """The file unpacks to 2 GB."""
    start, unit = (SHAPES | TINY_SPANS)[shape]
    Path("input").write_bytes(pack(start + block_of(unit)) + pack(block_of(unit)) * 2000)


def refusal(arguments, capsys):
    assert main(arguments) == 1
    [line] = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("shape", SHAPES | TINY_SPANS)
def test_a_file_that_unpacks_to_2_gb_is_refused(shape, packing, capsys, monkeypatch):
    monkeypatch.setattr(files, "MAX_PIECES_WITHOUT_SPANS", 1000)
    monkeypatch.setattr(files, "EXPANSION", replace(files.EXPANSION, most_values=20_000))
    write_bomb(shape, PACKINGS[packing])
    assert "input is refused" in refusal(["report", "input"], capsys)


def test_a_sound_beginning_earns_nothing_for_the_rest(capsys):
    noise = gzip.compress(os.urandom(1 << 20).hex().encode(), 1)
    Path("input").write_bytes(noise + gzip.compress(block_of(b"a")) * 100)
    assert "unpacks to far more" in refusal(["report", "input"], capsys)


@pytest.mark.parametrize("shape", SHAPES)
def test_an_endless_pipe_is_refused(shape, capsys, monkeypatch):
    monkeypatch.setattr(otlp_json, "MAX_CHARACTERS", 2 << 20)
    monkeypatch.setattr(files, "MAX_CHARACTERS_WITHOUT_SPANS", 4 << 20)
    monkeypatch.setattr(files, "MAX_PIECES_WITHOUT_SPANS", 1000)
    start, unit = SHAPES[shape]

    def write():
        with contextlib.suppress(BrokenPipeError), open("pipe", "wb") as pipe:
            pipe.write(start)
            while True:
                pipe.write(block_of(unit))

    os.mkfifo("pipe")
    threading.Thread(target=write, daemon=True).start()
    assert "pipe is refused" in refusal(["export", "pipe", "-o", "out"], capsys)


@pytest.mark.parametrize("start", [b'{"resourceSpans":[', b'{\n"resourceSpans":['])
def test_a_whole_request_of_empty_objects_is_left_out(start, capsys):
    Path("input").write_bytes(start + b"{}," * 10_000 + b"{}]}")
    assert "holds no spans" in refusal(["export", "input", "-o", "out"], capsys)


def test_a_line_with_too_many_values_is_not_parsed():
    with pytest.raises(ValueError, match="over 8,000,000 values"):
        otlp_json.loads('{"resourceSpans":[],"a":[' + "[]," * 4_000_000 + "[]]}")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces ulimit -v")
def test_the_command_refuses_within_a_small_address_space():
    write_bomb("empty objects", gzip.compress)
    script = 'ulimit -v 3500000; exec "$0" -m otel_train report input'
    result = subprocess.run(
        ["sh", "-c", script, sys.executable], capture_output=True, text=True, timeout=120
    )
    [line] = result.stderr.splitlines()
    assert result.returncode == 1 and "input is refused" in line


@pytest.mark.parametrize("indent", [None, 4])
def test_a_real_file_may_be_larger_than_every_limit(indent, monkeypatch):
    monkeypatch.setattr(otlp_json, "MAX_CHARACTERS", 1 << 18)
    monkeypatch.setattr(otlp_json, "MAX_VALUES", 20_000)
    monkeypatch.setattr(files, "MAX_CHARACTERS_WITHOUT_SPANS", 1 << 18)
    monkeypatch.setattr(files, "_CHUNK_CHARACTERS", 1000)
    requests = requests_of(ranks_of(Job.healthy(4, 100), steps_per_request=5))
    texts = (json.dumps(json.loads(otlp_json.dumps(each)), indent=indent) for each in requests)
    Path("input").write_bytes(zstandard.compress("\n".join(texts).encode(), 10))
    notes = []
    assert sum(map(count_spans, stored.read(Path("input"), notes))) == sum(
        map(count_spans, requests)
    )
    assert notes == []


def write_segment(data):
    Path("run/a-rank00000").mkdir(parents=True)
    Path("run/a-rank00000/0.v2.journal").write_bytes(data)


@pytest.mark.parametrize(
    "command", [["report"], ["export", "-o", "out"], ["watch", "--once"], ["push", "--endpoint"]]
)
@pytest.mark.parametrize(
    ("unit", "size"),
    [(b"\x0a\x00", 4 << 20), (b"\x78\x01", 1 << 18), (b"text", 16 << 20)],
    ids=["dense", "many", "large"],
)
def test_a_journal_that_unpacks_too_far_is_refused(command, unit, size, receiver, capsys):
    frame = Frame(unit * (size // len(unit)), 0, 1)
    write_segment(frames.Packer().pack(frame) * ((2 << 30) // size))
    receiver.answer = lambda body: (400, {}, b"")
    address = [receiver.url] if "push" in command else []
    assert "a-rank00000 is refused" in refusal([*command, *address, "run"], capsys)


def test_a_frame_with_a_table_of_mostly_zeros_is_read():
    frame = Frame(struct.pack("<100f", 1, *[0] * 99) * 20_000, 0, 1)
    file, check = io.BytesIO(frames.Packer().pack(frame)), frames.expansion_check(Path("a"))
    assert list(frames.unpack(file, print, check=check)) == [frame]


def test_false_headers_do_not_make_us_read_a_segment_over_and_over():
    class Counting(io.BytesIO):
        bytes_read = 0

        def read(self, size):
            self.bytes_read += size
            assert self.bytes_read < 2 << 30
            return super().read(size)

    header = struct.pack("<4sIQIQII?", b"\x89OTJ", 0, 0, 1, 0, 1 << 20, 0, False)
    damage = []
    assert list(frames.unpack(Counting(header * 60_000), lambda *each: damage.append(each))) == []
    assert damage == [(len(header) * 60_000, True)]
