"""One epoch of TRL's SFTTrainer on train.jsonl, for tuning.py. It learns only the answers, as gpt-mesh does."""

import datasets
import peft
import trl
from protocol import CASE

options = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "save_strategy": "no"}
options |= {"num_train_epochs": 1, "max_length": 512, "model_init_kwargs": {"dtype": CASE.precision}}
trainer = trl.SFTTrainer(
    CASE.model,
    trl.SFTConfig(**options, **CASE.options),
    train_dataset=datasets.Dataset.from_json("train.jsonl", cache_dir="cache"),
    peft_config=peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"),
)
trainer.train()
trainer.save_model("adapter")
