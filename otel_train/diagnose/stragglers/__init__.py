"""Finds the ranks that are slower than their peers, and why."""
