"""Turns ended records into spans and metrics, and sends them to OTLP, wandb and files."""
