"""Where metrics go: wandb, files and OTLP."""
