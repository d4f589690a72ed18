"""GRPO with Unsloth on GSM8K, ending in a comparison. The lines marked `# Heldout` are all that was added.

It needs a GPU, and has not been run. It was checked against the source of Unsloth 2026.8.19 and TRL 0.24.

pip install unsloth ./client
heldout run --here --output 'trained/**' -- python train_unsloth.py
"""

# Unsloth patches TRL and Transformers, so it comes first.
from unsloth import FastLanguageModel  # isort: skip

import argparse
import re

from datasets import load_dataset
from trl import GRPOConfig, GRPOTrainer

import heldout  # Heldout
from heldout.trl import HeldoutCallback  # Heldout

SYSTEM = "Reason step by step, and end with the final number."
PROMPT_TOKENS, REPLY_TOKENS = 512, 512

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="unsloth/Qwen2.5-1.5B-Instruct")
parser.add_argument("--steps", type=int, default=250)
parser.add_argument("--tasks", type=int, default=400, help="held-out tasks")
args = parser.parse_args()


def task(row: dict) -> dict:
    prompt = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": row["question"]}]
    return {"prompt": prompt, "answer": row["answer"].rpartition("#### ")[2].replace(",", "")}


def is_right(reply: str, answer: str) -> bool:
    numbers = re.findall(r"-?\d+(?:\.\d+)?", reply.replace(",", ""))
    return bool(numbers) and float(numbers[-1]) == float(answer)


def correct(completions: list, answer: list[str], **columns: object) -> list[float]:
    return [float(is_right(each[-1]["content"], right)) for each, right in zip(completions, answer, strict=True)]


def score(phase: str, step: int) -> None:
    """Not `trainer.evaluate()`: Unsloth leaves the model in training mode after each batch, which misleads TRL."""
    FastLanguageModel.for_inference(model)
    for row in gsm8k["test"].select(range(args.tasks)):
        prompt = row["prompt"]
        with heldout.attempt(phase, heldout.task_id(prompt), step=step, input=prompt) as attempt:  # Heldout
            inputs = tokenizer.apply_chat_template(
                prompt, add_generation_prompt=True, return_dict=True, return_tensors="pt"
            ).to(model.device)
            tokens = model.generate(**inputs, max_new_tokens=REPLY_TOKENS, do_sample=False)
            reply = tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
            attempt.result(passed=is_right(reply, row["answer"]), output=reply)  # Heldout


gsm8k = load_dataset("openai/gsm8k", "main").map(task)
model, tokenizer = FastLanguageModel.from_pretrained(
    args.model, max_seq_length=PROMPT_TOKENS + REPLY_TOKENS, load_in_4bit=True
)
model = FastLanguageModel.get_peft_model(model, r=16, lora_alpha=32)

callback = HeldoutCallback()  # Heldout
trainer = GRPOTrainer(
    model=model,
    processing_class=tokenizer,
    reward_funcs=[callback.track(correct, passed=lambda reward: reward == 1)],  # Heldout
    callbacks=[callback],  # Heldout
    train_dataset=gsm8k["train"],
    args=GRPOConfig(
        output_dir="trained",
        max_steps=args.steps,
        learning_rate=1e-5,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=4,
        num_generations=8,
        max_prompt_length=PROMPT_TOKENS,
        max_completion_length=REPLY_TOKENS,
        logging_steps=1,
        report_to="none",
    ),
)
score("baseline", 0)
trainer.train()
trainer.save_model()
score("evaluation", trainer.state.global_step)
