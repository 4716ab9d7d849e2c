"""The `otel-train` command, with a module for each of its commands."""

from otel_train.cli.arguments import main

__all__ = ["main"]
