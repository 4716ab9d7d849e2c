"""Joins the files that are written or read one after the other into one checkpoint."""

import os
from collections.abc import Mapping
from typing import Any

from otel_train.base import schema
from otel_train.record.records import Record, now_ns
from otel_train.sensors.checkpoints import MAX_FILES, Size, is_ready

GAP_NS = 500_000_000
"""Between two files, beyond the time that the last took, for gathering the next one's state."""


def may_go_on(checkpoint: Record) -> bool:
    """Whether a further file would still be part of it."""
    waited_ns = now_ns() - checkpoint.end_ns
    in_time = waited_ns < GAP_NS + checkpoint.end_ns - (checkpoint.file_ns or checkpoint.start_ns)
    return in_time and 0 < len(checkpoint.paths) < MAX_FILES and checkpoint.failure is None


def belongs(checkpoint: Record, name: str, attributes: Mapping[str, Any]) -> bool:
    """Whether it is a new file, in the last one's folder, or in one above or below that."""
    path = local_path(attributes)
    if path is None or name is not checkpoint.name or path in checkpoint.paths:
        return False
    folders = [os.path.dirname(path), os.path.dirname(checkpoint.paths[-1])]
    return os.path.commonpath(folders) in folders and may_go_on(checkpoint)


def local_path(attributes: Mapping[str, Any]) -> str | None:
    path = attributes.get(schema.CHECKPOINT_PATH)
    if not isinstance(path, str) or "://" in path:
        return None
    return None if attributes.get(schema.CHECKPOINT_MODE) == "async" else os.path.abspath(path)


def note_size(checkpoint: Record, *, nested: bool = True) -> None:
    """The worker would come too late: people write to a temporary name and rename it at once."""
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
    """As the user would write it: relative, if their path was."""
    so_far = (checkpoint.attributes or {})[schema.CHECKPOINT_PATH]
    folder = os.path.commonpath([os.path.abspath(so_far), checkpoint.paths[-1]])
    return folder if os.path.isabs(so_far) else os.path.relpath(folder)
