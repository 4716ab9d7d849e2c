"""The view of a running job, for `otel-train watch`."""
