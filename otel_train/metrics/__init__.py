"""Aggregated metrics, and the places that they go to."""
