import sys
import time

import parts
import trl
from datasets import Dataset

model, tokenizer = parts.language_model()
model.save_pretrained(start := f"start-{parts.rank()}")
common = {
    "output_dir": "out",
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "report_to": "none",
    "disable_tqdm": True,
    "max_steps": 24,
    "save_steps": 12,
    "logging_steps": 1,
    "per_device_train_batch_size": 4,
}


def reward(completions, **_):
    parts.work()
    time.sleep(parts.EXTRA_S * parts.rank())
    return [float(len(each)) for each in completions]


if sys.argv[1] == "grpo":
    config = trl.GRPOConfig(
        num_generations=4, max_completion_length=8, steps_per_generation=2, **common
    )
    data = Dataset.from_dict({"prompt": ["a b c", "d e"] * 50})
    trainer = trl.GRPOTrainer(start, reward, config, train_dataset=data, processing_class=tokenizer)
else:
    data = Dataset.from_list([{"prompt": "a b", "chosen": " c d e", "rejected": " f"}] * 192)
    trainer = trl.DPOTrainer(
        start, args=trl.DPOConfig(**common), train_dataset=data, processing_class=tokenizer
    )
    trainer.model.model.embed_tokens.register_forward_pre_hook(parts.work)
metrics = trainer.train().metrics
trainer.save_model("final")
logs = trainer.state.log_history
parts.write(
    steps=trainer.state.global_step,
    samples=round(metrics["train_samples_per_second"] * metrics["train_runtime"]),
    tokens=[each["num_tokens"] for each in logs if "num_tokens" in each][-1],
    runtime_s=metrics["train_runtime"],
    steps_s=sum(each.get("step_time", 0) for each in logs),
)
