"""The reasons why a part of a step was not inspected, and what the report says of each."""

PROFILER, UNTIMED_DEVICE, SEVERAL_DEVICES = "profiler", "untimed_device", "several_devices"
OTHER_TORCH, HIDDEN_WAITS, CUDA_GRAPH = "other_torch", "hidden_waits", "cuda_graph"
COMPILED, COMPILED_BACKWARD, TRANSFORM = "compiled", "compiled_backward", "transform"
MANY_CALLS, LARGE_GRAPH, MIXED_GRAPH = "many_calls", "large_graph", "mixed_graph"

OF_BACKWARD = frozenset({COMPILED_BACKWARD, TRANSFORM, LARGE_GRAPH, MIXED_GRAPH})
"""With one of these, some backward pass was not timed, so the others would mislead."""

_NO_MODULES, _NO_BACKWARD = "Modules were not timed", "Backward was not split by module"
SENTENCES = {
    PROFILER: f"{_NO_MODULES} while a profiler ran.",
    UNTIMED_DEVICE: f"{_NO_MODULES}, as the device was not.",
    SEVERAL_DEVICES: f"{_NO_MODULES}, as one process runs the model on several GPUs.",
    OTHER_TORCH: f"{_NO_MODULES}, as this version of torch lacks what that needs.",
    HIDDEN_WAITS: f"{_NO_MODULES} in phases that may hide a wait for other ranks.",
    CUDA_GRAPH: f"{_NO_MODULES}, as the step captured a CUDA graph.",
    COMPILED: "Compiled code counts as one module.",
    COMPILED_BACKWARD: f"{_NO_BACKWARD}, as it runs in compiled code.",
    TRANSFORM: f"{_NO_BACKWARD} inside torch.func.",
    LARGE_GRAPH: f"{_NO_BACKWARD}, as its graph is too large.",
    MIXED_GRAPH: f"{_NO_BACKWARD}, as several threads have built its graph.",
    MANY_CALLS: "A step has too many calls to time them all. Later ones count for their caller.",
}
