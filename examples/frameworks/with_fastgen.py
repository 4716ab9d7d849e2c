"""A FastGen experiment with tracing. It needs FastGen's data and weights, and a GPU.

From a checkout of FastGen, with this file in it:

python train.py --config=with_fastgen.py
"""

from fastgen.configs.experiments.EDM import config_dmd2_test
from fastgen.utils import LazyCall
from omegaconf import DictConfig

from otel_train.integrations.fastgen import TelemetryCallback


def create_config():
    config = config_dmd2_test.create_config()
    # First, so that other callbacks' work at the end of a step is not in `optimizer_step`.
    telemetry = {"telemetry": LazyCall(TelemetryCallback)(detailed=True)}
    config.trainer.callbacks = DictConfig({**telemetry, **config.trainer.callbacks})
    return config
