import sys

import oumi
import oumi.builders.callbacks
import parts
import torch
from oumi.core.configs import TrainingConfig

from otel_train.integrations.oumi import TelemetryCallback

print(sys.argv, oumi, TrainingConfig, TelemetryCallback, torch, parts)
