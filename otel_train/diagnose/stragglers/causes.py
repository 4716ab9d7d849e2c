"""Say why a straggler is slow, from what else was recorded in its slow steps."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from otel_train.base import schema
from otel_train.base.phases import PHASES
from otel_train.diagnose import robust, wording
from otel_train.diagnose.robust import Flags, Floats, Ints
from otel_train.diagnose.table.rows import THROTTLED
from otel_train.diagnose.table.timings import COMPUTE_PHASES, Timings

HOTTER_C = 10.0
MOST_PEERS = 64
"""A sample of this many gives the same median, and keeps many stragglers cheap to explain."""

ADVICE = {
    "gc": "Call gc.freeze() after set-up, or gc.disable() and collect on all ranks at the same "
    "step.",
    "compile": "Run with TORCH_LOGS=recompiles to see what changes; pad to fixed shapes.",
    "loader": "Check that rank's data shard, its storage, and the cores its loader workers get.",
    "input": "Raise the DataLoader's num_workers and prefetch_factor, preprocess ahead of time, "
    "or move the data to faster storage.",
    "rollout": "Compare the lengths of that rank's generations or episodes with its peers'. "
    "Shuffle the prompts before sharding, and look at its environments and reward code.",
    "tokens": "Balance tokens between ranks: shuffle before sharding, or pack sequences.",
    "gpu": "Check that GPU's cooling and power limit (nvidia-smi -q -d PERFORMANCE), or swap it.",
    "unmarked": "The time is outside the known phases. Look for code that only this rank runs, "
    "such as logging, and wrap it in ot.span(name) to see it.",
    "unknown": "Move that rank to another device or host: if the slowness stays behind, it is the "
    "machine; if it follows, it is that rank's data or code.",
}


class Cause(NamedTuple):
    name: str
    evidence: str
    advice: str


class PeerComparison:
    """Compares one rank with its peers, in the columns where it was slow."""

    def __init__(self, row: int, group: Ints, slow: Flags) -> None:
        peers = group[group != row]
        self.row, self.peers, self.slow = row, peers[:: len(peers) // MOST_PEERS + 1], slow

    def means(self, table: Floats) -> tuple[float, float]:
        """Return this rank's mean and its typical peer's."""
        peers = robust.row_means(table[self.peers][:, self.slow])
        return robust.mean(table[self.row, self.slow]), robust.median(peers)

    def medians(self, table: Floats) -> tuple[float, float]:
        peers = table[self.peers][:, self.slow]
        return robust.median(table[self.row, self.slow]), robust.median(peers)


def causes(timings: Timings, slow: PeerComparison, phase: str, excess_s: float) -> Iterator[Cause]:
    """Yield the explanations that fit that excess in each slow step, the likeliest first."""
    for name, subject in ((schema.GC, "Garbage collection"), (schema.COMPILE, "Compiling")):
        own, peers = slow.means(timings[name])
        if own - peers >= excess_s / 2:
            times = f"{wording.duration(own)} of each such step, against {wording.duration(peers)}"
            yield Cause(name, f"{subject} takes {times}.", ADVICE[name])
    if phase == schema.DATALOADING:
        yield Cause("loader", "", ADVICE["loader"])

    own, peers = slow.means(timings[schema.TOKENS])
    compute_s = sum(slow.means(timings[name])[1] for name in COMPUTE_PHASES)
    # Attention grows faster than the tokens do, so they need not explain all of the excess.
    if peers > 0 and (own / peers - 1) * compute_s >= excess_s / 3:
        text = f"It processes {own:,.0f} tokens a step, against {peers:,.0f}."
        yield Cause("tokens", text, ADVICE["tokens"])

    own_c, peers_c = slow.means(timings[schema.GPU_TEMPERATURE])
    heat = "" if np.isnan(own_c - peers_c) else f" runs at {own_c:.0f} C against {peers_c:.0f} C"
    for reason, column in sorted(THROTTLED.items()):
        own, peers = slow.means(timings[column])
        if own - peers >= 0.25:
            often = f"({reason}) in {own:.0%} of those steps, against {peers:.0%}"
            text = f"Its GPU{heat and heat + ', and'} is throttled {often}."
            yield Cause("gpu_throttled", text, ADVICE["gpu"])
    if own_c - peers_c >= HOTTER_C:
        yield Cause("gpu_hot", f"Its GPU{heat}.", ADVICE["gpu"])
    if phase == schema.ROLLOUT:
        yield Cause("rollout", "", ADVICE["rollout"])
    yield Cause("unknown", "", ADVICE["unknown" if PHASES[phase].has_span else "unmarked"])
