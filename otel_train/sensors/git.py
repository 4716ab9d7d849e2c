"""Reads a repository's commit and its uncommitted changes from its files.

The user's program would hear of git as our child process, and to import dulwich would cost each
rank 0.2 s of CPU. The index is described in git's `gitformat-index`.
"""

import contextlib
import hashlib
import os
import re
import stat
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

NO_CHANGES = "none"
_MOST_NAMES, _MOST_BYTES = 3, 1 << 20
_ENTRY = struct.Struct(">8xII8xI8xI20sH")
_EXTENDED, _SKIP_WORKTREE = 0x4000, 0x4000


class _Entry(NamedTuple):
    path: bytes
    blob: bytes
    mtime_ns: int
    size: int
    checked_out: bool
    """It is a plain file, and no sparse checkout leaves it out."""


def commit(folder: Path) -> str | None:
    with contextlib.suppress(OSError, StopIteration, ValueError):
        git = _find(folder)[1]
        head = _text(git / "HEAD")
        if head.startswith("ref: "):
            shared = git / _text(git / "commondir") if (git / "commondir").exists() else git
            head = _target(shared, head.removeprefix("ref: "))
        return head if re.fullmatch("[0-9a-f]{40,64}", head) else None
    return None


def changes(folder: Path, within_s: float) -> str | None:
    """Name the tracked files that were changed, with a digest that tells two such trees apart.

    Return None if that takes too long, or the index has a rare format.
    """
    until_s = time.monotonic() + within_s
    with contextlib.suppress(OSError, StopIteration, ValueError, struct.error):
        root, git = _find(folder)
        index, digest, names = (git / "index").read_bytes(), hashlib.sha256(), []
        end = 12
        for entry, end in _entries(index):  # noqa: B007
            if time.monotonic() > until_s:
                return None
            blob = _blob(root, entry) if entry.checked_out else entry.blob
            digest.update(entry.path + blob)
            names += [os.fsdecode(entry.path)] * (blob != entry.blob)
        # Staging a change marks the cached tree, which follows the entries, as invalid.
        if (tree := re.search(rb"TREE....\0(-?)\d", index[end:], re.S)) is None:
            return None
        more = [f"{len(names) - _MOST_NAMES:,} more"] * (len(names) > _MOST_NAMES)
        words = names[:_MOST_NAMES] + more + ["staged files"] * bool(tree[1])
        return f"{', '.join(words)} ({digest.hexdigest()[:8]})" if words else NO_CHANGES
    return None


def _entries(index: bytes) -> Iterator[tuple[_Entry, int]]:
    """Yield each entry, and where it ends."""
    signature, version, count = struct.unpack_from(">4sII", index)
    if signature != b"DIRC" or version not in (2, 3):
        raise ValueError("another format")
    at = 12
    for _ in range(count):
        seconds, ns, mode, size, blob, flags = _ENTRY.unpack_from(index, at)
        start = at + _ENTRY.size + (2 if flags & _EXTENDED else 0)
        skipped = int.from_bytes(index[at + _ENTRY.size : start], "big") & _SKIP_WORKTREE
        path = index[start : index.index(b"\0", start)]
        if not path or len(path) != flags & 0xFFF:
            raise ValueError("a split index, or longer hashes")
        at += (start - at + len(path) + 8) // 8 * 8
        yield _Entry(path, blob, seconds * 10**9 + ns, size, stat.S_ISREG(mode) and not skipped), at


def _blob(root: Path, entry: _Entry) -> bytes:
    """Return what stands for a file's content now. A large file is judged by its size."""
    path = root / os.fsdecode(entry.path)
    try:
        now = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return b"deleted"
    same_size = now.st_size % 2**32 == entry.size
    if same_size and now.st_mtime_ns == entry.mtime_ns:
        return entry.blob
    if now.st_size > _MOST_BYTES or not stat.S_ISREG(now.st_mode):
        return entry.blob if same_size else b"%d" % now.st_size
    content = path.read_bytes()
    return hashlib.sha1(b"blob %d\0%s" % (len(content), content), usedforsecurity=False).digest()


def _find(folder: Path) -> tuple[Path, Path]:
    """Return the top of the working tree, and git's own folder."""
    git = next(found for each in (folder, *folder.parents) if (found := each / ".git").exists())
    return git.parent, git.parent / _text(git).removeprefix("gitdir: ") if git.is_file() else git


def _target(git: Path, branch: str) -> str:
    if (git / branch).exists():
        return _text(git / branch)
    packed = (line.partition(" ") for line in _text(git / "packed-refs").splitlines())
    return next(commit for commit, _, name in packed if name == branch)


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8").strip()
