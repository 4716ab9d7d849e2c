"""What slows a job down without being one rank's fault."""

from dataclasses import dataclass, field

import numpy as np

from otel_train import schema
from otel_train.diagnose import robust, wording
from otel_train.diagnose.groups import SlowGroup
from otel_train.diagnose.timings import COMPUTE_PHASES, Floats, Ints, Timings

INPUT_BOUND_SHARE = 0.15
IMBALANCE_SHARE = 0.12
LONG_STAGE_RATIO = 1.15
GC_SHARE = 0.02
CHECKPOINT_SHARE = 0.1
THROTTLED_SHARE = 0.2
MIN_COST_S = 0.001
"""Per step. Below this, a share of a tiny step says little."""
MIN_IMBALANCE_S = 0.005
"""Ranks that share cores differ by a time slice or two in every step."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Finding:
    kind: str
    summary: str
    evidence: str
    advice: str
    seconds_per_step: float | None
    """What it costs, where that can be measured."""
    ranks: list[int] = field(default_factory=list)
    """Empty when it concerns the whole job."""


def input_bound(timings: Timings, step_s: float) -> Finding | None:
    """Find a job in which even the quicker ranks wait long for data."""
    loading = timings.seconds[schema.DATALOADING]
    if timings.columns > 1:
        loading = np.minimum(loading, _second_largest(loading)[:, None])
    means = np.nan_to_num(robust.row_means(loading))
    # Only some pipeline stages load data.
    cost = max(float(np.sort(means[rows])[len(rows) // 4]) for rows in timings.ranks.by_stage())
    if cost < max(INPUT_BOUND_SHARE * step_s, MIN_COST_S):
        return None
    return Finding(
        kind="input_bound",
        summary="The job is waiting for data.",
        evidence=f"Dataloading takes {wording.duration(cost)} a step or more on most ranks; "
        f"a typical step takes {wording.duration(step_s)}.",
        advice="Raise the DataLoader's num_workers and prefetch_factor, preprocess ahead of time, "
        "or move the data to faster storage.",
        seconds_per_step=cost,
    )


def workload_imbalance(timings: Timings, groups: list[Ints], step_s: float) -> Finding | None:
    """Find steps that each wait for a different rank. `groups` must leave out the stragglers."""
    compute: Floats = timings.total(COMPUTE_PHASES) - timings.gc_s - timings.compile_s
    if not timings.recorded(schema.WAIT_PHASES):
        compute = timings.seconds[schema.FORWARD]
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
        return None
    worst = max(costly, key=costs.__getitem__)
    lead = leads[worst]
    slowest = np.unique(np.nonzero(lead == robust.column_maxima(lead))[0])
    if len(slowest) < 2:
        return None
    evidence = (
        f"In a typical step the slowest rank computes {wording.duration(costs[worst])} longer "
        f"than its peers, and {len(slowest)} different ranks take that turn."
    )
    extra_tokens = robust.excess_over_peers(timings.tokens[groups[worst]])
    correlation = _correlation(lead, extra_tokens)
    if correlation >= 0.5:
        evidence += f" The time follows the number of tokens (correlation {correlation:.2f})."
    elif robust.mean(np.abs(extra_tokens)) == 0:
        evidence += " All process the same number of tokens."
    return Finding(
        kind="workload_imbalance",
        summary="Work is uneven: each step waits for a different rank.",
        evidence=evidence,
        advice="Give ranks equal work in each step: pack sequences, or batch by length. If their "
        "work is equal already, look for other programs competing for the machines.",
        seconds_per_step=costs[worst],
    )


def stage_imbalance(timings: Timings, healthy: Ints) -> Finding | None:
    """Find a pipeline stage that computes longer than the others, judging by the healthy rows."""
    stage_of = timings.ranks.stages[healthy]
    stages = [healthy[stage_of == stage] for stage in np.unique(stage_of)]
    if len(stages) < 2:
        return None
    compute = timings.total(COMPUTE_PHASES)
    levels = np.array([robust.median(compute[rows]) for rows in stages])
    longest = int(levels.argmax())
    others = robust.median(np.delete(levels, longest))
    if not levels[longest] >= LONG_STAGE_RATIO * others > 0:
        return None
    stage = timings.ranks.stages[stages[longest][0]]
    ranks = timings.ranks.numbers[timings.ranks.stages == stage].tolist()
    return Finding(
        kind="stage_imbalance",
        summary=f"Pipeline stage {stage} is longer than the others.",
        evidence=f"It computes {wording.duration(levels[longest])} a step on "
        f"{wording.ranks(ranks)}, {levels[longest] / others:.2f} times the other stages.",
        advice="Move layers off that stage. The first and last also carry the embedding and loss.",
        seconds_per_step=float(levels[longest] - levels.mean()),
        ranks=ranks,
    )


def slow_group(timings: Timings, group: SlowGroup) -> Finding:
    """Describe ranks that are slower together, for which no single rank is to blame."""
    ranks = timings.ranks.numbers[group.rows].tolist()
    hosts = {timings.ranks.hosts[row] for row in group.rows}
    evidence = (
        f"They work {wording.duration(group.work_s)} a step against "
        f"{wording.duration(group.others_work_s)}, with most of the difference in {group.phase}."
    )
    if len(hosts) == 1 < len(set(timings.ranks.hosts)):
        evidence += f" All are on {min(hosts)}."
    advice = "Look at what they share: a host, a kind of device, or their data."
    if not timings.ranks.layout_known:
        evidence += " The layout is unknown, so this may be a pipeline stage with more to do."
        advice = f"If they are a stage, say so with ot.set_layout(). {advice}"
    return Finding(
        kind="workload_imbalance" if timings.ranks.layout_known else "stage_imbalance",
        summary=f"{wording.sentence(wording.ranks(ranks))} are slower than the rest, as a group.",
        evidence=evidence,
        advice=advice,
        seconds_per_step=group.work_s - group.others_work_s,
        ranks=ranks,
    )


def gc_pause(timings: Timings, step_s: float) -> Finding | None:
    """Find garbage collection that holds steps up; one rank's pause stops them all."""
    pauses = np.nan_to_num(robust.column_maxima(timings.gc_s))
    # A single collection is a stall, not a pattern.
    if (pauses.sum() - pauses.max()) / timings.columns < GC_SHARE * step_s:
        return None
    ranks = timings.ranks.numbers[(timings.gc_s > 0).any(axis=1)].tolist()
    return Finding(
        kind="gc_pause",
        summary="Python's garbage collector is pausing the job.",
        evidence=f"Collections on {wording.ranks(ranks)} add {wording.duration(pauses.mean())} "
        "to the average step.",
        advice="Call gc.freeze() after set-up, or gc.disable() and collect on all ranks at the "
        "same step.",
        seconds_per_step=float(pauses.mean()),
        ranks=ranks,
    )


def gpu_throttled(timings: Timings) -> Finding | None:
    often = {
        reason: table.mean(axis=1) >= THROTTLED_SHARE for reason, table in timings.throttled.items()
    }
    reasons = sorted(reason for reason, rows in often.items() if rows.any())
    if not reasons:
        return None
    rows = np.any([often[reason] for reason in reasons], axis=0)
    ranks = timings.ranks.numbers[rows].tolist()
    hottest = np.fmax.reduce(timings.temperature_c[rows], axis=None)
    return Finding(
        kind="gpu_throttled",
        summary=f"GPU clocks are held down on {wording.ranks(ranks)}.",
        evidence=f"They were throttled ({', '.join(reasons)}) in {THROTTLED_SHARE:.0%} of the "
        "steps or more" + ("." if np.isnan(hottest) else f", at up to {hottest:.0f} C."),
        advice="Check cooling and power limits with nvidia-smi -q -d PERFORMANCE. A busy GPU at "
        "its power limit is normal; thermal and hardware throttling are not.",
        seconds_per_step=None,
        ranks=ranks,
    )


def checkpoint_stall(saves: int, blocked_s: float, steps: int, steps_s: float) -> Finding | None:
    """Find saves that block training for long, given the number and total time of the steps."""
    if saves < 2 or not steps or blocked_s < CHECKPOINT_SHARE * (steps_s + blocked_s):
        return None
    return Finding(
        kind="checkpoint_stall",
        summary="Saving checkpoints holds training up.",
        evidence=f"{wording.count(saves, 'save')} blocked it for {wording.duration(blocked_s)}, "
        f"beside {wording.duration(steps_s)} of steps.",
        advice="Save less often, to faster storage, or in the background with "
        "torch.distributed.checkpoint.async_save.",
        seconds_per_step=blocked_s / steps,
    )


def _second_largest(table: Floats) -> Floats:
    """Return what to cap each row at, so that its one longest value is not taken for a pattern."""
    return np.sort(np.nan_to_num(table), axis=1)[:, -2]


def _correlation(first: Floats, second: Floats) -> float:
    both = ~np.isnan(first + second)
    if np.count_nonzero(both) < 3 or not first[both].std() or not second[both].std():
        return 0.0
    return float(np.corrcoef(first[both], second[both])[0, 1])
