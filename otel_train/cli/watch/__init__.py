"""`otel-train watch`: a running job in the terminal."""

from otel_train.cli.watch.command import watch

__all__ = ["watch"]
