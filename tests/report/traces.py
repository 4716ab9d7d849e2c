"""Writes small traces as torch.profiler does. Times are microseconds."""

import gzip
import itertools
import json

OLD_NAMES = {
    "cpu_op": "Operator",
    "user_annotation": "Operator",
    "cuda_runtime": "Runtime",
    "kernel": "Kernel",
    "gpu_memcpy": "Memcpy",
    "gpu_memset": "Memset",
}
LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
BF16, FP32 = "sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n", "ampere_sgemm_128x64_nn"
NCCL = "ncclDevKernel_AllReduce_Sum_f32_RING_LL"


class Trace:
    def __init__(self, rank=0, world_size=1):
        self.header = {
            "schemaVersion": 1,
            "deviceProperties": [{"name": "A100", "computeMajor": 8}],
            "distributedInfo": {"backend": "nccl", "rank": rank, "world_size": world_size},
        }
        self.header["distributedInfo"]["pg_config"] = []
        self.events, self._links = [], itertools.count(1)

    def add(self, category, name, start, length, thread=1, **args):
        where = {"pid": 0 if category.startswith(("kernel", "gpu")) else 1, "tid": thread}
        times = {"ts": 1e12 + start, "dur": length}
        self.events.append(
            {"ph": "X", "cat": category, "name": name, **where, **times, "args": args}
        )

    def step(self, number, start, length):
        self.add("user_annotation", f"ProfilerStep#{number}", start, length)

    def launch(self, at, start, length, operator="aten::mm", name=BF16, category="kernel", **args):
        """The host runs `operator` for 5 microseconds from `at`, and the GPU its work."""
        link, thread = next(self._links), args.pop("thread", 1)
        self.add("cpu_op", operator, at, 5, thread, **args)
        self.add("cuda_runtime", "cudaLaunchKernel", at + 1, 3, thread, correlation=link)
        self.add(category, name, start, length, 7, correlation=link)

    def text(self, *, old=False):
        events = [each | {"cat": OLD_NAMES[each["cat"]]} if old else each for each in self.events]
        return json.dumps(self.header | {"traceEvents": events}, indent=1)

    def write(self, path, *, old=False):
        data = self.text(old=old).encode()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
        return path


def busy(kernel_us=10_000, name=BF16, steps=4):
    """A GPU that is never idle."""
    trace = Trace()
    for step in range(steps):
        trace.step(step, start := step * kernel_us, kernel_us)
        trace.launch(start + 1, start + 10, kernel_us, name=name)
    return trace
