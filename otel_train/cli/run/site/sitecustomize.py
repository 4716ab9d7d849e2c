"""`otel-train run` puts this folder on PYTHONPATH, so every Python that it leads to runs this.

It may be any Python, with or without otel_train. One that may be the training job is traced at
once. In any other, nothing happens until it looks for torch.
"""

import contextlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

_HERE = os.path.dirname(os.path.abspath(__file__))


class _AtTorch:
    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> "ModuleSpec | None":
        if name != "torch" or self not in sys.meta_path:
            return None
        sys.meta_path.remove(self)
        if (found := importlib.util.find_spec("torch")) is None:
            return None
        try:
            from otel_train.cli.run.tracer import follow_process
        except Exception as error:
            sys.stderr.write(f"otel_train: {sys.executable} is not traced: {error!r}\n")
            return found
        follow_process()
        # Again, as there is now a finder that says when the import is done.
        return importlib.util.find_spec("torch")


def _may_be_the_job() -> bool:
    """Say whether this is a rank, or a script that no other script of the command has started."""
    if "_OTEL_TRAIN_SPAWNED" in os.environ:
        # multiprocessing starts its resource tracker together with the first rank.
        return "--multiprocessing-fork" in getattr(sys, "argv", [])
    program, words = "".join(getattr(sys, "argv", [])[:1]), getattr(sys, "orig_argv", [])
    if not words or program in ("", "-", "-c"):
        return False
    after_exec = os.environ.get("_OTEL_TRAIN_ABOVE", "").split()[-1:] == [str(os.getpid())]
    if (seat := os.environ.get("_OTEL_TRAIN_SEAT")) is not None and not after_exec:
        pairs = (each.partition("=") for each in seat.split())
        return any(os.environ.get(name, "") != value for name, _, value in pairs)
    if program == "-m":
        package = words[-len(sys.argv)].partition(".")[0]
        return package != "pip" and package not in sys.stdlib_module_names
    return program.endswith(".py") or "LOCAL_RANK" in os.environ


def _follow_from_launch() -> None:
    # If that fails, `_AtTorch` says so, once it is known to matter.
    with contextlib.suppress(Exception):
        before = set(sys.modules)
        from otel_train.cli.run.tracer import follow_process

        follow_process()
        _make_way(set(sys.modules) - before)


def _make_way(imported: "set[str]") -> None:
    """A module beside the script, such as `secrets.py`, goes before one that we have imported."""
    folder = os.getcwd() if sys.argv[0] == "-m" else os.path.dirname(os.path.realpath(sys.argv[0]))
    for name in imported.difference(sys.builtin_module_names) if sys.argv[0] != "-c" else ():
        if os.path.isfile(os.path.join(folder, f"{name}.py")):
            del sys.modules[name]


def _run_the_hidden_one() -> None:
    """Python has only one `sitecustomize`, and this must not take the place of another."""
    spec = PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


sys.path[:] = [each for each in sys.path if os.path.abspath(each) != _HERE]
sys.meta_path.insert(0, _AtTorch())
_run_the_hidden_one()
if _may_be_the_job():
    _follow_from_launch()
