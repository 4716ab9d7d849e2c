"""Explains hangs and deaths."""
