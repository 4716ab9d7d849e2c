"""The hot path: what the training thread does for each phase."""
