"""Trains a tiny model with Transformers' own TensorBoard logging, and writes more with torch and tensorboardX."""

import json
from pathlib import Path

import tensorboardX
import torch
from torch.utils.tensorboard import SummaryWriter
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 8
settings = {"max_steps": 3, "logging_steps": 1, "save_strategy": "no", "use_cpu": True}
arguments = TrainingArguments("out", report_to="tensorboard", include_num_input_tokens_seen="all", **settings)
trainer = Trainer(LlamaForCausalLM(LlamaConfig(vocab_size=4, **sizes)), arguments, train_dataset=rows)
trainer.train()
Path("losses.json").write_text(json.dumps([each["loss"] for each in trainer.state.log_history if "loss" in each]))

with SummaryWriter("torch") as writer:
    for step in range(3):
        writer.add_scalar("critic/score", step / 4, step)
        writer.add_scalar("tensor", step / 4, step, new_style=True)
        writer.add_scalar("double", step / 10, step, new_style=True, double_precision=True)
        writer.add_scalars("pair", {"a": step, "b": -step}, step)
    writer.add_histogram("weights", torch.arange(9.0), 0)
    writer.add_text("long", "x" * 300_000, 0)
    writer.add_scalar("größe", float("nan"), 7)
with tensorboardX.SummaryWriter("x") as writer:
    writer.add_scalar("from_x", 1.5, 2**40)
