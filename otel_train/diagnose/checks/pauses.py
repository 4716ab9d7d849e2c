"""Checks of the time for which training stops."""

from collections.abc import Iterator

from otel_train import schema
from otel_train.diagnose import wording
from otel_train.diagnose.evidence import Evidence
from otel_train.diagnose.findings import Finding

CHECKPOINT_SHARE = 0.1
VALIDATION_SHARE = 0.3
MIN_VALIDATION_S = 1.0


def checkpoint_stall(evidence: Evidence) -> Iterator[Finding]:
    saves, steps_s = evidence.pauses[schema.CHECKPOINT_SAVE], evidence.steps_s
    if saves.number >= 2 and saves.seconds >= CHECKPOINT_SHARE * (steps_s + saves.seconds):
        yield Finding(
            kind="checkpoint_stall",
            summary="Saving checkpoints holds training up.",
            evidence=f"{wording.count(saves.number, 'save')} blocked it for "
            f"{wording.duration(saves.seconds)}, beside {wording.duration(steps_s)} of steps.",
            advice="Save less often, to faster storage, or in the background with "
            "torch.distributed.checkpoint.async_save.",
            seconds_per_step=saves.seconds / evidence.steps,
            phase=schema.CHECKPOINT_SAVE,
        )


def validation_heavy(evidence: Evidence) -> Iterator[Finding]:
    loops, steps_s = evidence.pauses[schema.VALIDATION_LOOP], evidence.steps_s
    least_s = max(VALIDATION_SHARE * (steps_s + loops.seconds), MIN_VALIDATION_S)
    if loops.number >= 2 and loops.seconds >= least_s:
        yield Finding(
            kind="validation_heavy",
            summary="Validation takes much of the time.",
            evidence=f"{wording.count(loops.number, 'validation loop')} took "
            f"{wording.duration(loops.seconds)}, beside {wording.duration(steps_s)} of steps.",
            advice="Validate less often or on fewer batches, or let a separate job validate the "
            "checkpoints.",
            seconds_per_step=loops.seconds / evidence.steps,
            phase=schema.VALIDATION_LOOP,
        )
