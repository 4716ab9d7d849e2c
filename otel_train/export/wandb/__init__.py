"""Writes rank 0's metrics to wandb."""
