"""Many runs at once, and the hosts that they blame, for `otel-train runs`."""
