"""Reads the dumps of torch's flight recorder, as pickle or JSON. No class is ever unpickled."""

import contextlib
import io
import pickle
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import orjson
import psutil

from otel_train.sensors import collectives
from otel_train.sensors.collectives import Position
from otel_train.sensors.places import Place, is_users_file
from otel_train.store.journal.limits import Unreadable
from otel_train.store.reader.collect import MOST_RANKS

MOST_BYTES = 128 << 20
"""A dump of the default 2,000 entries has a few MB."""
_MOST_MEMORY_BYTES = 2 << 30
_LONGEST_NAME = 200
_RANK = re.compile(r"(\d+)\D*$")
_KEYS = re.compile(rb'(?s)\x80.*(pg_config|entries)|\s*\{.*"(pg_config|entries)"\s*:')


@dataclass(frozen=True, slots=True)
class Dump:
    position: Position
    place: Place | None
    """The user's line that called the collective that it waits in, or else its last."""
    world_size: int
    last_ended: dict[str, int]
    """By group, the number of the last collective, send or receive that has ended."""
    with_transfers: set[str]
    """The groups in which it is known to have sent or received."""


def find_dumps(paths: Sequence[Path], notes: list[str]) -> dict[int, Path]:
    """Return each rank's file. Dumps have one name, but for its numbers; the last is the rank."""
    alike: dict[str, list[Path]] = defaultdict(list)
    for path in paths:
        for file in sorted(path.iterdir()) if path.is_dir() else [path]:
            if _rank(file) < MOST_RANKS and file.is_file():
                alike[re.sub(r"\d+", "<rank>", file.name)].append(file)
    newest = {
        name: max(each.stat().st_mtime for each in files)
        for name, files in alike.items()
        if any(map(_is_dump, files))
    }
    if not newest:
        return {}
    chosen = max(newest, key=lambda name: (len(alike[name]), newest[name]))
    notes += [f"Left out the dumps named {name}." for name in newest if name != chosen]
    found: dict[int, Path] = {}
    for file in sorted(alike[chosen], key=lambda file: -file.stat().st_mtime):
        if found.setdefault(_rank(file), file) != file:
            notes.append(f"Left out {file}, as rank {_rank(file)} has a newer dump.")
    return dict(sorted(found.items()))


def read_dump(path: Path, rank: int) -> Dump:
    """Raises Unreadable, whose message says what is wrong with the file."""
    try:
        if path.stat().st_size > MOST_BYTES:
            raise Unreadable(f"it has more than {MOST_BYTES >> 20} MiB")
        data = path.read_bytes()
        with _limited_memory():
            content = orjson.loads(data) if data.lstrip()[:1] == b"{" else _Plain(data).load()
            return _dump(content, rank)
    except Unreadable:
        raise
    except OSError as error:
        raise Unreadable(error.strerror or "it cannot be opened") from None
    except Exception:
        # A damaged pickle can raise nearly any kind of error.
        raise Unreadable("it is damaged") from None


def positions(dumps: dict[int, Dump]) -> dict[int, Position]:
    """Return each rank's position, also in the groups of which its dump has no entry. Their status
    counts collectives only if nobody sends or receives in them."""
    mixed = set().union(*(each.with_transfers for each in dumps.values()))
    found = {}
    for rank, dump in dumps.items():
        done = {group: number for group, number in dump.last_ended.items() if group not in mixed}
        found[rank] = dump.position._replace(done=done | dump.position.done)
    return found


class _Plain(pickle.Unpickler):
    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data))

    def find_class(self, module: str, name: str) -> NoReturn:
        raise Unreadable("it holds a class or a function, which we never unpickle")


@contextlib.contextmanager
def _limited_memory() -> Iterator[None]:
    """One wrong byte in a pickle can ask for many GB. That must be an error, and not our end."""
    import resource

    before = resource.getrlimit(resource.RLIMIT_AS)
    limit = psutil.Process().memory_info().vms + _MOST_MEMORY_BYTES
    if before[0] == resource.RLIM_INFINITY or limit < before[0]:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_AS, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def _rank(file: Path) -> int:
    found = _RANK.search(file.name)
    return int(found[1]) if found else MOST_RANKS


def _is_dump(file: Path) -> bool:
    with contextlib.suppress(OSError), file.open("rb") as stream:
        # A trace of torch.profiler lists its process groups too.
        return _KEYS.match(head := stream.read(4096)) is not None and b'"schemaVersion"' not in head
    return False


def _dump(content: dict[str, Any], rank: int) -> Dump:
    members = {
        _name(name): [range(MOST_RANKS)[each] for each in orjson.loads(group["ranks"])]
        for name, group in content.get("pg_config", {}).items()
    }
    members = {name: ranks for name, ranks in members.items() if ranks}
    entries = list(map(_entry, content.get("entries", ())))
    if not entries and not content.get("pg_status"):
        raise Unreadable("it has no entries, as when the flight recorder is off")
    position, pending = collectives.position_in(entries, members), collectives.unfinished(entries)
    if pending and position.waits_in is None:
        raise Unreadable("it does not say which ranks its groups have")
    if position.waits_in is not None and rank not in position.waits_in.ranks:
        raise Unreadable(f"it is not of rank {rank}, as its name says")
    last_ended = _last_ended(content.get("pg_status", {}), entries, members, rank)
    with_transfers = {f"nccl/{each['process_group'][0]}" for each in entries if each["p2p_seq_id"]}
    place = next((_place(each["frames"]) for each in pending[:1] or entries[-1:]), None)
    world_size = max((max(ranks) + 1 for ranks in members.values()), default=0)
    return Dump(position, place, world_size, last_ended, with_transfers)


def _entry(given: dict[str, Any]) -> dict[str, Any]:
    """Copy what we use, with the types that we expect."""
    name, sizes = _name(given["profiling_name"]), given.get("input_sizes") or ()
    return {
        "profiling_name": name,
        "process_group": [_name(given["process_group"][0])],
        "pg_id": int(given.get("pg_id", -1)),
        "collective_seq_id": _count(given["collective_seq_id"]),
        "p2p_seq_id": _count(given.get("p2p_seq_id", 0)),
        "is_p2p": bool(given.get("is_p2p")),
        "input_sizes": [[*map(int, each[:8])] for each in sizes[:8]],
        "state": _name(given["state"]),
        # NCCL also retires a collective that has timed out.
        "retired": bool(given.get("retired")) and not name.startswith("nccl:"),
        "frames": given.get("frames") or (),
    }


def _last_ended(
    status: dict[str, Any], entries: list[dict[str, Any]], members: dict[str, list[int]], rank: int
) -> dict[str, int]:
    """Return how far the rank is in NCCL's groups, for a dump of only the unfinished entries.

    The status knows a group by the order in which this rank has made it. Names count up likewise.
    """
    names = [name for name, ranks in members.items() if rank in ranks]
    if len(names) != len(status) or not all(map(str.isdecimal, names)):
        return {}
    ids = dict(zip(sorted(names, key=int), sorted(status, key=int), strict=True))
    if any(int(ids.get(each["process_group"][0], -1)) != each["pg_id"] for each in entries):
        return {}
    last = {name: int(status[id_]["last_completed_collective"]) for name, id_ in ids.items()}
    return {f"nccl/{name}": _count(n) for name, n in last.items() if n > 0}


def _place(frames: Sequence[dict[str, Any]]) -> Place | None:
    """Take frames of another machine, the innermost first."""
    callee = None
    for frame in frames:
        file, function = _name(frame["filename"], 1000), _name(frame["name"])
        if is_users_file(file) and not re.search(r"/torch/|/lib/python3", file):
            return Place(file, _count(frame["line"]), function, callee)
        callee = callee if function == "wrapper" else function
    return None


def _name(value: str, longest: int = _LONGEST_NAME) -> str:
    return value[:longest].encode(errors="replace").decode()


def _count(value: int) -> int:
    return range(2**62)[value]
