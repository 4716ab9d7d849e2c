"""Files that are written or read one after the other are joined into one checkpoint.

open --close--> pending --anything else happens, or no file comes in time--> published
  ^                |
  +---add_file-----+
"""

import os
from collections.abc import Mapping
from typing import Any

from otel_train.base import schema
from otel_train.base.phases import PHASES
from otel_train.record.recorder import Recorder
from otel_train.record.records import Record, now_ns
from otel_train.sensors.checkpoints import MAX_FILES, Size, is_ready

NAMES = frozenset(name for name, row in PHASES.items() if row.lost_to == "checkpoints")
GAP_NS = 500_000_000
"""The next file's state may take this long to gather, beyond the time that the last file took."""


def close(recorder: Recorder, checkpoint: Record) -> None:
    recorder.close(checkpoint, publish=False)
    note_size(checkpoint)
    if checkpoint.suppressed:
        return
    if checkpoint.paths and checkpoint.failure is None:
        recorder.pending_checkpoint.append(checkpoint)
    else:
        recorder.publish(checkpoint)


def add_file(recorder: Recorder, name: str, attributes: Mapping[str, Any]) -> Record | None:
    """Open the pending checkpoint again and return it, if this is another of its files."""
    if (last := recorder.take_pending_checkpoint()) is None:
        return None
    path = local_path(attributes)
    if path is None or name is not last.name or not _belongs(path, last):
        recorder.publish(last)
        return None
    last.paths += (path,)
    last.file_ns = now_ns()
    recorder.resume(last)
    return last


def may_get_file(recorder: Recorder) -> bool:
    """Return whether it is too early to publish the pending checkpoint."""
    return recorder.holds or any(map(_may_go_on, recorder.pending_checkpoint.copy()))


def _may_go_on(checkpoint: Record) -> bool:
    waited_ns = now_ns() - checkpoint.end_ns
    in_time = waited_ns < GAP_NS + checkpoint.end_ns - (checkpoint.file_ns or checkpoint.start_ns)
    return in_time and len(checkpoint.paths) < MAX_FILES


def _belongs(path: str, checkpoint: Record) -> bool:
    """Return whether the file is new, and in the last one's folder or in one above or below."""
    folders = [os.path.dirname(path), os.path.dirname(checkpoint.paths[-1])]
    is_near = os.path.commonpath(folders) in folders
    return is_near and path not in checkpoint.paths and _may_go_on(checkpoint)


def local_path(attributes: Mapping[str, Any]) -> str | None:
    path = attributes.get(schema.CHECKPOINT_PATH)
    if not isinstance(path, str) or "://" in path:
        return None
    return None if attributes.get(schema.CHECKPOINT_MODE) == "async" else os.path.abspath(path)


def note_size(checkpoint: Record, *, nested: bool = True) -> None:
    """Measure the checkpoint now, as people write to a temporary name and rename it at once."""
    attributes, paths = checkpoint.attributes or {}, checkpoint.paths
    if not is_ready(checkpoint.name, attributes):
        return
    if len(paths) > 1:
        checkpoint.set(schema.CHECKPOINT_PATH, _shared_folder(checkpoint))
    if attributes.get(schema.CHECKPOINT_BYTES) is None:
        checkpoint.set(schema.CHECKPOINT_BYTES, Size())
    if isinstance(size := attributes[schema.CHECKPOINT_BYTES], Size):
        size.add(paths[-1] if paths else attributes[schema.CHECKPOINT_PATH], nested=nested)


def _shared_folder(checkpoint: Record) -> str:
    """Return the folder of all the files, which is relative if the user's path was."""
    so_far = (checkpoint.attributes or {})[schema.CHECKPOINT_PATH]
    folder = os.path.commonpath([os.path.abspath(so_far), checkpoint.paths[-1]])
    return folder if os.path.isabs(so_far) else os.path.relpath(folder)
