"""From records to OTLP: on disk, and on the wire."""
