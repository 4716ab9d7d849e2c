"""`otel-train doctor`: checks on the user's own hardware that our answers are right."""

from otel_train.cli.doctor.command import doctor

__all__ = ["doctor"]
