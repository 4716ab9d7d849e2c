"""Readings of the GPU."""
