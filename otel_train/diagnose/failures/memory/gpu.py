"""Explains a full GPU, from the figures in torch's message and from the steps before it."""

import re
from typing import NamedTuple

import numpy as np

from otel_train.base import schema
from otel_train.diagnose import wording
from otel_train.diagnose.checks.memory import LEAK, MIN_GROWTH_BYTES
from otel_train.diagnose.failures.failure import STARTUP
from otel_train.diagnose.failures.memory import shortage
from otel_train.diagnose.table.table import StepTable
from otel_train.diagnose.table.timings import GPU_MEMORY, GPU_MEMORY_RETRIES

MUCH = 0.1
"""A share of the GPU's memory that is worth winning back."""
MIN_STEPS = 4

_FULL = re.compile(r"(CUDA|HIP)( error:)? out of memory|(CUBLAS|CUDNN)_STATUS_ALLOC_FAILED")
_SIZE = r"(\d{1,12}(?:\.\d{1,3})?) (bytes|KiB|MiB|GiB)"
_UNITS = {"GiB": 2**30, "MiB": 2**20, "KiB": 2**10, "bytes": 1}
_PATTERNS = (
    f"Tried to allocate {_SIZE}",
    f"total capacity of {_SIZE}",
    f"of which {_SIZE} is free",
    f"{_SIZE} is allocated by PyTorch",
    f"{_SIZE} is reserved by PyTorch but unallocated",
)
_SMALLER_STEP = (
    "Use a smaller batch with gradient accumulation, bfloat16, or activation checkpointing."
)
_BY_PHASE = {
    schema.OPTIMIZER_STEP: "The optimizer's state does not fit, and a smaller batch will hardly "
    "help. Make the optimizer with fused=True, shard it with FSDP or ZeRO, or use an 8-bit one.",
    schema.VALIDATION_LOOP: "Validate under torch.no_grad() with a smaller batch, and keep no "
    "outputs on the GPU.",
    schema.CHECKPOINT_LOAD: 'Load the checkpoint with map_location="cpu".',
    schema.CHECKPOINT_SAVE: "Save each rank's own shard, or gather the state on the CPU.",
}
_BEFORE_TRAINING = (
    "The model or the data do not fit. Load them in bfloat16, or shard the model with FSDP."
)


class _Figures(NamedTuple):
    """Bytes, in the order of `_PATTERNS`."""

    asked: float
    total: float
    free: float
    used: float
    unused: float

    @property
    def elsewhere(self) -> float:
        """What the CUDA context, other libraries and other programs hold."""
        return max(0, self.total - self.free - self.used - self.unused)


def explain(
    message: str, phase: str | None, table: StepTable, place: int
) -> shortage.Shortage | None:
    """Return None unless the message is of a full GPU. `place` is the rank's row in the table."""
    if not _FULL.search(message):
        return None
    figures, growth = _figures(message), _growth(table, place)
    evidence = [] if figures is None else [_describe(figures)]
    if growth is not None:
        grown = f"had grown by {_size(growth)} a step" if growth else "were not growing"
        evidence.append(f"The tensors that outlive a step {grown}.")
    if (retries := table.last_reading(GPU_MEMORY_RETRIES)[place]) > 0:
        times = wording.count(round(retries), "time")
        evidence.append(f"The allocator had already emptied its cache {times} to find room.")
    advice = [LEAK] if growth else []
    advice += [] if figures is None else _advice(figures)
    if not advice:
        has_begun = phase not in (None, STARTUP) or table.steps_by_rank[place]
        advice = [_BY_PHASE.get(phase or "", _SMALLER_STEP if has_begun else _BEFORE_TRAINING)]
    words = " ".join(evidence), " ".join(advice)
    return shortage.Shortage(shortage.GPU_MEMORY, *words, has_figures=figures is not None)


def _figures(message: str) -> _Figures | None:
    found = [match for pattern in _PATTERNS if (match := re.search(pattern, message))]
    if len(found) < len(_PATTERNS):
        return None
    return _Figures(*(float(match[1]) * _UNITS[match[2]] for match in found))


def _describe(figures: _Figures) -> str:
    asked, total, free, used, unused = map(_size, figures)
    return (
        f"It asked for {asked}. Of the GPU's {total}, tensors held {used}, torch had reserved "
        f"{unused} more without using them, {_size(figures.elsewhere)} were held outside torch, "
        f"and {free} were free."
    )


def _advice(figures: _Figures) -> list[str]:
    """Return the remedies that these figures call for. There are none if the step is too large."""
    if figures.asked > figures.total / 2:
        return [
            "One tensor would take most of the GPU, or more. Check the shapes at that line, as "
            "for an unintended broadcast, or compute it in chunks."
        ]
    advice, lacking = [], figures.asked - figures.free
    if lacking <= 0:
        advice.append(
            "There was room, so look for a limit from torch.cuda.set_per_process_memory_fraction."
        )
    elif figures.unused >= max(lacking, MUCH / 2 * figures.total):
        advice.append(
            "The reserved memory would have been enough, but fragmentation has cut it into small "
            "pieces. Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or pad the batches to "
            "a few sizes."
        )
    if 0 < lacking <= figures.elsewhere and figures.elsewhere >= 2 * MUCH * figures.total:
        advice.append(
            "Look in nvidia-smi for another program on this GPU, or for ranks that all use GPU 0 "
            "because they do not call torch.cuda.set_device."
        )
    return advice


def _growth(table: StepTable, place: int) -> float | None:
    """Return the bytes a step by which the tensors grew, or None with too few steps to tell.

    A leak can fill a GPU in a few steps, which is too soon for the check `memory_growth`.
    """
    # The first step makes the optimizer's state.
    sizes, steps = (each[1:] for each in table.readings(GPU_MEMORY, place))
    if len(sizes) < MIN_STEPS - 1:
        return None
    for start in (0, len(sizes) // 2):
        thirds = [part for part in np.array_split(np.arange(start, len(sizes)), 3) if part.size]
        # The least of each third, as what is freed again is no leak.
        lowest = [part[sizes[part].argmin()] for part in thirds]
        grown, passed = sizes[lowest[-1]] - sizes[lowest[0]], steps[lowest[-1]] - steps[lowest[0]]
        steady = len(lowest) == 3 and (np.diff(sizes[lowest]) >= grown / 6).all()
        if steady and grown >= MIN_GROWTH_BYTES and passed > 0:
            return float(grown / passed)
    return 0.0


def _size(size: float) -> str:
    """Return it in the units of torch's message, which is shown beside it."""
    unit, scale = next(each for each in _UNITS.items() if size >= each[1] or each[1] == 1)
    return f"{size / scale:,.{2 if scale > 1 else 0}f} {unit}"
