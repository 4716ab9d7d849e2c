"""Lists the frameworks and libraries that we support, each by one file in `integrations/`.

Such a file defines one or both of these functions:

- `install(hooks: Hooks)` adds hooks that are in place whenever torch's are.
- `attach(launch: Launch)` runs once in each process of `otel-train run`, to add a callback.

The files are plug-ins: they use the whole package, so they are loaded by name.
"""

import importlib
from collections.abc import Callable
from typing import Any

FRAMEWORKS = (
    "accelerate",
    "deepspeed",
    "gymnasium",
    "huggingface",
    "keras",
    "lightning",
    "ray",
    "safetensors",
    "torchdata",
)


def functions(name: str) -> list[Callable[[Any], None]]:
    """Return the function of that name of each framework's file that has one."""
    files = (importlib.import_module(f"otel_train.integrations.{each}") for each in FRAMEWORKS)
    return [getattr(file, name) for file in files if hasattr(file, name)]
