"""Beside the tools that people use with it, a job does the same traced as untraced.

Each tool's script runs as a user would run it. Its weights, its exit status and what the tool
itself reports must not differ.
"""

import json
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests import jobs
from tests.wandb_files import offline_runs

JOB = """
import json, sys
import torch


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.dropout = torch.nn.Linear(4, 4), torch.nn.Dropout(0.1)

    def forward(self, x):
        return self.dropout(self.linear(x))


def get_loss(model, batch):
    return model(batch).square().mean()


torch.manual_seed(0)
model = torch.nn.Sequential(Block(), Block())
optimizer = torch.optim.Adam(model.parameters())


def train(each_step=lambda step, loss: None):
    for step, batch in enumerate(torch.utils.data.DataLoader(torch.randn(24, 4), 4, shuffle=True)):
        loss = get_loss(model, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        each_step(step, loss)


def tell(output):
    weights = [each.detach().numpy().tobytes().hex() for each in model.parameters()]
    print("RESULT", json.dumps({"weights": weights, "tool": output}), flush=True)


untraced_train = train
if "decorator" in sys.argv:
    import otel_train

    train = otel_train.instrument(train)
"""

PROFILER = """
    from collections import Counter
    from torch.profiler import profile, schedule

    def seen(profiler):
        profiler.export_chrome_trace("trace.json")
        events = json.load(open("trace.json"))["traceEvents"]
        wanted = ("nn.Module", "aten::add", "aten::m", "Optimizer.", "ProfilerStep", "[memory]")
        names = Counter(each["name"] for each in events if each["name"].startswith(wanted))
        shapes = Counter(str(e.input_shapes) for e in profiler.events() if e.name == "aten::addmm")
        return [names, shapes, sum(each.flops or 0 for each in profiler.events())]

    output = {}

    def profiled(name, run=untraced_train, **options):
        with profile(**options) as profiler:
            run(lambda step, loss: profiler.step())
        output[name] = seen(profiler)

    def every_option(step, loss):
        if step == 0:
            for name in ("with_stack", "record_shapes", "profile_memory", "with_flops"):
                profiled(name, **{name: True})
            profiled("with_modules", with_modules=True, with_stack=True)
            profiled("schedule", schedule=schedule(wait=1, warmup=1, active=2, repeat=1))

    if "profiled before" in sys.argv:
        profiled("before", with_stack=True)
    train(every_option)
    profiled("around", train, with_stack=True)
    profiled("afterwards", with_stack=True)
    assert output["with_stack"][0]["nn.Module: Block_1"] == 6
    tell(output)
"""

TOOLS = {
    "torch.profiler": PROFILER,
    "torch.profiler, first used before tracing": "    sys.argv.append('profiled before')"
    + PROFILER,
    "torch.profiler, when a collection is due": """
        import gc, numpy

        arrays = [numpy.ones(1000) for _ in range(100)]

        def make_garbage(event, arguments):
            if event == "sys.setprofile":
                cycle = [arrays.pop()]
                cycle.append(cycle)
                del cycle
                return [[] for _ in range(2 * gc.get_threshold()[0])]

        sys.addaudithook(make_garbage)
        profiler = torch.profiler.profile(with_stack=True)
        train(lambda step, loss: {2: profiler.start, 4: profiler.stop}.get(step, list)())
        tell([gc.isenabled(), sum(each.name == "aten::addmm" for each in profiler.events())])
    """,
    "cProfile": """
        import cProfile, pstats

        with cProfile.Profile() as profiler:
            train()
        calls = {
            f"{name}:{line}": numbers[1]
            for (file, line, name), numbers in pstats.Stats(profiler).stats.items()
            if file.endswith(("job.py", "linear.py")) or name.endswith("_call_impl")
        }
        assert any(name.startswith("get_loss") for name in calls)
        tell(calls)
    """,
    "coverage": """
        import coverage

        measured = coverage.Coverage(data_file=None, branch=True, include=[__file__])
        measured.start()
        train()
        measured.stop()
        assert (arcs := measured.get_data().arcs(__file__))
        tell(sorted(arcs))
    """,
    "pdb": """
        import io, pdb, re

        typed = "break Block.forward\\ncontinue\\np x.shape\\nwhere\\nclear 1\\ncontinue\\n"
        debugger = pdb.Pdb(stdin=io.StringIO(typed), stdout=(shown := io.StringIO()), nosigint=True)
        train(lambda step, loss: step == 2 and debugger.set_trace(sys._getframe()))
        assert "torch.Size([4, 4])" in shown.getvalue()
        tell(re.findall(r"job.py\\(\\d+\\)\\w+\\(\\)|torch.Size.*", shown.getvalue()))
    """,
    "faulthandler": """
        import faulthandler, os, re, resource, signal

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.enable(all_threads=False)
        faulthandler.register(signal.SIGUSR1, all_threads=False)

        def each_step(step, loss):
            if step == 2:
                signal.raise_signal(signal.SIGUSR1)
            if step == 4:
                tell(None)
                signal.raise_signal(signal.SIGSEGV)

        train(each_step)
    """,
    "tracemalloc": """
        import tracemalloc

        kept = []

        def each_step(step, loss):
            if step == 1:
                tracemalloc.start(5)
            kept.append(bytearray(1 << 20))

        train(each_step)
        mine = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, __file__)])
        first = mine.statistics("lineno")[0]
        tell([first.traceback[0].lineno, first.size >> 20, tracemalloc.is_tracing()])
    """,
    "wandb.watch": """
        import wandb

        wandb.init()
        wandb.watch(model, log="all", log_freq=2)
        train(lambda step, loss: wandb.log({"loss": loss.item()}))
        wandb.finish()
        tell(None)
    """,
    "TensorBoard": """
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
        from torch.utils.tensorboard import SummaryWriter

        def each_step(step, loss):
            writer.add_scalar("loss", loss, step)
            writer.add_histogram("weight", model[0].linear.weight, step)

        with SummaryWriter("board") as writer:
            train(each_step)
        events = EventAccumulator("board").Reload()
        losses = [(each.step, each.value) for each in events.Scalars("loss")]
        assert len(losses) == 6
        tell([losses, [each.histogram_value.sum for each in events.Histograms("weight")]])
    """,
}

WAYS = {
    "untraced": ([], []),
    "decorator": ([], ["decorator"]),
    "otel-train run": (["-m", "otel_train", "run"], []),
}


def outcome(tool, way):
    """Return all that must not depend on the way, and the number of iterations that were traced."""
    (folder := Path(way).absolute()).mkdir()
    launcher, arguments = WAYS[way]
    script = JOB + textwrap.dedent(TOOLS[tool])
    done = jobs.script(script, *arguments, launcher=launcher, name="job.py", folder=folder)
    results = [line.partition(" ")[2] for line in done.stdout.splitlines() if "RESULT" in line]
    assert results and "internal error" not in done.stderr, done.stderr
    dumped = [
        line.rpartition("/")[2] for line in done.stderr.splitlines() if 'job.py", line' in line
    ]
    logged = [
        {key: value for key, value in row.items() if key.startswith(("loss", "gradi", "param"))}
        for run in offline_runs(folder)
        for row in run.having("loss")
    ]
    assert bool(logged) == (tool == "wandb.watch") and bool(dumped) == (tool == "faulthandler")
    traced = len(jobs.recorded(folder / "otel_runs").named("iteration"))
    return {"status": done.returncode, "dumped": dumped, "wandb": logged} | json.loads(
        results[0]
    ), traced


@pytest.mark.slow
@pytest.mark.parametrize("tool", TOOLS)
def test_the_job_and_the_tool_do_as_they_do_untraced(tool):
    with ThreadPoolExecutor() as pool:
        (plain, _), *traced = pool.map(lambda way: outcome(tool, way), WAYS)
    for result, iterations in traced:
        assert result == plain
        assert iterations >= 6 or plain["status"] < 0
