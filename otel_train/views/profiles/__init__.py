"""The report on traces of torch.profiler, alone or beside a run."""
