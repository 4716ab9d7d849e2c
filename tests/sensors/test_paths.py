"""Call paths, and the threads that run a backward pass."""

import _thread
import gc
import sys
import threading
import time
import weakref
from types import SimpleNamespace

import pytest
import torch

from otel_train.record.samples import Sample
from otel_train.sensors import paths
from otel_train.sensors.autograd import PROOFS, AutogradThreads
from otel_train.sensors.cuda import Mark
from otel_train.sensors.frames import stack_of
from otel_train.sensors.places import Place
from otel_train.store.reader.run import read_run
from tests.diagnose.cases import Net, batches
from tests.gpu.devices import traced
from tests.sensors.test_places import LIBRARY, STANDARD, TORCH, USER

QUALIFIED = sys.version_info >= (3, 11)


def read(*stack):
    """Call methods of those files and names, the outermost first."""
    outside = len(stack_of(sys._getframe()))

    def look():
        return paths.read(stack_of(sys._getframe(1))[:-outside])

    for file, name in reversed(stack):
        owner, _, function = name.rpartition(".")
        source = f"def {function}(): return callee()"
        names = {"callee": look}
        exec(compile(f"class {owner}:\n {source}" if owner else source, file, "exec"), names)
        look = eval(name, names)
    return look()


def plain(name):
    return name if QUALIFIED else name.rpartition(".")[2]


def test_a_path_leads_from_the_script_through_the_modules():
    place, path = read(
        *[("/env/bin/launch", "launch"), ("<frozen runpy>", "_run_code"), (STANDARD, "start")],
        *[(USER, "main"), (USER, "Net.forward"), (TORCH, "_call_impl"), (LIBRARY, "MLP.forward")],
        *[(TORCH, "Sequential.forward"), (TORCH, "Linear.forward"), (TORCH, "f"), (TORCH, "g")],
    )
    assert place == (USER, 2, "forward", plain("MLP.forward"))
    assert paths.names_of(place) == (plain("Net.forward"), None)
    inner = ["MLP.forward", "Sequential.forward", "Linear.forward", "f"]
    assert path == (
        ("main", USER, 1, None),
        (plain("Net.forward"), USER, 2, None),
        *(paths.Call(plain(name)) for name in inner),
    )


def test_a_deep_path_loses_its_middle():
    names = [call.name for call in read(*[(USER, f"f{n}") for n in range(100)])[1]]
    assert names == [*(f"f{n}" for n in range(16)), "...", *(f"f{n}" for n in range(76, 100))]


def test_a_cell_is_named_by_its_number(monkeypatch):
    cell = "/tmp/ipykernel_7/123.py"
    compiler = SimpleNamespace(format_code_name={cell: ("Cell", "In[12]")}.get)
    ipython = SimpleNamespace(get_ipython=lambda: SimpleNamespace(compile=compiler))
    monkeypatch.setitem(sys.modules, "IPython", ipython)
    place, path = read((USER, "main"), (cell, "load"))
    assert (paths.names_of(place), [call.cell for call in path]) == (("load", 12), [None, 12])
    ipython.get_ipython = lambda: None
    assert paths.names_of(read((cell, "load"))[0]) == ("load", None)


class Deep(torch.autograd.Function):
    """Past 60 nested passes, the engine goes on in a thread of its own, as it does for a GPU."""

    @staticmethod
    def forward(ctx, x, depth, innermost):
        ctx.depth, ctx.innermost = depth, innermost
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            x = torch.ones(1, requires_grad=True)
            y = Deep.apply(x, ctx.depth - 1, ctx.innermost) if ctx.depth else ctx.innermost(x)
            y.backward()
        return gradient, None, None


def hooked(hook):
    def innermost(x):
        (y := x.clone()).register_hook(hook)
        return y

    return innermost


@torch.enable_grad()
def deep_pass(hook, depth):
    Deep.apply(torch.ones(1, requires_grad=True), depth, hooked(hook)).backward()


def place_during(threads, depth):
    """Return the place and path that another thread sees while a hook of this pass runs."""
    me, seen, of_pytest = threading.get_ident(), [], len(stack_of(sys._getframe(1)))

    def hook(_):
        looker = threading.Thread(
            target=lambda: seen.append(paths.read(threads.stack(me)[:-of_pytest]))
        )
        looker.start()
        looker.join()
        seen.append(threading.get_ident() != me)

    deep_pass(hook, depth)
    assert seen[1] == (depth >= 60)
    return seen[0]


def between_passes(threads):
    for _ in range(PROOFS):
        threads.stack(threading.get_ident())


def test_a_custom_function_on_autograds_thread_is_below_the_users_backward_line():
    place, path = place_during(AutogradThreads(), depth=64)
    names = [call.name for call in path]
    assert place.function == "hook"
    assert names.index("deep_pass") < names.index("...") < names.index("hook")


def test_a_bare_hook_counts_once_its_thread_has_been_quiet_between_passes():
    threads = AutogradThreads()
    assert place_during(threads, depth=60)[0].function == "backward"
    # The engine may take any thread of its pool.
    functions = []
    while len(functions) < 50 and "hook" not in functions:
        between_passes(threads)
        functions.append(place_during(threads, depth=60)[0].function)
    assert functions[-1] == "hook"


@pytest.mark.parametrize(
    "start",
    [
        lambda run: threading.Thread(target=run).start(),
        lambda run: _thread.start_new_thread(run, ()),
    ],
)
def test_an_unrelated_thread_is_never_taken_for_autograds(start):
    threads, began, stop = AutogradThreads(), threading.Event(), threading.Event()

    def unrelated():
        began.set()
        stop.wait()

    start(unrelated)
    began.wait()
    try:
        for _ in range(3):
            place, path = place_during(threads, depth=0)
            assert place.function == "hook" and "unrelated" not in [call.name for call in path]
            between_passes(threads)
    finally:
        stop.set()


def test_a_sample_keeps_no_variable_alive():
    threads, me, kept = AutogradThreads(), threading.get_ident(), []

    def step():
        tensor = torch.ones(1)
        looker = threading.Thread(target=lambda: kept.append(paths.read(threads.stack(me))))
        looker.start()
        looker.join()
        return weakref.ref(tensor)

    gc.disable()
    try:
        assert step()() is None and kept[0][0].function == "step"
    finally:
        gc.enable()


class Clipper:
    def clip(self, _):
        time.sleep(0.1)


def test_the_report_names_a_hook_on_autograds_thread(tmp_path):
    def train():
        model = Net(0)
        model.register_full_backward_hook(lambda *_: deep_pass(Clipper().clip, 64))
        model.fit(each.requires_grad_() for each in batches(14))

    first = traced(train, tmp_path)[1]["code"]["backward"][0]
    assert (first["function"], first["qualified_name"]) == ("clip", plain("Clipper.clip"))
    through = read_run(tmp_path).launches[-1].table.code.paths([0])
    place = first["file"], first["line"], "clip", None
    assert {path[-1].name for path in through["backward", place]} == {plain("Clipper.clip")}


def test_a_sample_in_generated_code_whose_constants_cannot_be_hashed():
    code = (lambda: None).__code__.replace(co_consts=({},))
    sample = Sample(0, Place("a.py", 1, "f", None), 1.0, None, None, Mark(), instruction=(code, 0))
    assert sample.as_sync() is None
