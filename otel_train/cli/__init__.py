"""The `otel-train` command, with a module for each of its commands."""
