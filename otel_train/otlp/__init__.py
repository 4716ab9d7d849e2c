"""From records to OTLP, and from there to a collector."""
