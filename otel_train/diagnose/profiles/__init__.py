"""What a trace of torch.profiler tells: its events, their sums, and the checks on those."""
