"""Tells whether `torch.compile` is tracing the caller, without importing torch."""

import sys


def _ask_torch() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and bool(torch.compiler.is_dynamo_compiling())


compiling = _ask_torch
"""Call it as `dynamo.compiling()`, because `bind` replaces it."""


def bind() -> None:
    """Make `compiling` cheaper, once torch is imported."""
    global compiling
    if torch := sys.modules.get("torch"):
        compiling = torch.compiler.is_dynamo_compiling
