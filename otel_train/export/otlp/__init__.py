"""Encodes spans and metrics as OTLP, and delivers them."""
