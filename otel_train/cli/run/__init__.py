"""`otel-train run`: tracing for a script that says nothing of it."""
