"""`otel-train run`: tracing for a script that says nothing of it."""

from otel_train.runner.script import run

__all__ = ["run"]
