"""Finds the traces of torch.profiler, and reads each as a stream."""

import contextlib
import io
import json
import re
import struct
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, Any

import ijson
import numpy as np

from otel_train.diagnose.profiles import events
from otel_train.diagnose.profiles.events import NONE, Events
from otel_train.store.journal.limits import Unreadable
from otel_train.store.otlp import files
from otel_train.store.reader.collect import MOST_RANKS

MOST_BYTES = 4_000_000_000
MOST_BYTES_AN_EVENT = 64_000_000
"""Both count the JSON after unpacking."""

_CHUNK, _HEAD_BYTES = 1 << 16, 1 << 18
_LONGEST_NAME = 1000
_ROW = struct.Struct("=ddb?iiiq")
"""One `events.EVENT`."""
_KINDS = {
    **dict.fromkeys(("cpu_op", "operator"), events.OPERATOR),
    "user_annotation": events.ANNOTATION,
    "python_function": events.PYTHON,
    **dict.fromkeys(("cuda_runtime", "cuda_driver", "runtime"), events.RUNTIME),
    "kernel": events.KERNEL,
    **dict.fromkeys(("gpu_memset", "memset"), events.MEMSET),
    **dict.fromkeys(("gpu_memcpy", "memcpy"), events.COPY),
}
_TRACE = re.compile(rb'(?s)(\xef\xbb\xbf)?\s*\{.*"(traceEvents|deviceProperties)"\s*:')
_RANK_IN_NAME = re.compile(r"(?i)(?:rank|worker)[-_]?(\d{1,6})(?!\d)")
# torch has written these into its traces, though JSON allows neither.
_NOT_A_NUMBER = re.compile(rb'": -?(?:inf|nan|NaN|Infinity)(?=\s*[,}])')
_WITHOUT_CONTROLS = bytes(max(byte, ord(" ")) for byte in range(256))


def find_traces(paths: Sequence[Path]) -> list[Path]:
    """Return the traces at these paths, the newest first; none if there is OTLP JSON as well.

    Of a folder that has only folders of traces, take the one with the highest number.
    """
    found = []
    for path in paths:
        entries = list(path.iterdir()) if path.is_dir() else [path]
        if any(each.is_file() and files.has_spans(each) for each in entries):
            return []
        numbered = (each for each in entries if each.is_dir() and re.search(r"\d$", each.name))
        below = (_traces(each.glob("*")) for each in sorted(numbered, key=_numbers, reverse=True))
        found += _traces(entries) or next(filter(None, below), [])
    return sorted({*found}, key=lambda each: (each.stat().st_mtime, _numbers(each)), reverse=True)


def stated_rank(path: Path) -> int | None:
    """Return the rank if the trace begins with it, without reading the events."""
    return _small(_field(_head(path), "distributedInfo", dict).get("rank"))


def read_trace(path: Path) -> Events:
    """Raises Unreadable, with one line that names the file and the cause."""
    try:
        with files.unpacked(path, checked=False) as file:
            return _read(_Stream(file), path)
    except Unreadable as error:
        cause = str(error)
    except (EOFError, ijson.JSONError, ArithmeticError, ValueError) as error:
        if not path.stat().st_size:
            cause = "is empty"
        elif isinstance(error, EOFError) or "premature EOF" in str(error):
            cause = "is cut off. It may still be being written, or the job died while writing it"
        else:
            cause = f"is not valid JSON: {str(error).partition(chr(10))[0].rstrip('.')}"
    except files.DAMAGE as error:
        cause = f"cannot be read: {getattr(error, 'strerror', None) or error}"
    raise Unreadable(f"{path} {cause}.")


class _Stream:
    """Gives the parser valid text within the limits, and keeps the last of it."""

    def __init__(self, file: IO[bytes]) -> None:
        self.bytes_read = self.bytes_at_event = 0
        self.tail = b""
        self._text = io.TextIOWrapper(file, encoding="utf-8-sig", errors="replace", newline="\n")

    def read(self, size: int) -> bytes:
        # To the end of a line, so that no value is cut in two.
        data = (self._text.read(size) + self._text.readline(size)).encode()
        self.bytes_read += len(data)
        if self.bytes_read > MOST_BYTES:
            raise Unreadable(f"has over {MOST_BYTES / 1e9:g} GB of JSON. Profile fewer steps")
        if self.bytes_read - self.bytes_at_event > MOST_BYTES_AN_EVENT:
            raise Unreadable(f"has over {MOST_BYTES_AN_EVENT / 1e6:g} MB in a row without an event")
        data = _NOT_A_NUMBER.sub(b'": null', data).translate(_WITHOUT_CONTROLS)
        self.tail = self.tail[-_HEAD_BYTES:] + data
        return data


def _read(stream: _Stream, path: Path) -> Events:
    packed, others = bytearray(), 0
    names: dict[str, int] = {}
    threads: dict[str, int] = {}
    for event in ijson.items(stream, "traceEvents.item", buf_size=_CHUNK):
        stream.bytes_at_event = stream.bytes_read
        try:
            if event["ph"] != "M" and not _add(event, packed, names, threads):
                others += 1
        except (AttributeError, LookupError, TypeError, ValueError, ArithmeticError, struct.error):
            others += 1
    rows = np.frombuffer(packed, events.EVENT)
    rows = rows[np.lexsort((-rows["end"], rows["start"]))]
    rows = rows[(rows["start"] <= rows["end"]) & (rows["start"] > -1e18) & (rows["end"] < 1e18)]
    header = _head(path) + stream.tail
    if not len(rows):
        if others and b'"schemaVersion"' not in header:
            raise Unreadable("is a Chrome trace of another tool: it has no event of torch.profiler")
        raise Unreadable(
            "is a Chrome trace without operators or kernels. Check that the profiler's schedule "
            "reached its active steps"
        )
    job, named = _field(header, "distributedInfo", dict), _RANK_IN_NAME.search(path.name)
    rank = _small(job.get("rank"))
    rank = rank if rank is not None else int(named[1]) if named else 0
    devices = [each for each in _field(header, "deviceProperties", list) if isinstance(each, dict)]
    return Events(
        rows=rows,
        names=list(names),
        rank=rank,
        world_size=max(rank + 1, _small(job.get("world_size")) or 1),
        host=_field(header, "host_name", str) or None,
        has_gpu=bool(devices),
        tensor_cores=all((_small(each.get("computeMajor")) or 7) >= 7 for each in devices),
    )


def _add(event: Any, packed: bytearray, names: dict[str, int], threads: dict[str, int]) -> bool:
    """Append the event's row, if it is of a kind that we use."""
    if event["ph"] != "X" or (kind := _KINDS.get(event["cat"].lower())) is None:
        return False
    name, args = str(event["name"])[:_LONGEST_NAME], event.get("args") or {}
    start = float(event["ts"])
    stack, backward = NONE, False
    if kind == events.OPERATOR:
        link, backward = args.get("Sequence number", NONE), bool(args.get("Fwd thread id"))
        if frames := args.get("Call stack"):
            stack = names.setdefault(str(frames), len(names))
        # Old versions have one category for both.
        if "#" in name or name.startswith(("nccl:", "gloo:")):
            kind = events.ANNOTATION
    else:
        link = args.get("correlation", NONE)
    if kind == events.PYTHON:
        name = name.partition(" object at 0x")[0]
    thread = f"GPU {event['pid']}" if kind >= events.KERNEL else str(event["tid"])
    ids = names.setdefault(name, len(names)), threads.setdefault(thread, len(threads))
    packed += _ROW.pack(start, start + float(event["dur"]), kind, backward, *ids, stack, link)
    return True


def _traces(paths: Iterable[Path]) -> list[Path]:
    return [
        each
        for each in paths
        if each.is_file()
        and not each.name.startswith(".")
        and (each.name.endswith((".trace.json", ".trace.json.gz")) or _TRACE.match(_head(each)))
    ]


def _head(path: Path) -> bytes:
    """Return the first piece of a file, or as much of it as can be unpacked."""
    head = b""
    with contextlib.suppress(*files.DAMAGE), files.unpacked(path, checked=False) as file:
        while len(head) < _HEAD_BYTES and (piece := file.read1(io.DEFAULT_BUFFER_SIZE)):
            head += piece
    return head


def _field(text: bytes, key: str, kind: type) -> Any:
    """Return the value of one of the fields around the events, or else an empty one."""
    if found := re.search(rb'"%s"\s*:\s*' % key.encode(), text):
        with contextlib.suppress(ValueError, RecursionError):
            value, _ = json.JSONDecoder().raw_decode(text[found.end() :].decode(errors="replace"))
            if isinstance(value, kind):
                return value
    return kind()


def _small(value: object) -> int | None:
    return value if isinstance(value, int) and 0 <= value <= MOST_RANKS else None


def _numbers(path: Path) -> tuple[list[int], str]:
    return [int(each) for each in re.findall(r"\d+", path.name)], path.name
