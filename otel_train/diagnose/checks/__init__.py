"""The checks: each is a pure function from `Evidence` to what it finds."""
