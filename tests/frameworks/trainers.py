"""The same training under each real trainer, alone or as a rank. Each imports its own on use."""

from pathlib import Path

import torch
import torch.distributed as dist

import otel_train as ot
from tests.frameworks.language import Language, batches, samples


def ranks():
    return dist.get_world_size() if dist.is_initialized() else 1


def huggingface(folder, callbacks=(), resume=None, fails_in=None, **options):
    trainer = huggingface_trainer(folder, callbacks, fails_in, **options)
    trainer.train(resume_from_checkpoint=resume and f"{resume}/checkpoint-3")
    return trainer.model


def huggingface_trainer(folder, callbacks=(), fails_in=None, **options):
    from transformers import Trainer, TrainingArguments

    options = {
        "per_device_train_batch_size": 8,
        "per_device_eval_batch_size": 8,
        "gradient_accumulation_steps": 4,
        "num_train_epochs": 2,
        "learning_rate": 0.01,
        "eval_strategy": "epoch",
        "save_strategy": "epoch",
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": [],
    } | options
    if ranks() > 1:
        options |= {"ddp_backend": "gloo", "ddp_find_unused_parameters": False}
    return Trainer(
        Language(fails_in),
        TrainingArguments(str(folder), **options),
        train_dataset=samples(80 * ranks()),
        eval_dataset=samples(16 * ranks()),
        callbacks=list(callbacks),
    )


def lightning(folder, callbacks=(), resume=None, fails_in=None):
    from lightning.pytorch.callbacks import ModelCheckpoint

    from tests.frameworks.lit import Module, trainer

    module = Module(fails_in)
    saver = ModelCheckpoint(folder, "{step}", save_top_k=-1)
    fitting = trainer([*callbacks, saver], accumulate_grad_batches=4, max_epochs=2, devices=ranks())
    data = batches(10 * ranks()), batches(2 * ranks())
    fitting.fit(module, *data, ckpt_path=resume and f"{resume}/step=3.ckpt")
    return module.model


def accelerate(folder, resume=None, fails_in=None, traced=False, **loading):
    from accelerate import Accelerator, DataLoaderConfiguration

    config = DataLoaderConfiguration(**loading)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4, dataloader_config=config)
    plain = Language(fails_in)
    optimizer = torch.optim.AdamW(plain.parameters(), lr=0.01)
    data = batches(10 * ranks()), batches(2 * ranks())
    model, optimizer, training, held_out = accelerator.prepare(plain, optimizer, *data)
    log = ot.log if traced else lambda **values: None

    def train():
        if resume:
            accelerator.load_state(f"{resume}/0")
            if traced:
                ot.set_step(3)
        for epoch in range(1 if resume else 0, 2):
            model.train()
            for batch in training:
                with accelerator.accumulate(model):
                    accelerator.backward(model(**batch)["loss"])
                    optimizer.step()
                    optimizer.zero_grad()
                log(samples=len(batch["labels"]))
            model.eval()
            for batch in held_out:
                with torch.no_grad():
                    log(loss=accelerator.gather(model(**batch)["loss"]).mean())
            accelerator.save_state(Path(folder, str(epoch)))
            accelerator.wait_for_everyone()

    (ot.instrument(train) if traced else train)()
    return plain
