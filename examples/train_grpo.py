"""A stock TRL script that ends in a comparison. The lines marked `# Heldout` are all that was added.

heldout run --spending-limit 1.00 --output 'trained/**' --follow -- python train_grpo.py
"""

import argparse
import random
import re

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

from heldout.trl import HeldoutCallback  # Heldout

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--tasks", type=int, default=200, help="held-out tasks")
parser.add_argument("--report-to", nargs="*", default=[], help="your own loggers, such as wandb or mlflow")
args = parser.parse_args()


def task(a: int, b: int) -> dict:
    system = {"role": "system", "content": "Reply with only the final answer."}
    return {"prompt": [system, {"role": "user", "content": f"What is {a} + {b}?"}], "answer": str(a + b)}


def correct(completions: list, answer: list[str], **columns: object) -> list[float]:
    numbers = [re.findall(r"-?\d+", completion[-1]["content"]) for completion in completions]
    return [float(found[-1:] == [expected]) for found, expected in zip(numbers, answer, strict=True)]


# Each pair comes in one order only, so that no held-out sum is trained on with its terms swapped.
pairs = [(a, b) for a in range(100) for b in range(a + 1)]
random.Random(0).shuffle(pairs)
tasks = [task(a, b) for a, b in pairs]

callback = HeldoutCallback()  # Heldout
trainer = GRPOTrainer(
    model=args.model,
    reward_funcs=callback.track(correct, passed=lambda reward: reward == 1),  # Heldout
    callbacks=[callback],  # Heldout
    train_dataset=Dataset.from_list(tasks[args.tasks :]),
    eval_dataset=Dataset.from_list(tasks[: args.tasks]),
    peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
    args=GRPOConfig(
        output_dir="trained",
        max_steps=args.steps,
        learning_rate=3e-4,
        per_device_train_batch_size=32,
        num_generations=8,
        num_generations_eval=1,
        max_completion_length=24,
        gradient_checkpointing=False,
        logging_steps=1,
        report_to=args.report_to,
        use_cpu=not torch.cuda.is_available(),
        # TRL's default is bfloat16 everywhere, which most CPUs emulate very slowly.
        bf16=torch.cuda.is_available(),
    ),
)
trainer.evaluate()  # Heldout: before any update, this is the baseline.
trainer.train()
trainer.evaluate()  # Heldout: and this is the evaluation.
trainer.save_model()
