"""Reads the precision of an inspected step, and the debugging aids that are on."""

import os
import sys
import time
import tracemalloc
from collections import deque
from typing import Any

import torch
import torch.distributed as dist
import torch.fx.traceback

from otel_train.diagnose.table.setup import ANOMALY_DETECTION
from otel_train.hooks.patching import Patches
from otel_train.sensors import cuda
from otel_train.sensors.places import Place, is_users_file, place_of

_GPU_VARIABLES = ("CUDA_LAUNCH_BLOCKING", "HIP_LAUNCH_BLOCKING", "PYTORCH_NO_CUDA_MEMORY_CACHING")
_MATMULS = ("MmBackward", "AddmmBackward", "BmmBackward", "BaddbmmBackward")
_CUDNN = ("ConvolutionBackward", "CudnnRnnBackward")
_MOST_NODES = 600
_FIRST_WITH_TENSOR_CORES = 7

anomaly_at: Place | None = None
"""The user's line that last turned anomaly detection on."""


def install(patches: Patches) -> None:
    for switch in (torch.autograd.set_detect_anomaly, torch.autograd.detect_anomaly):
        patches.after(switch, "__init__", _note_switch)


def _note_switch(_: None, switch: Any, /, *args: Any, **kwargs: Any) -> None:
    global anomaly_at
    # torch itself turns it on and off around some of its work.
    caller = sys._getframe(3)
    is_on = isinstance(switch, torch.autograd.detect_anomaly) or torch.is_anomaly_enabled()
    if is_on and is_users_file(caller.f_code.co_filename):
        anomaly_at = place_of(caller)


def debugging_aids(*, on_gpu: bool) -> list[str]:
    detailed = dist.is_available() and dist.get_debug_level() == dist.DebugLevel.DETAIL
    aids = {
        ANOMALY_DETECTION: torch.is_anomaly_enabled(),
        **{f"{name}=1": on_gpu and os.environ.get(name) == "1" for name in _GPU_VARIABLES},
        "TORCH_DISTRIBUTED_DEBUG=DETAIL": detailed,
        "tracemalloc": tracemalloc.is_tracing(),
        "sys.settrace": sys.gettrace() is not None,
    }
    return [name for name, is_on in aids.items() if is_on]


def stack_s() -> float:
    """Return the time of what anomaly detection does for each node of the graph."""
    times = []
    for _ in range(2):
        began = time.perf_counter()
        torch.fx.traceback.format_stack()
        times.append(time.perf_counter() - began)
    return min(times)


def autocast() -> str:
    device = next(filter(torch.is_autocast_enabled, ("cuda", "cpu")), None)
    return dtype_name(torch.get_autocast_dtype(device)) if device else ""


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def has_tf32(*, in_cudnn: bool = False) -> bool:
    backend: Any = torch.backends.cudnn if in_cudnn else torch.backends.cuda.matmul
    # The older flag raises once a script has set the newer one.
    precision = getattr(getattr(backend, "conv", None) or backend, "fp32_precision", None)
    is_on = backend.allow_tf32 if precision is None else precision == "tf32"
    return {"0": False, "1": True}.get(os.environ.get("NVIDIA_TF32_OVERRIDE", ""), bool(is_on))


def fp32_share(roots: Any, device: int) -> float:
    """Return the share of the graph's last products that run in full precision.

    Only the graph can tell, as Accelerate and FSDP lower the precision inside the model's call.
    """
    if cuda.driver().get_device_properties(device).major < _FIRST_WITH_TENSOR_CORES:
        return 0.0
    tf32 = dict.fromkeys(_MATMULS, has_tf32()) | dict.fromkeys(_CUDNN, has_tf32(in_cudnn=True))
    roots = roots if isinstance(roots, list | tuple) else [roots]
    seen = {node for each in roots if (node := getattr(each, "grad_fn", None)) is not None}
    waiting, products = deque(seen), []
    while waiting and len(seen) < _MOST_NODES:
        node = waiting.popleft()
        if (name := type(node).__name__.rstrip("0123456789")) == "CompiledFunctionBackward":
            return 0.0
        if name in tf32:
            products.append(not tf32[name] and node._input_metadata[0].dtype is torch.float32)
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                waiting.append(following)
    return sum(products) / max(len(products), 1)
