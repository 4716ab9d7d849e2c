"""Starts and ends a run, and holds its worker, its watchdog and its link to the other ranks."""
