"""Checks of what takes much of every step, beside the model's own work."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from otel_train.base import schema
from otel_train.base.phases import INTERRUPTIONS, WAIT_PHASES
from otel_train.diagnose import robust, wording
from otel_train.diagnose.checks import idle
from otel_train.diagnose.evidence import Evidence
from otel_train.diagnose.findings import Finding
from otel_train.diagnose.table import sparse
from otel_train.diagnose.table.code import CodePlace
from otel_train.diagnose.table.notes import Recompile
from otel_train.diagnose.table.rows import ON_HOST

OUTSIDE_SHARE = 0.3
COMMUNICATION_SHARE = 0.3
COMPILE_SHARE = 0.05
ROLLOUT_SHARE = 0.5

_OUTSIDE = (schema.OTHER, schema.BETWEEN)
_HOST_WORK = (
    "Run it less often, or move it to a background thread or the loader's workers. If it is the "
    "training itself, mark it with ot.dataloading() or ot.forward()."
)
_GPU_WORK = (
    "Make those kernels cheaper: compile the loss with torch.compile, clip and average the weights "
    "with torch's foreach functions, or update an EMA less often. If it is the training itself, "
    "mark it with ot.forward() or ot.optimizer_step()."
)
_UNKNOWN_WORK = (
    "If it is the GPU's work, such as a loss, clipping or an EMA, compile it or run it less often. "
    "If it is the host's, such as logging, run it less often, or outside the training thread."
)


def can_see_outside(evidence: Evidence) -> bool:
    """Without a forward, or with waits that have no span, that time may be anything."""
    timings = evidence.timings
    waits_known = evidence.alone or timings.recorded(WAIT_PHASES)
    computes = timings.recorded((schema.FORWARD, schema.GRAPH_REPLAY))
    return computes and waits_known and timings.visible(_OUTSIDE) == _OUTSIDE


def outside_phases(evidence: Evidence) -> Iterator[Finding]:
    timings = evidence.timings
    interrupted = timings.total(INTERRUPTIONS)
    means = robust.means_without_outlier(np.fmax(timings.total(_OUTSIDE) - interrupted, 0))
    cost_s = float(np.sort(np.nan_to_num(means))[len(means) // 4])
    if cost_s < OUTSIDE_SHARE * evidence.mean_step_s:
        return
    code = evidence.places(_OUTSIDE, cost_s)
    text, advice = f"That code takes {evidence.part_of_a_step(cost_s)}.", _HOST_WORK
    if timings.recorded(tuple(ON_HOST.values())):
        least, most = idle.idle_share(timings, _OUTSIDE)
        if most < 0.5:
            text += " It is mostly the GPU's own work, such as a loss, clipping or an EMA."
            # The samples show only the rest of the time, in which the GPU waits.
            advice, code = _GPU_WORK, []
        elif idle.mostly_copies(code):
            advice = idle.COPYING
        elif least < 0.5:
            advice = _UNKNOWN_WORK
    yield Finding(
        kind="outside_phases",
        summary="Much of each step is spent outside the model, the optimizer and the loader.",
        evidence=text,
        advice=advice,
        seconds_per_step=cost_s,
        phase=max(_OUTSIDE, key=lambda name: robust.mean(timings[name])),
        code=code,
    )


def can_see_communication(evidence: Evidence) -> bool:
    """A pipeline's stages also wait for one another's work."""
    timings = evidence.timings
    whole_job = len(timings.ranks.numbers) == evidence.world_size > 1
    return whole_job and timings.recorded(WAIT_PHASES) and not timings.ranks.stages.any()


def communication_bound(evidence: Evidence) -> Iterator[Finding]:
    """The rank that waits least in a step waits for nobody: its time is the communication's."""
    timings = evidence.timings
    cost_s = float(robust.means_without_outlier(timings.shared_wait()[None, :])[0])
    if not cost_s >= COMMUNICATION_SHARE * evidence.mean_step_s:
        return
    phase = max(WAIT_PHASES, key=lambda name: robust.mean(timings[name].min(axis=0)))
    fewer = (
        "accumulate gradients over several batches under no_sync(), or use larger batches"
        if phase == schema.GRADIENT_SYNC
        else "use larger batches, shard over fewer hosts, or join small collectives into one"
    )
    yield Finding(
        kind="communication_bound",
        summary="The job is waiting for the network.",
        evidence=f"Even the rank that waits least communicates for "
        f"{evidence.part_of_a_step(cost_s)}, mostly in {phase}.",
        advice=f"Communicate less for each sample: {fewer}. Check that the fast interconnect is "
        "in use, with NCCL_DEBUG=INFO.",
        seconds_per_step=cost_s,
        phase=phase,
        code=evidence.places((phase,), cost_s),
    )


def rollout_bound(evidence: Evidence) -> Iterator[Finding]:
    """Find rollouts that take most of the time. A faster update would then save little."""
    timings = evidence.timings
    cost_s = robust.median(robust.row_means(timings[schema.ROLLOUT][evidence.healthy_rows]))
    several = np.count_nonzero(sparse.columns_with(timings, (schema.ROLLOUT,))) > 1
    if several and cost_s >= ROLLOUT_SHARE * evidence.mean_step_s:
        yield Finding(
            kind="rollout_bound",
            summary="Most of the time goes into rollouts, not into learning from them.",
            evidence=f"On average they take {evidence.part_of_a_step(cost_s)}.",
            advice="Step several environments at once, in other processes. For a language model, "
            "generate larger batches or fewer tokens, or use an inference server such as vLLM.",
            seconds_per_step=cost_s,
            phase=schema.ROLLOUT,
            code=evidence.places((schema.ROLLOUT,), cost_s),
        )


def recompiles(evidence: Evidence) -> Iterator[Finding]:
    """Find compilation in several steps after the warm-up. In one, it is a single stall."""
    timings = evidence.timings
    compiling = np.nan_to_num(robust.column_maxima(timings[schema.COMPILE]))
    cost_s, at = float(compiling.mean()), np.flatnonzero(compiling)
    counts: Counter[Recompile] = Counter()
    for kept in evidence.code.of(timings.ranks.numbers.tolist()) if at.size else ():
        parts = (notes for notes in kept if notes.last_step >= timings.first_steps[0])
        counts |= sum((notes.recompiles for notes in parts), Counter())
    several = len(at) > 1 or (timings.steps_per_column > 1 and counts.total() > 1)
    if not several or cost_s < COMPILE_SHARE * evidence.mean_step_s:
        return
    total = wording.duration(cost_s * timings.steps)
    text = f"Compiling has taken {total} since the warm-up, to step {timings.last_steps[at[-1]]:,}."
    functions = Counter(each.place for each in counts.elements())
    for place, count in functions.most_common(1):
        guard = [each.guard for each in counts if each.place == place][-1]
        times = "once" if count == 1 else f"{count:,} times"
        text += f" {place.function} was compiled again {times}; a guard that failed: {guard}"
    yield Finding(
        kind="recompiles",
        summary="torch.compile keeps compiling.",
        evidence=text,
        advice="Keep what that guard checks the same in every step: pad batches to fixed shapes or "
        "use dynamic=True, and pass numbers that change as tensors. TORCH_LOGS=recompiles "
        "shows every guard.",
        seconds_per_step=cost_s,
        phase=schema.COMPILE,
        first_step=int(timings.first_steps[at[0]]),
        last_step=int(timings.last_steps[at[-1]]),
        code=[CodePlace(*p, cost_s * n / functions.total()) for p, n in functions.most_common(5)],
    )
