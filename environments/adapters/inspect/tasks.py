"""Finds and loads Inspect's tasks, and reads their samples."""

import os
from pathlib import Path
from typing import Any

from inspect_ai import Task, list_tasks
from inspect_ai._eval.loader import load_tasks
from inspect_ai._util.registry import registry_find
from inspect_ai.dataset import Sample as OwnSample
from inspect_ai.util import registry_info

from environments.adapters.samples import Sample, question_in
from environments.episodes import EnvironmentFailure

# With only these, the right reply to a sample is known.
PLAIN_SOLVERS = {"generate", "system_message", "prompt_template", "use_tools", "chain_of_thought", "multiple_choice"}
REPLIES = {"match": "{}", "includes": "{}", "exact": "{}", "f1": "{}", "choice": "ANSWER: {}"}


def task_names() -> list[str]:
    """Those of the folder, which Inspect reads without running them, and those that distributions register."""
    files = [f"{each.file}@{each.name}" for each in list_tasks(root_dir=Path(os.environ["HELDOUT_PACKAGE"]))]
    return sorted([*files, *(registry_info(each).name for each in registry_find(lambda info: info.type == "task"))])


def load_task(name: str, args: dict[str, Any]) -> Task:
    """`name` is as `inspect eval` takes it."""
    tasks = load_tasks([name], args)
    if len(tasks) != 1:
        raise EnvironmentFailure(f"{name} names {len(tasks)} tasks, and not one. There are: {', '.join(task_names())}.")
    [task] = tasks
    kinds = {spec.type for spec in (task.sandbox, *(sample.sandbox for sample in task.dataset)) if spec} - {"local"}
    if kinds:
        raise EnvironmentFailure(f"{name} needs a {kinds.pop()} sandbox, and a package has only Inspect's local one.")
    if not task.scorer:
        raise EnvironmentFailure(f"{name} has no scorer, so it gives no reward.")
    if task.sample_source:
        raise EnvironmentFailure(f"{name} makes its samples as it runs, so none can be held out.")
    return task


def sample_of(own: OwnSample) -> Sample:
    data = own.model_dump(mode="json", exclude={"id": True, "input": {"__all__": {"id"}}}, fallback=str)
    targets = _targets(own)
    if own.choices:
        # A task may shuffle them, and the question is still the same.
        letters = {chr(ord("A") + index): choice for index, choice in enumerate(own.choices)}
        targets = [letters.get(target, target) for target in targets]
    question = "\n".join([question_in(data["input"]), *sorted(own.choices or ())])
    return Sample(own, question, next(iter(targets), ""), data)


def right_reply(task: Task, own: OwnSample) -> str | None:
    try:
        steps = list(task.solver) if hasattr(task.solver, "__getitem__") else [task.solver]
        [scorer], solvers = map(_short_name, task.scorer), set(map(_short_name, steps))
    except ValueError:
        return None
    targets = _targets(own)
    if scorer not in REPLIES or not solvers <= PLAIN_SOLVERS or not any(targets):
        return None
    return REPLIES[scorer].format(",".join(targets) if scorer == "choice" else targets[0])


def _targets(own: OwnSample) -> list[str]:
    return [own.target] if isinstance(own.target, str) else list(own.target)


def _short_name(step: object) -> str:
    return str(registry_info(step).name).removeprefix("inspect_ai/")
