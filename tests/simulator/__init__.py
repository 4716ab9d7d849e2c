"""A simulated GPU, the only part of the tests that is not real.

It replaces `torch.cuda`, NVML and NCCL. It models streams, events, a host that runs ahead, copies
to pinned memory, contexts, CUDA errors, pluggable allocators, CUDA graphs, collectives and the
flight recorder. The ranks are real processes that run torch's own parallel code. Each test declares
how long a kernel takes. Kernels do not compete for the GPU, floating-point collectives exchange no
values, and compiled graphs run only with `aot_eager`.

Tensors stay on the CPU, and their arithmetic is the host's time. The device's time is declared,
with `SimulatedGpu.work` or `_sleep`. Sources are cited by their path in torch, or as:

[Guide]    CUDA C++ Programming Guide
[Runtime]  CUDA Runtime API reference
[NCCL]     NCCL User Guide
[NVML]     NVML API reference
"""

from tests.simulator.gpu import UUIDS, SimulatedGpu
from tests.simulator.nccl import BACKEND

__all__ = ["BACKEND", "UUIDS", "SimulatedGpu"]
