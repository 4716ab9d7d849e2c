"""Shows a run's verdict: in the log, the terminal, the page and JSON."""
