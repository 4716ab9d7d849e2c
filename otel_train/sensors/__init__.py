"""Readings of the GPU and the disk."""
