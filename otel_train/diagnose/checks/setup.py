"""The checks for a set-up that costs time. A setting is a finding only if the run shows that."""

import re
import statistics
from collections.abc import Iterator

import numpy as np

from otel_train.base import schema
from otel_train.base.phases import PASSES, STEP_PHASES, WORK_PHASES
from otel_train.diagnose import robust, wording
from otel_train.diagnose.checks import idle
from otel_train.diagnose.evidence import Evidence
from otel_train.diagnose.findings import Finding
from otel_train.diagnose.table.code import code_at
from otel_train.diagnose.table.rows import CAUGHT_UP
from otel_train.diagnose.table.setup import ANOMALY_DETECTION, Setup
from otel_train.diagnose.table.timings import GPU_MEMORY_RETRIES

UPDATE_SHARE, LEAST_UPDATE_S = 0.4, 0.005
PADDING_SHARE, PADDING_COST = 0.5, 0.25
DEBUG_SHARE, PRODUCTS_SHARE, ALLOCATOR_SHARE = 0.05, 0.3, 0.03
FP32_SHARE, BUSY_SHARE = 0.8, 0.7
LEAST_RETRIES = 3

_IN_THE_STEP = tuple(name for name in WORK_PHASES if name != schema.DATALOADING)
_MULTIPLIES = re.compile(r"Linear|Conv|MultiheadAttention")


def is_known(evidence: Evidence) -> bool:
    return bool(_setups(evidence))


def optimizer_heavy(evidence: Evidence) -> Iterator[Finding]:
    update_s, setup = _seconds(evidence, (schema.OPTIMIZER_STEP,)), _setups(evidence)[-1]
    if update_s < max(UPDATE_SHARE * evidence.mean_step_s, LEAST_UPDATE_S) or not setup.updated:
        return
    # The step of L-BFGS runs the model again and again.
    if setup.optimizer == "LBFGS" or schema.OPTIMIZER_STEP in evidence.timings.hidden_phases():
        return
    text = (
        f"{setup.optimizer} takes {evidence.part_of_a_step(update_s)}, to update "
        f"{setup.updated:,} numbers."
    )
    if dominates := bool(setup.largest) and setup.largest_share >= 0.25:
        text += f" {setup.largest_share:.0%} of them are in {setup.largest}."
    advice = (
        "Update less often for the same data, with a larger batch or gradient accumulation, or "
        "freeze the weights that need not learn."
    )
    saving_s = update_s / 2
    code = evidence.places((schema.OPTIMIZER_STEP,), update_s)
    if code and not code[0].calls and code[0].seconds_per_step > update_s / 2:
        # The time is in the user's own code, such as a hook on the step.
        saving_s, dominates = code[0].seconds_per_step, False
        text = f"It takes {evidence.part_of_a_step(update_s)}, mostly in code of yours."
        advice = "Make that code cheaper, or run it less often."
    elif setup.largest_is_lookup and setup.largest_share >= 0.5:
        saving_s = update_s * setup.largest_share
        advice = (
            "Every row of that embedding is updated in each step, whether the batch has used it "
            "or not. Give it sparse=True, and an optimizer of its own such as SparseAdam."
        )
    else:
        text += " A fix may save half of that time."
        advice = "Give the optimizer fused=True. " * setup.can_fuse + advice
    yield Finding(
        kind="optimizer_heavy",
        summary="The optimizer's update takes much of each step.",
        evidence=text,
        advice=advice,
        seconds_per_step=saving_s,
        phase=schema.OPTIMIZER_STEP,
        code=code,
        module=setup.largest.rpartition(".")[0] or None if dominates else None,
    )


def padding(evidence: Evidence) -> Iterator[Finding]:
    setups = [each for each in _setups(evidence) if each.padding is not None]
    if len(setups) < 2:
        return
    share = min(statistics.fmean(each.padding or 0.0 for each in setups), 1.0)
    beyond = statistics.fmean(each.beyond_longest for each in setups)
    # A GPU that waits for the host gains nothing from smaller batches.
    saving_s = share * _seconds(evidence, PASSES) * (1 - _idle_shares(evidence, PASSES)[0])
    if share < PADDING_SHARE or saving_s < PADDING_COST * evidence.mean_step_s:
        return
    advice = (
        "Pad each batch only to its longest row, in the collate function: with a tokenizer, "
        'padding="longest" instead of "max_length".'
        if beyond >= share / 2
        else "Put rows of similar length in one batch, as a sampler that groups by length does, "
        "or pack several into each row."
    )
    rest = f" {beyond:.0%} of a batch lies beyond its longest row." * (beyond >= 0.01)
    yield Finding(
        kind="padding",
        summary=f"About {share:.0%} of each batch is padding.",
        evidence=f"The model spends up to {evidence.part_of_a_step(saving_s)} on it.{rest}",
        advice=advice,
        seconds_per_step=saving_s,
        code=code_at(setups[-1].collated_at, saving_s),
    )


def debug_mode(evidence: Evidence) -> Iterator[Finding]:
    """Each aid slows the host, which on a GPU costs only while the GPU waits."""
    setups = _setups(evidence)
    if not (aids := setups[-1].debug) or 2 * sum(each.debug == aids for each in setups) < len(
        setups
    ):
        return
    stacks_s = statistics.median(each.anomaly_s for each in setups if each.debug == aids)
    cost_s = min(stacks_s, 0.9 * _seconds(evidence, (schema.FORWARD, schema.OTHER)))
    text = (
        f"It saves a stack for each operator, which takes about {evidence.part_of_a_step(cost_s)}. "
        "It also checks every gradient for NaN."
    )
    if _on_gpu(evidence):
        busy_s = _seconds(evidence, _IN_THE_STEP)
        least_s, most_s = (share * busy_s for share in _idle_shares(evidence, _IN_THE_STEP))
        if least_s > (cost_s := min(cost_s, most_s)):
            cost_s = least_s
        text = f"The GPU waits for the host for about {evidence.part_of_a_step(cost_s)}."
    elif ANOMALY_DETECTION in aids:
        aids = ANOMALY_DETECTION
    if cost_s < DEBUG_SHARE * evidence.mean_step_s:
        return
    advice = [
        "Remove set_detect_anomaly(True) or detect_anomaly(), or a trainer's detect_anomaly=True."
        if aid == ANOMALY_DETECTION
        else f"Run without {aid}."
        for aid in aids.split(", ")
    ]
    yield Finding(
        kind="debug_mode",
        summary=f"A debugging aid is left on: {aids}.",
        evidence=text,
        advice=" ".join(advice),
        seconds_per_step=cost_s,
        code=code_at(setups[-1].anomaly_at, cost_s),
    )


def full_precision(evidence: Evidence) -> Iterator[Finding]:
    setup = _setups(evidence)[-1]
    if setup.fp32_share < FP32_SHARE or setup.autocast or setup.dtype != "float32":
        return
    layers = [each for each in evidence.modules.modules if _MULTIPLIES.search(each.kind)]
    products_s = sum(each.seconds for each in layers)
    is_busy = 1 - _idle_shares(evidence, PASSES)[1] >= BUSY_SHARE
    if not is_busy or products_s < PRODUCTS_SHARE * evidence.mean_step_s:
        return
    yield Finding(
        kind="full_precision",
        summary="The GPU multiplies in fp32, with neither TF32 nor autocast.",
        evidence=f"It is busy, and its linear and convolution layers take "
        f"{evidence.part_of_a_step(products_s)}. Tensor cores should save half of that or more.",
        advice='Call torch.set_float32_matmul_precision("high"), or run forward under '
        'torch.autocast("cuda", torch.bfloat16). A GPU older than the A100 needs float16 and a '
        "GradScaler instead. Each of these rounds more, so compare the loss.",
        seconds_per_step=products_s / 2,
    )


def memory_pressure(evidence: Evidence) -> Iterator[Finding]:
    found = [*_emptied_cache(evidence), *_retries(evidence)]
    costly = [
        e for e in found if (e.seconds_per_step or 0) >= ALLOCATOR_SHARE * evidence.mean_step_s
    ]
    yield from sorted(costly, key=lambda each: -(each.seconds_per_step or 0))[:1]


def _emptied_cache(evidence: Evidence) -> Iterator[Finding]:
    setups = _setups(evidence)
    if len(setups) < 2 or not setups[-1].emptying_s:
        return
    seconds = statistics.median_low(each.emptying_s for each in setups)
    yield Finding(
        kind="memory_pressure",
        summary="The GPU's cache is emptied in every step.",
        evidence=f"The GPU stands still for {evidence.part_of_a_step(seconds)} in empty_cache(), "
        "and the next step must allocate that memory again.",
        advice="Remove the call. It frees no tensor, and torch empties the cache by itself before "
        "it runs out of memory.",
        seconds_per_step=seconds,
        code=code_at(setups[-1].emptied_at, seconds),
    )


def _retries(evidence: Evidence) -> Iterator[Finding]:
    """Compare the steps with a retry and those without. If all have one, the GPU must idle."""
    timings = evidence.timings
    new = np.diff(timings[GPU_MEMORY_RETRIES], axis=1)
    retried = (new > 0).any(axis=0)
    if np.count_nonzero(retried) < LEAST_RETRIES:
        return
    steps_s = np.fmax.reduce(timings.total(STEP_PHASES), axis=0)[1:]
    if np.count_nonzero(~retried) >= LEAST_RETRIES:
        longer_s = robust.median(steps_s[retried]) - robust.median(steps_s[~retried])
        seconds = longer_s * float(retried.mean())
        text = f"The steps with a retry take {wording.duration(longer_s)} longer than the others."
    else:
        seconds = _idle_shares(evidence, _IN_THE_STEP)[0] * _seconds(evidence, _IN_THE_STEP)
        text = f"The GPU stands still for {evidence.part_of_a_step(seconds)}."
    counts = np.nansum(np.fmax(new, 0), axis=1)
    times = wording.count(round(counts.max()), "time")
    ranks = timings.ranks.numbers[counts > 0].tolist()
    yield Finding(
        kind="memory_pressure",
        summary=f"The GPU's memory is so full that its allocator retries{evidence.on(ranks)}.",
        evidence=f"It has emptied its cache to find room {times} "
        f"in {timings.steps:,} steps. {text}",
        advice="Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True. If it still retries, use a "
        "smaller batch with accumulation, or activation checkpointing.",
        seconds_per_step=seconds,
        ranks=ranks if len(ranks) < len(counts) else [],
    )


def _setups(evidence: Evidence) -> list[Setup]:
    """Return those of the stretch, or else each rank's latest, with the newest last."""
    ranks = evidence.setups.values()
    within = [each for setups in ranks for each in setups if each.step in evidence.stretch]
    return sorted(within or [setups[-1] for setups in ranks], key=lambda each: each.step)


def _seconds(evidence: Evidence, phases: tuple[str, ...]) -> float:
    return robust.mean(evidence.timings.total(phases)[evidence.healthy_rows])


def _on_gpu(evidence: Evidence) -> bool:
    return any(name in evidence.timings.tables for name in CAUGHT_UP.values())


def _idle_shares(evidence: Evidence, phases: tuple[str, ...]) -> tuple[float, float]:
    """Return the least and the most of these phases in which a GPU ran no kernel."""
    if not _on_gpu(evidence) or not _seconds(evidence, phases):
        return 0.0, 0.0
    least, most = idle.idle_share(evidence.timings.of_rows(evidence.healthy_rows), phases)
    return min(max(least, 0.0), 1.0), min(max(most, 0.0), 1.0)
