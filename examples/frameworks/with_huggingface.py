"""Hugging Face's Trainer on a tiny GPT-2 with random weights. It downloads nothing."""

import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from otel_train.integrations.huggingface import TelemetryCallback

config = GPT2Config(vocab_size=64, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
texts = [{"input_ids": ids, "labels": ids} for ids in torch.randint(64, (320, 16))]

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        num_train_epochs=1,
        gradient_accumulation_steps=2,
        eval_strategy="epoch",
        report_to=[],
    )
    Trainer(
        GPT2LMHeadModel(config),
        arguments,
        train_dataset=texts,
        eval_dataset=texts[:16],
        callbacks=[TelemetryCallback(log_every=10)],
    ).train()
