"""What an inspected step costs, and whether its modules' times agree with torch.profiler's."""

import argparse
import itertools
import os
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

import otel_train as ot
from benchmarks.measuring import in_new_process, spread, verdict
from otel_train.export.metrics.meter import Meter
from otel_train.record.inspections import Inspections
from otel_train.runtime.worker import Worker
from otel_train.views.document import document
from otel_train.views.inputs.request import read_report

STEPS, PROFILED_STEPS = 90, 6
MOST_MS, MOST_SHARE, AGREEMENT = 20.0, 0.001, 0.2


def llama(layers: int, width: int, tokens: int) -> tuple[nn.Module, dict]:
    from transformers import LlamaConfig, LlamaForCausalLM

    heads = max(2, width // 64)
    config = LlamaConfig(
        vocab_size=8 * width,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        use_cache=False,
    )
    ids = torch.randint(8 * width, (2, tokens))
    return LlamaForCausalLM(config), {"input_ids": ids, "labels": ids}


def resnet() -> tuple[nn.Module, dict]:
    from transformers import ResNetConfig, ResNetForImageClassification

    sizes = {"depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
    batch = {"pixel_values": torch.randn(4, 3, 96, 96), "labels": torch.arange(4)}
    return ResNetForImageClassification(ResNetConfig(num_labels=10, **sizes)), batch


class UNet(nn.Module):
    def __init__(self, widths=(16, 32, 64, 128)):
        super().__init__()

        def block(inputs, outputs):
            first, second = (nn.Conv2d(each, outputs, 3, padding=1) for each in (inputs, outputs))
            return nn.Sequential(first, nn.GroupNorm(4, outputs), nn.SiLU(), second)

        self.down = nn.ModuleList(map(block, (3, *widths), widths))
        self.up = nn.ModuleList(block(3 * each, each) for each in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 3, 1)

    def forward(self, images):
        x, skips = self.down[0](images), []
        for block in self.down[1:]:
            skips.append(x)
            x = block(nn.functional.max_pool2d(x, 2))
        for block in self.up:
            x = block(torch.cat([nn.functional.interpolate(x, scale_factor=2), skips.pop()], 1))
        return {"loss": (self.head(x) - images).square().mean()}


MODELS = {
    "ResNet": resnet,
    "Llama": lambda: llama(2, 384, 128),
    "UNet": lambda: (UNet(), {"images": torch.randn(4, 3, 64, 64)}),
}


def train(model: nn.Module, batch: dict, steps: int) -> list[float]:
    """Return each step's seconds. The last has none, as a step ends at the next fetch."""
    optimizer, starts = torch.optim.SGD(model.parameters(), lr=1e-4), []
    for each in DataLoader([batch] * steps, batch_size=None):  # type: ignore[arg-type]
        starts.append(time.perf_counter())
        model(**each)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
    return [after - before for before, after in itertools.pairwise(starts)]


def traced(model: nn.Module, batch: dict, steps: int) -> tuple[list[float], dict]:
    with tempfile.TemporaryDirectory() as folder:
        seconds = ot.instrument(train, dir=folder, endpoint="none")(model, batch, steps)
        ot.shutdown()
        return seconds, document(read_report([Path(folder)])[0])


def cpu_in(owner: type, name: str) -> list[float]:
    """Return a list that gets the CPU seconds of each later call of that method."""
    method, seconds = getattr(owner, name), []

    def timed(*args):
        before_s = time.thread_time()
        method(*args)
        seconds.append(time.thread_time() - before_s)

    setattr(owner, name, timed)
    return seconds


def profiled(model: nn.Module, batch: dict) -> list[dict[str, float]]:
    """Return each module's own time in some steps, as the profiler's events give it.

    The first steps are left out, as they allocate their memory anew.
    """
    ranges, handles = [], []
    for name, module in model.named_modules():

        def begin(*_, name=name):
            ranges.append(torch.profiler.record_function(f"module:{name}").__enter__())

        handles.append(module.register_forward_pre_hook(begin))
        handles.append(module.register_forward_hook(lambda *_: ranges.pop().__exit__(*[None] * 3)))
    with torch.profiler.profile() as profile:
        train(model, batch, 2 + PROFILED_STEPS)
    for handle in handles:
        handle.remove()

    def module_of(event) -> str | None:
        while (event := event.cpu_parent) is not None:
            if event.name.startswith("module:"):
                return event.name.removeprefix("module:")
        return None

    def spent_s(event) -> float:
        return (event.device_time_total if torch.cuda.is_initialized() else event.cpu_time) / 1e6

    steps, seconds, makers, last = [], defaultdict(float), {}, None
    events = [each for each in profile.events() if each.device_type.name == "CPU"]
    for event in sorted(events, key=lambda each: each.time_range.start):
        if event.name == "module:":
            steps.append(seconds := defaultdict(float))
        if event.name.startswith("module:"):
            seconds[event.name.removeprefix("module:")] += spent_s(event)
            seconds[module_of(event)] -= spent_s(event)
        elif event.name.startswith("autograd::engine::evaluate_function"):
            # Adding a gradient to a weight has no number, and follows the node that gave it.
            last = makers.get(event.sequence_nr) if event.sequence_nr >= 0 else last
            seconds[last] += spent_s(event)
        elif event.sequence_nr >= 0 and not event.fwd_thread:
            makers[event.sequence_nr] = module_of(event)
    return steps[2:]


def agreement(name: str, device: str = "cpu") -> None:
    torch.set_num_threads(1)
    model, batch = MODELS[name]()
    model, batch = model.to(device), {key: value.to(device) for key, value in batch.items()}
    heap = [torch.ones(1 << 22) for _ in range(40)]  # So that no step needs a new page.
    del heap
    train(model, batch, 2)
    # Before and after, as the machine's speed drifts.
    profiles = profiled(model, batch)
    report = traced(model, batch, STEPS)[1]
    profiles += profiled(model, batch)
    ours = {e["name"]: e["forward_seconds"] + e["backward_seconds"] for e in report["modules"]}
    theirs = {module: statistics.median(each[module] for each in profiles) for module in ours}
    print(f"{name}: the five costliest of {len(ours)} modules, against torch.profiler")
    errors = []
    for module in sorted(theirs, key=theirs.__getitem__, reverse=True)[:5]:
        errors.append(ours[module] / theirs[module] - 1)
        times = f"{ours[module] * 1e3:.2f} ms against {theirs[module] * 1e3:.2f}"
        print(f"  {module or type(model).__name__}: {times} ({errors[-1]:+.0%})")
    phases_s = sum(report["phases"][phase]["mean"] for phase in ("forward", "backward"))
    met = verdict(max(map(abs, errors)) <= AGREEMENT, f"within {AGREEMENT:.0%} each")
    print(f"  All modules have {sum(ours.values()) / phases_s:.0%} of the two phases. {met}")


def cost(steps: int) -> None:
    torch.set_num_threads(1)
    model, batch = llama(31, 16, 8)
    # The live diagnosis is left out, as it keeps to a share of the time whatever it reads.
    worker = cpu_in(Meter, "_add_inspection"), cpu_in(Worker, "_add_modules")
    seconds, report = traced(model, batch, steps)
    added = []
    for step in report["inspected_steps"]:
        near = seconds[step - 4 : step - 1] + seconds[step + 2 : step + 5]
        # A probe starts in the fetch before its step.
        added.append((sum(seconds[step - 1 : step + 1]) - 2 * statistics.median(near)) * 1e3)
    step_s, typical_ms = statistics.median(seconds), statistics.median(added)
    schedule, starts = Inspections(warm_up_steps=1), []
    schedule.use(lambda: starts.append(None), 0)
    for updates in range(round(600 / step_s)):
        schedule.begin_if_due(updates)
    threads_ms = sum(map(sum, worker)) * 1e3 / len(added)
    share = len(starts) * (max(0.0, statistics.mean(added)) + threads_ms) / 600e3
    print(f"A Llama of {len(list(model.modules()))} modules, with steps of {step_s * 1e3:.0f} ms")
    met = verdict(typical_ms <= MOST_MS, f"{MOST_MS:.0f} ms")
    print(f"  an inspected step is longer by {spread(added, ' ms')} {met}")
    print(f"  our worker then spends {threads_ms:.0f} ms on it")
    met = verdict(share < MOST_SHARE, f"{MOST_SHARE:.1%}")
    print(f"  ten minutes have {len(starts)} of them, which cost {share:.3%} {met}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=650, help="for the cost")
    parser.add_argument("--device", default="cpu", help="for the agreement")
    options = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    in_new_process(cost, options.steps)
    # By default glibc hands large gradients back to the system. The page faults that follow then
    # hit other modules from step to step, and would be most of the difference.
    os.environ.update(MALLOC_TRIM_THRESHOLD_=str(1 << 32), MALLOC_MMAP_THRESHOLD_=str(1 << 25))
    for name in MODELS:
        in_new_process(agreement, name, options.device)


if __name__ == "__main__":
    main()
