"""Reads a run from any source."""
