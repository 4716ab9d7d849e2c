"""Oumi's own trainer, with our telemetry callback. Needs `pip install oumi`."""

import tempfile

import torch
from oumi.core.configs import TrainingParams
from oumi.core.trainers.oumi_trainer import Trainer
from transformers import GPT2Config, GPT2LMHeadModel

from otel_train.integrations.oumi import TelemetryCallback

config = GPT2Config(vocab_size=64, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
texts = [{"input_ids": ids, "labels": ids} for ids in torch.randint(64, (320, 16))]

with tempfile.TemporaryDirectory() as folder:
    parameters = TrainingParams(
        output_dir=folder, max_steps=20, logging_steps=10, enable_tensorboard=False
    )
    Trainer(
        GPT2LMHeadModel(config),
        None,
        parameters,
        texts,
        callbacks=[TelemetryCallback(include_timer_metrics=True)],
    ).train()
