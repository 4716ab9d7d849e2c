"""Computes the metrics of each window, and merges those of all ranks."""
