"""Adds tracing to a Cosmos config. Call `add_tracing(config)` before the trainer is made."""

from cosmos_framework.utils.lazy_config import LazyCall

from otel_train.integrations.cosmos import TelemetryCallback


def add_tracing(config):
    config.trainer.callbacks["telemetry"] = LazyCall(TelemetryCallback)(run_name=config.job.name)
    return config
