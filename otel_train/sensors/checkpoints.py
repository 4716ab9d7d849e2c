"""The size of a checkpoint on disk."""

import os
import re
from itertools import islice
from typing import Any

from otel_train import schema

_MAX_FILES = 2000
_URL_SECRETS = re.compile(r"(?<=://)[^/:]*:[^/]*@|\?.*")


def measure(name: str, attributes: dict[str, Any]) -> int | None:
    """Put the size into a span's attributes, take secrets out of its path, and return the size."""
    if "://" in (path := str(attributes[schema.CHECKPOINT_PATH])):
        attributes[schema.CHECKPOINT_PATH] = _URL_SECRETS.sub("", path)
    if name == schema.CHECKPOINT_SAVE and attributes.get(schema.CHECKPOINT_MODE) == "async":
        return None
    if attributes.get(schema.CHECKPOINT_BYTES) is None:
        attributes[schema.CHECKPOINT_BYTES] = size_of(attributes[schema.CHECKPOINT_PATH])
    return size if isinstance(size := attributes[schema.CHECKPOINT_BYTES], int) else None


def size_of(path: object, *, nested: bool = True) -> int | None:
    """The bytes in a local file or folder. Every rank asks, so a huge folder is not measured."""
    if not isinstance(path, str) or not os.path.exists(path):
        return None
    folders = islice(os.walk(path), None if nested else 1)
    files = (os.path.join(folder, name) for folder, _, names in folders for name in names)
    found = list(islice(files, _MAX_FILES + 1)) if os.path.isdir(path) else [path]
    try:
        return sum(map(os.path.getsize, found)) if len(found) <= _MAX_FILES else None
    except OSError:
        return None
