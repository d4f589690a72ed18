"""A team's own tasks, as an environment of single questions."""

import hashlib
import json
import os
import random
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from environments.episodes import (
    Environment,
    EnvironmentFailure,
    Episode,
    Player,
    QuestionEpisode,
    Reply,
    Task,
    ToolCall,
    Traits,
    script,
)
from environments.graders import Grader, Submission
from environments.task_sets.stored import TASKS_FILE, TASKS_INPUT, StoredTask, further_input
from runs.protocol.vocabulary import Outcome

NO_CALL = "None of these tools can do that."


class TaskSetEnvironment(Environment):
    @classmethod
    def declare(cls, name: str, settings: dict[str, Any]) -> Traits:
        return Traits(deterministic=True)

    def __init__(self, name: str, settings: dict[str, Any], grader: Grader | None) -> None:
        if grader is None:
            raise EnvironmentFailure("A task set has no judgement of its own, so the recipe must name a grader.")
        inputs = Path(os.environ.get("HELDOUT_INPUTS", ""))
        further = inputs / further_input(str(settings.get("sha256")))
        path = (further if further.is_dir() else inputs / TASKS_INPUT) / TASKS_FILE
        content = path.read_bytes() if path.is_file() else b""
        if hashlib.sha256(content).hexdigest() != settings.get("sha256"):
            raise EnvironmentFailure(f"The tasks of {name} are missing, or are not those that the recipe names.")
        self._lines, self._grader = content.splitlines(), grader

    def tasks(self, seed: int) -> Iterator[Task]:
        # Files are often sorted by topic or difficulty, and a run may take only the first tasks.
        for line in random.Random(seed).sample(self._lines, len(self._lines)):
            yield StoredTask.from_line(line).task()

    def episode(self, task: Task) -> Episode:
        if self._grader.reads_columns:
            # As in a Hugging Face dataset, a row that lacks a column has None there.
            task = replace(task, data=task.data | {"columns": dict.fromkeys(self._column_names) | task.data["columns"]})
        return QuestionEpisode(task, self._grader)

    @cached_property
    def _column_names(self) -> list[str]:
        """Without those that a reward function is always given."""
        names = {name for line in self._lines for name in StoredTask.from_line(line).columns}
        return sorted(names - {"answer", "solution", "ground_truth"})

    def solution(self, task: Task) -> Player | None:
        """The file's own solution where it passes, and else the bare answer in the form that the grader asks for."""
        if written := task.data["solution"]:
            grade = self._grader.grade(Submission(written, task.expected, False, task.opening, task.data["columns"]))
            if grade.outcome is Outcome.PASSED:
                return script(written)
        if "tools" in task.data:
            functions = ((each["name"], json.dumps(each["arguments"])) for each in json.loads(task.expected))
            calls = [
                ToolCall(id=f"call_{number}", type="function", function={"name": name, "arguments": arguments})
                for number, (name, arguments) in enumerate(functions, 1)
            ]
            return script(Reply("" if calls else NO_CALL, tool_calls=calls))
        reply = task.expected and self._grader.right_reply(task.expected)
        return script(reply) if reply else None
