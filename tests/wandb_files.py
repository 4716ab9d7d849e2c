"""Reads back what wandb wrote in offline mode."""

import json
import struct
from pathlib import Path

from wandb.proto.wandb_internal_pb2 import Record

_BLOCK_BYTES, _HEADER_BYTES = 32768, 7
_WHOLE, _LAST = 1, 4


class OfflineRun:
    def __init__(self, path):
        self.folder = path.parent
        records = list(_records(path.read_bytes()))
        self.rows = [_items(r.history.item) for r in records if r.HasField("history")]
        self.metrics = [r.metric for r in records if r.HasField("metric")]
        self.alerts = [r.alert for r in records if r.HasField("alert")]
        self.summaries = [_items(r.summary.update) for r in records if r.HasField("summary")]
        self.summary = {key: value for each in self.summaries for key, value in each.items()}
        self.config = {}
        for record in records:
            self.config |= _items(record.config.update)
        exits = [record.exit for record in records if record.HasField("exit")]
        self.finished = bool(exits)
        self.exit_code = exits[0].exit_code if exits else None

    def values(self, key):
        return [row[key] for row in self.having(key)]

    def axes(self, key):
        """The x-axis in each definition of the key, in order; "" is wandb's step."""
        return [metric.step_metric for metric in self.metrics if metric.name == key]

    def file(self, key):
        """The text of the table or the page that the summary has under the key."""
        return (self.folder / "files" / self.summary[key]["path"]).read_text()

    def having(self, key):
        return [row for row in self.rows if key in row]


def offline_runs(folder="."):
    paths = sorted(
        Path(folder).glob("wandb/offline-run-*/*.wandb"), key=lambda p: p.stat().st_mtime
    )
    return [OfflineRun(path) for path in paths]


def _items(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def _records(data):
    """The file is a LevelDB log: blocks of pieces, each with a checksum, a length and a kind."""
    offset, pieces = _HEADER_BYTES, b""
    while offset + _HEADER_BYTES <= len(data):
        if (room := _BLOCK_BYTES - offset % _BLOCK_BYTES) < _HEADER_BYTES:
            offset += room
            continue
        _, length, kind = struct.unpack_from("<IHB", data, offset)
        offset += _HEADER_BYTES + length
        pieces += data[offset - length : offset]
        if kind in (_WHOLE, _LAST):
            yield Record.FromString(pieces)
            pieces = b""
