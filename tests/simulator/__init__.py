"""A simulated GPU, the only part of the tests that is not real. docs/gpus.md says what it models.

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
