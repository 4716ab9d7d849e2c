"""Reads and writes OTLP messages and files."""
