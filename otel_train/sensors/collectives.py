"""torch's flight recorder tells which collective this rank waits in, of any process group."""

import re
import sys
import time
from typing import Any, NamedTuple

import orjson

from otel_train.sensors import cuda

_PAIR = re.compile(r"(send|recv) (\d+)(?:->|<-)(\d+)")
_EQUAL_SIZES = ("all_reduce", "broadcast", "reduce")
_MOST_GROUPS = _MOST_TRANSFERS = 32
_LONGEST_ROUTINE = 512


class Operation(NamedTuple):
    group: str
    """Its backend's and its group's name, which are the same on all ranks."""
    number: int
    """Its place among the group's collectives; 0 for a send or a receive."""
    name: str
    sizes: str
    """The tensors' sizes, if all ranks must give the same."""
    ranks: tuple[int, ...]
    """The ranks that take part. In a send or a receive, the sender comes first."""


class Position(NamedTuple):
    """A position says how far a rank has come in all its groups."""

    waits_in: Operation | None
    """The oldest operation that has not ended."""
    done: dict[str, int]
    """By group, the number up to which all have ended."""
    transfers: list[Operation]
    """Its sends and receives that have not ended."""
    left_out: Operation | None = None
    """What it has always called before `waits_in`, but not this time."""
    started: bool = False
    """Whether its GPU is known to have begun `waits_in`. That needs TORCH_NCCL_ENABLE_TIMING."""

    def dumps(self) -> str:
        def packed(op: Operation | None) -> Any:
            # The ranks of a large group are evenly spaced.
            even = op and _as_range(op.ranks)
            return op and [*op[:-1], {"range": even} if even else op.ranks]

        fields = packed(self.waits_in), self.done, list(map(packed, self.transfers))
        return orjson.dumps([*fields, packed(self.left_out), self.started]).decode()

    @classmethod
    def loads(cls, text: str) -> "Position | None":
        """Return None if there is no text, or it was changed on its way."""

        def unpacked(group: Any, number: Any, name: Any, sizes: Any, ranks: Any) -> Operation:
            ranks = range(*ranks["range"])[: 1 << 20] if isinstance(ranks, dict) else ranks
            return Operation(str(group), int(number), str(name), str(sizes), (*map(int, ranks),))

        try:
            waits_in, done, transfers, left_out, *started = orjson.loads(text)
            return cls(
                unpacked(*waits_in) if waits_in else None,
                {group: int(number) for group, number in done.items()},
                [unpacked(*each) for each in transfers],
                unpacked(*left_out) if left_out else None,
                any(started),
            )
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError):
            return None


def position() -> Position | None:
    """Return None if the recorder is off or empty, or while a CUDA graph is captured.

    It holds the GIL for up to 0.1 s.
    """
    entries = _entries(only_active=False)
    return position_in(entries, _members()) if entries else None


def position_in(entries: list[dict[str, Any]], members: dict[str, list[int]]) -> Position:
    """Take one rank's entries, the oldest first, and the ranks of its groups by name."""
    pending = unfinished(entries)
    done = {_group(e): e["collective_seq_id"] for e in entries if not e.get("is_p2p")}
    for entry in (each for each in pending[::-1] if not each.get("is_p2p")):
        done[_group(entry)] = entry["collective_seq_id"] - 1
    known = [(e, op) for e in pending if (op := _operation(e, members)) is not None]
    left_out = known and _left_out(entries, known[0][0])
    return Position(
        known[0][1] if known else None,
        dict(list(done.items())[-_MOST_GROUPS:]),
        [op for _, op in known if not op.number][:_MOST_TRANSFERS],
        _operation(left_out, members) if left_out else None,
        bool(known) and known[0][0]["state"] == "started",
    )


def longest_wait() -> tuple[int, float] | None:
    """Return the start of the oldest collective that has not ended, and its age in seconds."""
    entries = unfinished(_entries(only_active=True))
    started_ns = next((each["time_created_ns"] for each in entries if not each.get("is_p2p")), None)
    return started_ns and (started_ns, max(0.0, time.time() - started_ns / 1e9))


def _entries(*, only_active: bool) -> list[dict[str, Any]]:
    # A dump queries the CUDA events of the collectives that have not ended.
    with cuda.background_queries() as allowed:
        dumps = _dumps(only_active=only_active) if allowed else []
    entries = (entry for dump in dumps for entry in orjson.loads(dump).get("entries", ()))
    return sorted(entries, key=lambda entry: entry["time_created_ns"])


def _dumps(*, only_active: bool) -> list[bytes]:
    c10d = sys.modules["torch"]._C._distributed_c10d
    dumps = []
    if hasattr(c10d, "_dump_nccl_trace_json"):
        dumps.append(c10d._dump_nccl_trace_json(True, only_active))
    if hasattr(c10d, "FlightRecorderHook"):
        # Each backend that has no recorder of its own gets one under its name.
        configs = ",".join(_world().pg_backend_config.values())
        names = {pair.rpartition(":")[2] for pair in configs.split(",")}
        names |= {"nccl2"} if "nccl" in names else set()
        dumps += [c10d._dump_fr_trace_json(True, only_active, name) for name in names]
    elif hasattr(c10d, "_dump_fr_trace_json"):
        dumps.append(c10d._dump_fr_trace_json(True, only_active))
    return dumps


def unfinished(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the entries that have not ended.

    A part of a coalesced call is never marked as ended, and nor is a send that nobody waits for.
    A later entry with its numbers or its name speaks for it.
    """
    pending, ended = [], set()
    for entry in reversed(entries):
        group, name = _group(entry), entry["profiling_name"]
        keys = {(group, entry["collective_seq_id"], entry.get("p2p_seq_id"))}
        keys |= {(group, name, None)} if _PAIR.search(name) else set()
        if entry.get("retired") or entry["state"] == "completed":
            ended |= keys
        elif ended.isdisjoint(keys):
            pending.append(entry)
    return pending[::-1]


def _operation(entry: dict[str, Any], members: dict[str, list[int]]) -> Operation | None:
    name = entry["profiling_name"].partition(":")[2].lstrip("_")
    if (ranks := members.get(entry["process_group"][0])) is None:
        return None
    if pair := _PAIR.match(name):
        ends = ranks[int(pair[2])], ranks[int(pair[3])]
        return Operation(_group(entry), 0, pair[1], "", ends if pair[1] == "send" else ends[::-1])
    if entry.get("is_p2p"):
        return None
    name = "barrier" if "barrier" in name else name
    sizes = str(entry.get("input_sizes", ""))[1:-1][:100] if name in _EQUAL_SIZES else ""
    return Operation(_group(entry), entry["collective_seq_id"], name, sizes, tuple(ranks))


def _left_out(entries: list[dict[str, Any]], waiting: dict[str, Any]) -> dict[str, Any] | None:
    """Find the last time that the calls before `waiting` were made. If one more call came between
    them and its like, return that."""
    letters: dict[tuple[str, str], str] = {}
    kinds = ((_group(each), each["profiling_name"]) for each in entries)
    text = "".join(letters.setdefault(kind, chr(len(letters))) for kind in kinds)
    now = next(at for at, each in enumerate(entries) if each is waiting)
    for length in range(min(now, _LONGEST_ROUTINE), 0, -1):
        if (found := text.rfind(text[now - length : now], 0, now - 2)) >= 0:
            usual, then = text[found + length], text[found + length + 1]
            return entries[found + length] if usual != then == text[now] else None
    return None


def _group(entry: dict[str, Any]) -> str:
    return f"{entry['profiling_name'].partition(':')[0]}/{entry['process_group'][0]}"


def _members() -> dict[str, list[int]]:
    world = _world()
    in_groups = world.pg_group_ranks.copy()
    return {
        name: sorted(in_groups[group], key=in_groups[group].get)
        for group, name in world.pg_names.copy().items()
        if group in in_groups
    }


def _world() -> Any:
    return sys.modules["torch.distributed"].distributed_c10d._world


def _as_range(ranks: tuple[int, ...]) -> tuple[int, int, int] | None:
    if len(ranks) < 3 or ranks[1] <= ranks[0]:
        return None
    even = ranks[0], ranks[-1] + 1, ranks[1] - ranks[0]
    return even if tuple(range(*even)) == ranks else None
