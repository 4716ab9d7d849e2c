"""Tells whether `torch.compile` is tracing the caller, without importing torch."""

import sys


def compiling() -> bool:
    """Never replace this with a quicker function: code compiled before would be compiled again."""
    compiler = sys.modules.get("torch.compiler")
    return compiler is not None and compiler.is_dynamo_compiling()
