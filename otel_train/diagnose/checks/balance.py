"""Checks of work that is spread unevenly, without being one rank's fault."""

from collections.abc import Iterator

import numpy as np

from otel_train.base import schema
from otel_train.diagnose import robust, wording
from otel_train.diagnose.evidence import Evidence
from otel_train.diagnose.findings import Finding
from otel_train.diagnose.robust import Floats
from otel_train.diagnose.stragglers.groups import SlowGroup
from otel_train.diagnose.table.rows import CAUGHT_UP
from otel_train.diagnose.table.spells import is_cpu_training
from otel_train.diagnose.table.timings import COMPUTE_PHASES, Timings

IMBALANCE_SHARE = 0.12
CPU_IMBALANCE_SHARE = 0.3
"""In training on CPUs, the cores' changing speed alone gives nearly this much."""
MIN_IMBALANCE_S = 0.005
"""Ranks that share cores differ by a time slice or two in every step."""
HOSTS_SHARE = 2 / 3
LONG_STAGE_RATIO = 1.15


def workload_imbalance(evidence: Evidence) -> Iterator[Finding]:
    """Find steps that each wait for a different rank, and slow groups in a known layout."""
    timings, groups, step_s = evidence.single_steps, evidence.healthy, evidence.step_s
    if timings.ranks.layout_known:
        yield from (_slow_group(evidence.timings, group) for group in evidence.slow_groups)
    phases = tuple(name for name in timings.trusted_phases() if name in COMPUTE_PHASES)
    compute: Floats = timings.total(phases)
    if schema.BACKWARD in phases:
        compute = compute - timings[schema.GC] - timings[schema.COMPILE]
    leads = {
        index: robust.excess_over_peers(compute[rows])
        for index, rows in enumerate(groups)
        if len(rows) > 1
    }
    costs = {index: robust.median(robust.column_maxima(lead)) for index, lead in leads.items()}
    costly = [
        index for index in costs if costs[index] >= max(IMBALANCE_SHARE * step_s, MIN_IMBALANCE_S)
    ]
    if not costly:
        return
    worst = max(costly, key=costs.__getitem__)
    lead = leads[worst]
    slowest = np.unique(np.nonzero(lead == robust.column_maxima(lead))[0])
    # A lead in which the GPU waited for its host is `gpu_idle`'s, and may be only a late start.
    caught_up = timings.total(tuple(CAUGHT_UP[name] for name in phases))[groups[worst]]
    hosts_s = robust.median(robust.excess_over_peers(caught_up)[lead == robust.column_maxima(lead)])
    if len(slowest) < 2 or hosts_s > HOSTS_SHARE * costs[worst]:
        return
    text = (
        f"In a typical step the slowest rank computes {wording.duration(costs[worst])} longer "
        f"than its peers, and {len(slowest)} different ranks take that turn."
    )
    extra_tokens = robust.excess_over_peers(timings[schema.TOKENS][groups[worst]])
    correlation = _correlation(lead, extra_tokens)
    by_chance = costs[worst] < CPU_IMBALANCE_SHARE * step_s and is_cpu_training(timings)
    if by_chance and correlation < 0.5:
        return
    if correlation >= 0.5:
        text += f" The time follows the number of tokens (correlation {correlation:.2f})."
    elif robust.mean(np.abs(extra_tokens)) == 0:
        text += " All process the same number of tokens."
    yield Finding(
        kind="workload_imbalance",
        summary="Work is uneven: each step waits for a different rank.",
        evidence=text,
        advice="Give ranks equal work in each step: pack sequences, or batch by length. If their "
        "work is equal already, look for other programs competing for the machines.",
        seconds_per_step=costs[worst],
    )


def stage_imbalance(evidence: Evidence) -> Iterator[Finding]:
    """Find a pipeline stage that computes longer than the others, or a group that may be one."""
    timings, healthy = evidence.timings, np.concatenate(evidence.healthy)
    if not timings.ranks.layout_known:
        yield from (_slow_group(timings, group) for group in evidence.slow_groups)
    stage_of = timings.ranks.stages[healthy]
    stages = [healthy[stage_of == stage] for stage in np.unique(stage_of)]
    if len(stages) < 2:
        return
    compute = timings.total(timings.visible(COMPUTE_PHASES))
    levels = np.array([robust.median(compute[rows]) for rows in stages])
    longest = int(levels.argmax())
    others = robust.median(np.delete(levels, longest))
    if not levels[longest] >= LONG_STAGE_RATIO * others > 0:
        return
    stage = timings.ranks.stages[stages[longest][0]]
    ranks = timings.ranks.numbers[timings.ranks.stages == stage].tolist()
    yield Finding(
        kind="stage_imbalance",
        summary=f"Pipeline stage {stage} is longer than the others.",
        evidence=f"It computes {wording.duration(levels[longest])} a step on "
        f"{wording.ranks(ranks)}, {levels[longest] / others:.2f} times the other stages.",
        advice="Move layers off that stage. The first and last also carry the embedding and loss.",
        seconds_per_step=float(levels[longest] - levels.mean()),
        ranks=ranks,
    )


def _slow_group(timings: Timings, group: SlowGroup) -> Finding:
    """Describe ranks that are slower together, for which no single rank is to blame."""
    ranks = timings.ranks.numbers[group.rows].tolist()
    hosts = {timings.ranks.hosts[row] for row in group.rows}
    text = (
        f"They work {wording.duration(group.work_s)} a step against "
        f"{wording.duration(group.others_work_s)}, with most of the difference in {group.phase}."
    )
    if len(hosts) == 1 < len(set(timings.ranks.hosts)):
        text += f" All are on {min(hosts)}."
    advice = "Look at what they share: a host, a kind of device, or their data."
    if not timings.ranks.layout_known:
        text += " The layout is unknown, so this may be a pipeline stage with more to do."
        advice = f"If they are a stage, say so with ot.set_layout(). {advice}"
    return Finding(
        kind="workload_imbalance" if timings.ranks.layout_known else "stage_imbalance",
        summary=f"{wording.sentence(wording.ranks(ranks))} are slower than the rest, as a group.",
        evidence=text,
        advice=advice,
        seconds_per_step=group.work_s - group.others_work_s,
        ranks=ranks,
    )


def _correlation(first: Floats, second: Floats) -> float:
    both = ~np.isnan(first + second)
    if np.count_nonzero(both) < 3 or not first[both].std() or not second[both].std():
        return 0.0
    return float(np.corrcoef(first[both], second[both])[0, 1])
