"""The check for ranks that the others wait for: in which phase, why, and at what cost."""

from collections.abc import Iterator

import numpy as np

from otel_train.base import schema
from otel_train.base.phases import STEP_PHASES
from otel_train.diagnose import robust, slower_module, wording
from otel_train.diagnose.evidence import Evidence
from otel_train.diagnose.findings import Straggler
from otel_train.diagnose.stragglers import episodes
from otel_train.diagnose.stragglers.causes import PeerComparison, causes
from otel_train.diagnose.stragglers.suspects import Suspect
from otel_train.diagnose.table.code import CodePlace, costliest
from otel_train.diagnose.table.rows import ON_HOST
from otel_train.diagnose.table.timings import COMPUTE_PHASES, Timings

AGREEMENT = 0.1
"""Two figures that differ by more than this share are both shown."""
SLIGHT_SHARE, FREE_SHARE = 0.05, 0.005
NEAR_COLUMNS = 50
"""On each side of the start or the end of an episode, to see how the steps changed there."""
_UNKNOWN_LAYOUT = (
    " We do not know the job's layout. If this rank runs another part of the model than the "
    "others, say so with ot.set_layout()."
)


def stragglers(evidence: Evidence) -> Iterator[Straggler]:
    for suspect in evidence.suspects:
        found = _describe(evidence, suspect)
        # Of many ranks, one is always a little slow for a while, and the steps do not notice.
        slight = found.excess_seconds_per_step < SLIGHT_SHARE * evidence.step_s
        if not (slight and found.seconds_per_step < FREE_SHARE * evidence.step_s):
            yield found


def _describe(evidence: Evidence, suspect: Suspect) -> Straggler:
    timings, episode = evidence.timings, suspect.episode
    comparison = PeerComparison(suspect.row, suspect.group, episode.typical)
    medians = {phase: comparison.medians(timings[phase]) for phase in suspect.phases}
    by_phase = suspect.proven_s or {name: own - peers for name, (own, peers) in medians.items()}
    phase = max(by_phase, key=by_phase.__getitem__)
    slow_columns, length = int(np.count_nonzero(episode.slow)), episode.length
    cause = next(causes(timings, comparison, phase, episode.cost_s / slow_columns))

    explain = _beyond_head_start if suspect.proven_s else _beyond_peers
    text, saving_s = explain(evidence, suspect, comparison, phase)
    others = (each.episode.slow for each in evidence.suspects if each is not suspect)
    if any(2 * np.count_nonzero(episode.slow & other) > slow_columns for other in others):
        text += " To save that much, also fix the ranks that are slow at the same time."
    if episode.intermittent:
        width = timings.steps_per_column
        of = "steps" if width == 1 else f"stretches of {width} steps"
        text = f"in {slow_columns} of {length} {of}, {text}"
        saving_s *= slow_columns / length
    return Straggler(
        rank=int(timings.ranks.numbers[suspect.row]),
        host=timings.ranks.hosts[suspect.row],
        phase=phase,
        first_step=int(timings.first_steps[episode.first]),
        last_step=int(timings.last_steps[episode.last]),
        excess_seconds_per_step=episode.excess_s,
        seconds_per_step=saving_s,
        cost_seconds=saving_s * length * timings.steps_per_column,
        # A rank that is slow in every rollout is steadily slow.
        intermittent=episode.intermittent and not episode.tail,
        cause=cause.name,
        evidence=f"{wording.sentence(text)} {cause.evidence}".strip(),
        advice=cause.advice + _UNKNOWN_LAYOUT * _may_be_a_stage(timings, phase),
        code=_code(evidence, suspect, comparison),
        module=_module(evidence, suspect, comparison, phase),
    )


def _may_be_a_stage(timings: Timings, phase: str) -> bool:
    """Ranks that exchange gradients through DDP run the same model."""
    is_known = timings.ranks.layout_known or timings.recorded((schema.GRADIENT_SYNC,))
    return phase in COMPUTE_PHASES and not is_known


def _code(evidence: Evidence, suspect: Suspect, comparison: PeerComparison) -> list[CodePlace]:
    timings, episode, numbers = evidence.timings, suspect.episode, evidence.timings.ranks.numbers
    steps = range(timings.first_steps[episode.first], timings.last_steps[episode.last] + 1)
    own = evidence.code.costs([numbers[suspect.row]], steps, suspect.phases)
    peers = evidence.code.costs(numbers[comparison.peers], steps, suspect.phases) if own else None
    return costliest(own, episode.excess_s, peers)


def _module(
    evidence: Evidence, suspect: Suspect, comparison: PeerComparison, phase: str
) -> str | None:
    timings, episode, numbers = evidence.timings, suspect.episode, evidence.timings.ranks.numbers
    steps = range(timings.first_steps[episode.first], timings.last_steps[episode.last] + 2)
    own = evidence.inspections(steps, [numbers[suspect.row]])
    peers = evidence.inspections(steps, numbers[comparison.peers].tolist()) if own else []
    own_s, peers_s = comparison.medians(timings[phase])
    return slower_module.between(peers, own, phase, own_s - peers_s)


def _beyond_peers(
    evidence: Evidence, suspect: Suspect, comparison: PeerComparison, phase: str
) -> tuple[str, float]:
    """Return the evidence, and what a fix would save in a slow step."""
    in_phase = comparison.means(evidence.timings[phase])
    in_all = comparison.means(evidence.work(suspect))
    phase_s, excess_s = in_phase[0] - in_phase[1], in_all[0] - in_all[1]
    text = f"its {phase} takes {_against(in_phase)} on its peer{'s' * (len(suspect.group) > 2)}."
    if abs(phase_s - excess_s) <= AGREEMENT * excess_s:
        excess_s = min(excess_s, phase_s)
    else:
        text = f"its own work takes {_against(in_all)}. Above all, {text}"
    saving_s = _saving_s(evidence, suspect, comparison, phase, excess_s)
    if saving_s < (1 - AGREEMENT) * excess_s:
        text += (
            f" A fix would save only {wording.duration(saving_s)} of those "
            f"{wording.duration(excess_s)}, as the steps would still wait for other work."
        )
    return text, saving_s


def _beyond_head_start(
    evidence: Evidence, suspect: Suspect, comparison: PeerComparison, phase: str
) -> tuple[str, float]:
    on_host = comparison.means(evidence.timings[ON_HOST.get(phase, phase)])
    text = (
        f"on the host, its {phase} takes {_against(on_host)}. The other ranks wait longer than "
        "that for it, but their hosts could not keep the GPUs busy either."
    )
    return text, sum((suspect.proven_s or {}).values())


def _saving_s(
    evidence: Evidence, suspect: Suspect, comparison: PeerComparison, phase: str, excess_s: float
) -> float:
    """Return how much shorter a slow step would be if the rank were like its peers.

    A step lasts as long as its slowest rank, which without this one is not the typical rank.
    """
    slow, table = comparison.slow, evidence.timings[phase]
    own = evidence.work(suspect)[suspect.row, slow]
    rivals = evidence.slowest_healthy(suspect)[slow]
    in_phase = table[suspect.row, slow] - robust.row_medians(table[comparison.peers][:, slow].T)
    mended = own - in_phase - (excess_s - robust.mean(in_phase))
    saving_s = robust.mean(np.fmax(own, rivals) - np.fmax(mended, rivals))
    return max(0.0, float(np.fmin(saving_s, excess_s * _share_seen(evidence, suspect))))


def _share_seen(evidence: Evidence, suspect: Suspect) -> float:
    """Return the share of the rank's extra work by which the steps grew, where the run shows it.

    It is below 1 when that work overlaps with communication, or leaves a core to the other ranks.
    """
    episode, timings = suspect.episode, evidence.timings
    calm = ~np.any([each.episode.slow for each in evidence.suspects], axis=0)
    edge = episode.first if episode.first >= 2 * episodes.MIN_STEPS else episode.last
    steps = timings.total(STEP_PHASES)[suspect.row]
    near = (np.abs(np.arange(timings.columns) - edge) <= NEAR_COLUMNS) & ~np.isnan(steps)
    during, without = near & episode.slow, near & calm
    if episode.intermittent or min(during.sum(), without.sum()) < 2 * episodes.MIN_STEPS:
        return 1.0
    growth_s = robust.median(steps[during]) - robust.median(steps[without])
    error_s = sum(robust.spread(steps[part]) / np.sqrt(part.sum()) for part in (during, without))
    comparison = PeerComparison(suspect.row, suspect.group, during)
    own_s, peers_s = comparison.medians(evidence.work(suspect))
    return growth_s / (own_s - peers_s) if 0 < growth_s + 2 * error_s < own_s - peers_s else 1.0


def _against(seconds: tuple[float, float]) -> str:
    return f"{wording.duration(seconds[0])}, against {wording.duration(seconds[1])}"
