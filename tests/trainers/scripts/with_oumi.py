import os

import parts
import torch
from oumi.core.configs import TrainingParams
from oumi.core.trainers.oumi_trainer import Trainer

from otel_train.integrations.oumi import TelemetryCallback

model, _ = parts.language_model()
model.model.embed_tokens.register_forward_pre_hook(parts.work)
texts = [{"input_ids": ids, "labels": ids} for ids in torch.randint(3, 16, (160, 8))]
parameters = TrainingParams(
    output_dir="out",
    per_device_train_batch_size=4,
    max_steps=20,
    save_steps=10,
    save_final_model=False,
    enable_tensorboard=False,
)
os.makedirs("out/telemetry")
trainer = Trainer(model, None, parameters, texts, callbacks=[TelemetryCallback()])
trainer.train()
timers = trainer.telemetry.state.measurements
parts.write(steps=trainer.state.global_step, seconds={k: sum(v) for k, v in timers.items()})
