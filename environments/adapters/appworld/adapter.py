"""AppWorld, from the operator's download. The model's code runs in the library's shell, and its tests judge."""

import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any

from environments.adapters.appworld import ADAPTER, OUTPUT_CHARACTERS, TEST_SETS, AppWorldSettings
from environments.adapters.appworld.sandboxes import SECONDS, Sandboxes
from environments.adapters.base import refuse_grader
from environments.adapters.sandboxed import ProgramEnded
from environments.episodes import (
    Environment,
    EnvironmentFailure,
    Episode,
    Judgement,
    Message,
    Player,
    Reply,
    Split,
    Survey,
    Task,
    Traits,
    Turn,
    script,
)
from runs.protocol.vocabulary import Outcome

_BLOCK = re.compile(r"```(?:python3?|py)?[ \t]*\r?\n(.*?)(?:^[ \t]*```|\Z)", re.DOTALL | re.MULTILINE)
ONE_BLOCK = "Reply with one ```python block."
PROMPT = f"""You do errands for me by writing Python that calls my apps' APIs. {ONE_BLOCK} You then see what it \
prints. Variables last from block to block.

- apis.api_docs.show_app_descriptions() lists the apps.
- apis.api_docs.show_api_descriptions(app_name=...) lists an app's APIs.
- apis.api_docs.show_api_doc(app_name=..., api_name=...) describes one. Read that before you call it.
- apis.supervisor.show_account_passwords() has my passwords, with which you log in to an app.
- apis.supervisor.complete_task() ends the errand. If I ask a question, pass only the bare value as answer=.

Many APIs give their results in pages. Ask me nothing, and change nothing that the errand does not need.

I am {{first_name}} {{last_name}}. My email is {{email}}, and my phone number is {{phone_number}}.
The errand: {{instruction}}"""


class Errand(Episode):
    def __init__(self, task: Task, sandboxes: Sandboxes, characters: int) -> None:
        self._task, self._sandboxes, self._characters = task, sandboxes, characters
        self._sandbox = sandboxes.take(task.data["id"])
        self._was_reminded = False

    def start(self) -> list[Message]:
        self._sandbox.ask(task=self._task.data["id"])
        return self._task.opening

    def step(self, reply: Reply) -> Turn | Judgement:
        if reply.truncated:
            return self.stop("The reply was cut off at the token limit.")
        # What a reasoning model only considered is not run.
        if (block := _BLOCK.search(reply.text.rpartition("</think>")[2])) is None:
            if self._was_reminded:
                return self.stop("Two replies in a row had no code.")
            self._was_reminded = True
            return Turn([Message(role="user", content=ONE_BLOCK)])
        self._was_reminded = False
        try:
            result = self._sandbox.ask(code=block[1], characters=self._characters)
        except ProgramEnded:
            return Judgement(Outcome.FAILED, 0.0, None, "The model's code ended its process, or never returned.")
        more = result["length"] - self._characters
        output = result["output"] + (f"\n[{more:,} more characters]" if more > 0 else "")
        turn = Turn([Message(role="user", content=output)])
        return self._judgement("The model ended the errand.", turn) if result["done"] else turn

    def stop(self, reason: str) -> Judgement:
        return self._judgement(reason, None)

    def close(self) -> None:
        self._sandboxes.give_back(self._sandbox)

    def _judgement(self, reason: str, turn: Turn | None) -> Judgement:
        """Some tests pass when nothing is done, so only all of them earn a reward."""
        tests = self._sandboxes.evaluate(self._task.data["id"], self._sandbox)
        outcome = Outcome.PASSED if tests["success"] else Outcome.FAILED
        reason = f"{reason} {tests['passed']} of its {tests['tests']} tests passed."
        return Judgement(outcome, float(tests["success"]), None, reason, turn)


class AppWorld(Environment):
    @classmethod
    def declare(cls, name: str, settings: dict[str, Any]) -> Traits:
        worlds = AppWorldSettings.read(settings).worlds
        # A step may wait for every other episode's evaluation.
        seconds = (worlds + 3) * SECONDS
        return Traits(
            deterministic=True, executes_replies=True, concurrency=worlds, capacity=worlds, timeout_seconds=seconds
        )

    @classmethod
    def survey(cls) -> Survey:
        return Survey(names=list(TEST_SETS))

    def __init__(self, name: str, settings: dict[str, Any], grader: Any) -> None:
        refuse_grader(grader, "AppWorld")
        if problem := ADAPTER.problem(name, settings):
            raise EnvironmentFailure(problem)
        self._data = ADAPTER.data_folder() / "data"
        sets = {"train": Split.TRAINING, "dev": Split.VALIDATION, name: Split.HELD_OUT}
        self._splits = {task: split for listed, split in sets.items() for task in self._listed(listed)}
        self._sandboxes = Sandboxes(self._data)
        # Here pydantic is too old for the settings' model, which `declare` has applied.
        self._characters = int(settings.get("output_characters", OUTPUT_CHARACTERS))

    def tasks(self, seed: int) -> Iterator[Task]:
        return map(self._task, Random(seed).sample(list(self._splits), len(self._splits)))

    def episode(self, task: Task) -> Errand:
        return Errand(task, self._sandboxes, self._characters)

    def solution(self, task: Task) -> Player | None:
        """The test sets come with none. The others' are run as `appworld verify` runs them."""
        path = self._data / "tasks" / task.data["id"] / "ground_truth/compiled_solution.py"
        if not path.exists():
            return None
        code = f"{path.read_text('utf-8')}\nrequester.raise_on_failure = False\nsolution(apis, requester)"
        return script(f"```python\n{code}\n```")

    def _listed(self, name: str) -> list[str]:
        try:
            lines = (self._data / "datasets" / f"{name}.txt").read_text("utf-8-sig").splitlines()
        except OSError:
            advice = "Name the folder in which `appworld download data` was run."
            raise EnvironmentFailure(f"The folder appworld has no data/datasets/{name}.txt. {advice}") from None
        # A tag may follow the id.
        return [line.partition(":")[0].strip() for line in lines if line.strip()]

    def _task(self, task: str) -> Task:
        folder = self._data / "tasks" / task
        try:
            specification = json.loads((folder / "specs.json").read_bytes())
            prompt = PROMPT.format(instruction=specification["instruction"], **specification["supervisor"])
        except (OSError, ValueError, KeyError) as error:
            raise EnvironmentFailure(f"The specs.json of AppWorld's task {task} cannot be read: {error}.") from None
        return Task(prompt, "", data={"id": task}, state=f"apps {_digest(folder / 'dbs')}", split=self._splits[task])


def _digest(folder: Path) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.glob("*.jsonl")))).hexdigest()[:16]
