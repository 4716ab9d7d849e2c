"""Follows a run while it is written."""
