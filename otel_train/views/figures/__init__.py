"""The figures of one run, which `RunReport` gathers."""
