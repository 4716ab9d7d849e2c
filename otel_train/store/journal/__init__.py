"""Spans on disk: the format, its writer and its reader."""
