"""One arm of training.py: `training_arm.py ARM REQUEST FOLDER` leaves its figures in FOLDER/figures.json."""

import json
import resource
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from datasets import Dataset
from trl import GRPOTrainer

from environments.episodes import Reply
from recipes.compile import JobRequest
from runs.protocol.vocabulary import Outcome
from training.adapters import lora_config
from training.chat import Chat
from training.download import download_model
from training.hardware import Hardware, claim_hardware
from training.loop import run_training
from training.policy import Policy, load_policy
from training.samplers.choice import open_sampler
from training.samplers.generate import GenerateSampler
from training.samplers.model import SamplingModel
from training.samplers.tree import TreeSampler
from training.scoring import GREEDY, run_evaluation
from training.session import Session
from training.task_plan import TaskPlan, environment_of, plan_tasks
from training.trainer import grpo_config
from training.workspace import Workspace

Figures = dict[str, Any]


def ceiling(hardware: Hardware, dtype: torch.dtype) -> float:
    """The best rate of a few large products, in operations a second."""
    size = 8192 if hardware.device == "cuda" else 1536
    matrix = torch.randn(size, size, dtype=dtype, device=hardware.device)
    seconds = []
    for _ in range(6):
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / min(seconds)


@contextmanager
def watching(owner: type, name: str, watch: Callable[..., None]) -> Iterator[None]:
    original = getattr(owner, name)

    def watched(*arguments: Any) -> Any:
        watch(*arguments[1:])
        return original(*arguments)

    with patch.object(owner, name, watched):
        yield


@contextmanager
def timing(figures: Figures, steps: int, hardware: Hardware) -> Iterator[None]:
    """Times `train()` in either arm. Ours reports events and saves checkpoints in that time, and stock does not."""
    original = GRPOTrainer.train

    def train(*arguments: Any, **options: Any) -> None:
        wall, cpu = time.perf_counter(), time.process_time()
        original(*arguments, **options)
        figures.update(seconds=(time.perf_counter() - wall) / steps, cpu_seconds=(time.process_time() - cpu) / steps)

    with patch.object(GRPOTrainer, "train", train):
        yield
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    figures["peak_bytes"] = torch.cuda.max_memory_allocated() if hardware.device == "cuda" else resident


@contextmanager
def counting(figures: Figures, steps: int, session: Session) -> Iterator[None]:
    """Counts products with the base weights only. A backward pass through frozen weights costs one forward pass."""
    model = session.policy.model
    body, head = sum(each.numel() for each in model.base_model.layers.parameters()), model.lm_head.weight.numel()
    products: list[int] = []

    def count_update(weights: int) -> Callable[..., None]:
        return lambda _, inputs, output: products.append(2 * weights * output[..., 0].numel())

    with (
        model.base_model.norm.register_forward_hook(count_update(body)),
        model.lm_head.register_forward_hook(count_update(head)),
        watching(TreeSampler, "_numbers", lambda _, nodes: products.append(body * len(nodes))),
        watching(SamplingModel, "logits", lambda rows: products.append(head * len(rows))),
    ):
        yield
    counted = isinstance(session.sampler, TreeSampler) and session.manifest.provenance["update"] == "packed"
    figures["flops"] = 2 * sum(products) / steps if counted else None


def run_heldout(request: JobRequest, tasks: TaskPlan, policy: Policy, folder: Path, figures: Figures) -> None:
    with closing(open_sampler(policy, request.recipe, folder)) as sampler:
        session = Session(request, Workspace("benchmark", folder), tasks, policy, sampler)
        steps = request.settings.steps
        with timing(figures, steps, policy.hardware), counting(figures, steps, session):
            run_training(session)
        run_evaluation(session)
    events = [json.loads(line) for line in (folder / "events.jsonl").read_text().splitlines()]
    figures["passed"] = sum(each.get("outcome") == "passed" and each["phase"] == "evaluation" for each in events)


def run_stock(request: JobRequest, tasks: TaskPlan, policy: Policy, folder: Path, figures: Figures) -> None:
    recipe, settings = request.recipe, request.settings
    chat = Chat(policy.tokenizer, recipe.prompt)

    def reward(completion_ids: list[list[int]], index: list[int], **_: Any) -> list[float | None]:
        replies = [Reply(chat.text(ids), ids[-1] not in policy.stop_ids) for ids in completion_ids]
        episodes = tasks.environment.start([tasks.training[each] for each in index])
        return [judgement.reward for judgement in tasks.environment.step(episodes, replies)]

    prompts = [chat.opening(task.opening) for task in tasks.training]
    options = {
        "save_strategy": "no",
        "chat_template_kwargs": recipe.prompt.template_options,
        # On some GPUs TRL pads for the sake of cuDNN attention, which is off, so padding would only slow it down.
        "pad_to_multiple_of": None,
    }
    trainer = GRPOTrainer(
        model=policy.model,
        processing_class=policy.tokenizer,
        args=grpo_config(recipe, policy.hardware, settings.steps, settings.seed, folder, **options),
        peft_config=lora_config(recipe),
        train_dataset=Dataset.from_dict({"prompt": prompts, "index": range(len(prompts))}),
        reward_funcs=reward,
    )
    with timing(figures, settings.steps, policy.hardware):
        trainer.train()
    session = Session(request, Workspace("benchmark", folder), tasks, policy, GenerateSampler(policy.model))
    rollouts = session.play(tasks.held_out, [None] * len(tasks.held_out), 1, GREEDY)
    figures["passed"] = sum(each.judgement.outcome is Outcome.PASSED for each in rollouts)


def main(arm: str, request: JobRequest, folder: Path) -> None:
    hardware = claim_hardware()
    ceilings = {dtype: ceiling(hardware, dtype) for dtype in (torch.float32, torch.bfloat16)}
    if hardware.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    if arm != "heldout":
        hardware = replace(hardware, dtype=max(ceilings, key=ceilings.__getitem__))
    figures: Figures = {"hardware": str(hardware), "dtype": hardware.dtype_name}
    figures["ceilings"] = {replace(hardware, dtype=dtype).dtype_name: rate for dtype, rate in ceilings.items()}
    policy = load_policy(download_model(request.recipe.model), hardware)
    with environment_of(request.recipe) as environment:
        run_arm = run_heldout if arm == "heldout" else run_stock
        run_arm(request, plan_tasks(request, environment), policy, folder, figures)
    (folder / "figures.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    main(sys.argv[1], JobRequest.model_validate_json(sys.argv[2]), Path(sys.argv[3]))
