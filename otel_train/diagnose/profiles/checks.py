"""The checks on profiles. Each finds a kind that a run's steps can show too."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from otel_train.base import schema
from otel_train.diagnose import wording
from otel_train.diagnose.diagnosis import Diagnosis
from otel_train.diagnose.findings import STRAGGLER, Finding, Found
from otel_train.diagnose.profiles import ranks
from otel_train.diagnose.profiles.profile import Profile
from otel_train.diagnose.table.code import MOST_PLACES, CodePlace

LOADER_SHARE, COMMUNICATION_SHARE = 0.1, 0.2
IDLE_SHARE = 0.25
"""This is high, because the profiler slows the host."""
BUSY_SHARE, FP32_SHARE, REDUCED_SHARE = 0.5, 0.25, 0.2
TINY_KERNEL_S = 50e-6
HIDDEN_SHARE = 0.05
IDLE_CAUSES = {
    "loader": "the host waits for the DataLoader",
    "syncs": "the host catches up after a sync",
    "launches": "short gaps between kernels",
    "host": "long gaps while the host is busy",
    "queued": "long gaps though work is queued",
}
_IDLE_ADVICE = {
    "syncs": "Keep values on the GPU and read them every few steps. Copy batches from pinned "
    "memory, with non_blocking=True.",
    "launches": "Launch fewer and larger kernels: use a larger batch, torch.compile, CUDA graphs "
    "or a fused optimizer. The profiler slows the host, so the real share is smaller.",
    "host": "Move that work out of the step, or do it while the GPU has work queued.",
    "queued": "The host is not the cause. A stream waits for another, other programs use the GPU, "
    "or the trace lacks kernels, as it can in a CUDA graph. Check in Nsight Systems.",
}


def diagnose_profiles(profiles: Sequence[Profile]) -> Diagnosis:
    """Take the profiles of some ranks of one job. A finding has the figures of its worst rank."""
    found: list[Found] = [*ranks.stragglers(profiles)]
    on_gpu = [each for each in profiles if each.gpu]
    # Without the GPU's events, the host's waits may all be hidden behind the GPU's work.
    timed = [each for each in profiles if not each.gpu_unrecorded]
    # The rank that waits least shows the exchange itself. The others also wait for that rank.
    exchanging = sorted((each for each in timed if each.collectives), key=lambda p: p.waiting_s)
    checks: dict[str, tuple[Callable[[Profile], Finding | None], list[Profile]]] = {
        "input_bound": (_input_bound, [each for each in timed if each.loader_s]),
        "gpu_idle": (_gpu_idle, on_gpu),
        "communication_bound": (lambda p: _communication_bound(p, len(profiles)), exchanging[:1]),
        "full_precision": (_full_precision, on_gpu),
    }
    totals_s = {each.rank: max(each.seconds, 1e-9) for each in profiles}
    for check, judged in checks.values():
        own = {each.rank: finding for each in judged if (finding := check(each))}
        if own:
            rank = max(own, key=lambda rank: (own[rank].cost_seconds or 0.0) / totals_s[rank])
            found.append(_of_ranks(own[rank], rank, list(own), len(judged)))
    checked = [kind for kind, (_, judged) in checks.items() if judged]
    checked += [STRAGGLER] if ranks.can_compare(profiles) else []
    return Diagnosis(found, _doubts(profiles), checked)


def _of_ranks(finding: Finding, worst: int, having: list[int], judged: int) -> Finding:
    if judged == 1:
        return finding
    whose = "all profiled ranks" if len(having) == judged else wording.ranks(having)
    figures = f"; the figures are of rank {worst}" if len(having) > 1 else ""
    evidence = f"{finding.evidence} This holds for {whose}{figures}."
    return replace(finding, evidence=evidence, ranks=[] if len(having) == judged else having)


def _doubts(profiles: Sequence[Profile]) -> list[str]:
    doubts = []
    if any(each.gpu_unrecorded for each in profiles):
        doubts.append(
            "The profile has no events of the GPU, so its times are the host's. If the job uses a "
            "GPU, add ProfilerActivity.CUDA to the profiler's activities."
        )
    hidden = max((p.gpu.hidden_seconds / p.total_s for p in profiles if p.gpu), default=0.0)
    if hidden >= HIDDEN_SHARE:
        doubts.append(
            f"For {hidden:.0%} of the GPU's time, CUDA graphs ran whose kernels the profile lacks. "
            "That time does not count as idle. Profile without graphs to see into it."
        )
    return doubts


def _scaled_to_a_step(profile: Profile, seconds: float) -> float:
    """Scale a part of the GPU's time to a step. That time can begin after the first step does."""
    return seconds / profile.total_s * profile.step_s


def _finding(
    profile: Profile, kind: str, lost_s: float, summary: str, evidence: str, advice: str
) -> Finding:
    return Finding(
        kind=kind,
        summary=summary,
        evidence=evidence,
        advice=advice,
        seconds_per_step=_scaled_to_a_step(profile, lost_s) if profile.steps else None,
        cost_seconds=_scaled_to_a_step(profile, lost_s) * max(profile.steps, 1),
    )


def _input_bound(profile: Profile) -> Finding | None:
    lost_s = profile.gpu.idle_causes["loader"] if profile.gpu else profile.loader_s
    if (share := lost_s / profile.total_s) < LOADER_SHARE:
        return None
    loading, whole = map(wording.duration, (profile.per_step(profile.loader_s), profile.step_s))
    finding = _finding(
        profile,
        "input_bound",
        lost_s,
        f"The {'GPU' if profile.gpu else 'job'} waits for data {share:.0%} of the time.",
        f"The DataLoader takes {loading} of a {'step' if profile.steps else 'profile'} of {whole}.",
        "Raise num_workers, or make loading a sample cheaper."
        if profile.loader_has_workers
        else "It loads in the training process. Give it workers with num_workers.",
    )
    return replace(finding, phase=schema.DATALOADING)


def _gpu_idle(profile: Profile) -> Finding | None:
    assert profile.gpu
    gpu, causes = profile.gpu, {k: v for k, v in profile.gpu.idle_causes.items() if k != "loader"}
    if (lost_s := sum(causes.values())) < IDLE_SHARE * profile.total_s:
        return None
    cause = max(causes, key=causes.__getitem__)
    parts = [
        f"{IDLE_CAUSES[name]}, {seconds / profile.total_s:.0%}"
        for name, seconds in sorted(gpu.idle_causes.items(), key=lambda each: -each[1])
        if seconds >= 0.02 * profile.total_s
    ]
    evidence, why = f"By cause: {'; '.join(parts)}.", IDLE_CAUSES[cause]
    code: list[CodePlace] = []
    if cause == "launches":
        tiny = gpu.median_kernel_seconds < TINY_KERNEL_S
        why = "its kernels are tiny" if tiny else "the host launches work too slowly"
        kernels = wording.count(sum(each.calls for each in profile.kernels), "kernel")
        median_us = wording.number(gpu.median_kernel_seconds * 1e6)
        evidence += f" It ran {kernels}, half of them in {median_us} µs or less."
    elif cause == "syncs":
        first = profile.syncs[0]
        evidence += f" The costliest sync is {first.operator or first.name}, "
        evidence += f"with {wording.count(first.calls, 'call')}."
        code = [
            each.frame.costing(_scaled_to_a_step(profile, each.idle_seconds), each.operator)
            for each in profile.syncs
            if each.frame and each.idle_seconds
        ]
    elif cause == "host":
        work = sorted(profile.host_work.items(), key=lambda each: -each[1])
        code = [at.costing(_scaled_to_a_step(profile, s), calls) for (at, calls), s in work if at]
        if work and not work[0][0][0]:
            code, calls = [], work[0][0][1]
            evidence += f" In the long gaps it is most often in {calls}." if calls else ""
            evidence += " Profile with with_stack=True to see the code."
    summary = f"The GPU is idle {gpu.idle_seconds / profile.total_s:.0%} of the time: {why}."
    finding = _finding(profile, "gpu_idle", lost_s, summary, evidence, _IDLE_ADVICE[cause])
    return replace(finding, code=code[:MOST_PLACES] if profile.steps else [])


def _communication_bound(profile: Profile, profiled: int) -> Finding | None:
    if (share := profile.waiting_s / profile.total_s) < COMMUNICATION_SHARE:
        return None
    evidence = (
        f"Collectives run for {wording.duration(profile.waiting_s)} of "
        f"{wording.duration(profile.total_s)} while nothing is computed"
    )
    advice = (
        "Exchange less often or less: accumulate gradients under no_sync, use a larger batch, or "
        "compress the gradients. Check the network between the ranks."
    )
    evidence += f", on rank {profile.rank}, which waits least." if profiled > 1 else "."
    if profiled < profile.world_size or profiled == 1:
        these = "One rank's profile" if profiled == 1 else "The profiles of only some ranks"
        evidence += f" {these} cannot tell a slow network from a slow peer."
        advice = f"Profile all ranks. If all wait alike, {advice[0].lower()}{advice[1:]}"
    summary = f"Communication takes {share:.0%} of the time."
    return _finding(profile, "communication_bound", profile.waiting_s, summary, evidence, advice)


def _full_precision(profile: Profile) -> Finding | None:
    assert profile.gpu
    gpu = profile.gpu
    busy = gpu.compute_seconds >= BUSY_SHARE * profile.total_s
    share = gpu.fp32_seconds / max(gpu.compute_seconds, 1e-9)
    mixed = gpu.reduced_seconds > REDUCED_SHARE * gpu.fp32_seconds
    if not (busy and gpu.has_tensor_cores) or share < FP32_SHARE or mixed:
        return None
    return Finding(
        kind="full_precision",
        summary="The GPU multiplies in fp32, with neither TF32 nor autocast.",
        evidence=f"Matrix products and convolutions in fp32 take {share:.0%} of its compute time.",
        advice="Use torch.autocast: with bfloat16, or on GPUs before the A100 with float16 and a "
        'GradScaler. From the A100 on, torch.set_float32_matmul_precision("high") also helps.',
        seconds_per_step=None,
    )
