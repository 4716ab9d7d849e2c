"""Makes a report of what a user has named: a run, traces of torch.profiler, or dumps."""
