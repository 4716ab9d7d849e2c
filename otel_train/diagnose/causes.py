"""Say why a straggler is slow, from what else was recorded in its slow steps."""

from dataclasses import dataclass

import numpy as np

from otel_train import schema
from otel_train.diagnose import robust, wording
from otel_train.diagnose.rows import THROTTLED
from otel_train.diagnose.timings import COMPUTE_PHASES, Flags, Floats, Ints, Timings

HOTTER_C = 10.0
MOST_PEERS = 64
"""A sample of this many gives the same median, and keeps many stragglers cheap to explain."""
GC_ADVICE = (
    "Call gc.freeze() after set-up, or gc.disable() and collect on all ranks at the same step."
)
_INTERRUPTIONS = {
    schema.GC: ("Garbage collection", GC_ADVICE),
    schema.COMPILE: (
        "Compiling",
        "Run with TORCH_LOGS=recompiles to see what changes; pad to fixed shapes.",
    ),
}


@dataclass(frozen=True, kw_only=True, slots=True)
class Cause:
    name: str
    evidence: str
    advice: str


@dataclass(frozen=True, kw_only=True, slots=True)
class PeerComparison:
    """One rank against its peers, in the columns where it was slow."""

    row: int
    peers: Ints
    slow: Flags

    @classmethod
    def of(cls, row: int, group: Ints, slow: Flags) -> "PeerComparison":
        peers = group[group != row]
        return cls(row=row, peers=peers[:: len(peers) // MOST_PEERS + 1], slow=slow)

    def means(self, table: Floats) -> tuple[float, float]:
        """Return this rank's mean and its typical peer's."""
        peers = robust.row_means(table[self.peers][:, self.slow])
        return robust.mean(table[self.row, self.slow]), robust.median(peers)

    def medians(self, table: Floats) -> tuple[float, float]:
        peers = table[self.peers][:, self.slow]
        return robust.median(table[self.row, self.slow]), robust.median(peers)


def likely_cause(
    timings: Timings, comparison: PeerComparison, phase: str, excess_s: float
) -> Cause:
    """Return the first explanation that fits an excess of that much in each slow step."""
    cause = _interruption(timings, comparison, excess_s)
    if cause is None and phase != schema.DATALOADING:
        cause = _tokens(timings, comparison, excess_s) or _gpu(timings, comparison)
    return cause or _by_phase(phase)


def _interruption(timings: Timings, comparison: PeerComparison, excess_s: float) -> Cause | None:
    for name, (subject, advice) in _INTERRUPTIONS.items():
        own, peers = comparison.means(timings[name])
        if own - peers >= excess_s / 2:
            evidence = (
                f"{subject} takes {wording.duration(own)} of each such step, "
                f"against {wording.duration(peers)}."
            )
            return Cause(name=name, evidence=evidence, advice=advice)
    return None


def _tokens(timings: Timings, comparison: PeerComparison, excess_s: float) -> Cause | None:
    own, peers = comparison.means(timings[schema.TOKENS])
    if not peers > 0:
        return None
    compute_s = sum(comparison.means(timings[phase])[1] for phase in COMPUTE_PHASES)
    # Attention grows faster than the tokens do, so they need not explain all of the excess.
    if not (own / peers - 1) * compute_s >= excess_s / 3:
        return None
    return Cause(
        name="tokens",
        evidence=f"It processes {own:,.0f} tokens a step, against {peers:,.0f}.",
        advice="Balance tokens between ranks: shuffle before sharding, or pack sequences.",
    )


def _gpu(timings: Timings, comparison: PeerComparison) -> Cause | None:
    own_c, peers_c = comparison.means(timings[schema.GPU_TEMPERATURE])
    heat = "" if np.isnan(own_c - peers_c) else f" runs at {own_c:.0f} C against {peers_c:.0f} C"
    advice = "Check that GPU's cooling and power limit (nvidia-smi -q -d PERFORMANCE), or swap it."
    for reason, column in sorted(THROTTLED.items()):
        own, peers = comparison.means(timings[column])
        if own - peers >= 0.25:
            return Cause(
                name="gpu_throttled",
                evidence=f"Its GPU{heat and heat + ', and'} is throttled ({reason}) in {own:.0%} "
                f"of those steps, against {peers:.0%}.",
                advice=advice,
            )
    if own_c - peers_c >= HOTTER_C:
        return Cause(name="gpu_hot", evidence=f"Its GPU{heat}.", advice=advice)
    return None


def _by_phase(phase: str) -> Cause:
    if phase == schema.DATALOADING:
        advice = "Check that rank's data shard, its storage, and the cores its loader workers get."
        return Cause(name="loader", evidence="", advice=advice)
    if phase in (schema.OTHER, schema.BETWEEN):
        advice = (
            "The time is outside the known phases. Look for code that only this rank runs, "
            "such as logging, and wrap it in ot.span(name) to see it."
        )
    else:
        advice = (
            "Move that rank to another device or host: if the slowness stays behind, it is the "
            "machine; if it follows, it is that rank's data or code."
        )
    return Cause(name="unknown", evidence="", advice=advice)
