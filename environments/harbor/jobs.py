"""Reads Harbor job folders as a run's events."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from environments.harbor.atif import Json, Trajectory, Transcript
from environments.harbor.job_results import TrialConfig, TrialResult
from environments.harbor.rewards import NoReward
from heldout.capture.log import MEBIBYTE
from runs.protocol.text import storable
from runs.protocol.vocabulary import HELD_OUT_PHASES, Outcome, Phase

MAX_FILE_MIB = 256
# Of all that a job folder holds, only these are read.
WANTED = re.compile(r"(.*/)?(config|result|agent/.*(trajectory|subagent).*)\.json", re.DOTALL)
TRAJECTORY = "trajectory.json"
UNFINISHED = "The trial has no readable result.json, so it did not finish."


class NotAJob(ValueError):
    """The message says what is wrong with the folder."""


@dataclass(frozen=True)
class _Trial:
    folder: Path
    phase: Phase
    result: TrialResult
    # Of a trial that did not finish, `result` only says what it was to be.
    finished: bool = True


class Job:
    """Trials under a folder named for a phase are of that phase, and the others of `phase`."""

    def __init__(self, root: Path, phase: Phase) -> None:
        folders = sorted({path.parent for name in ("result.json", "config.json") for path in root.rglob(name)})
        self._trials = list(_trials(root, folders, phase))
        if not self._trials:
            raise NotAJob("It holds no finished trial: no folder has a result.json with a task_name and agent_info.")
        self._results = [trial.result for trial in self._trials if trial.finished]
        self.name = self._trials[0].folder.parent.relative_to(root).name if self._trials[0].folder != root else ""
        rewards = [_reward(trial)[0] for trial in self._trials]
        # No threshold is guessed for partial rewards, and one rule holds for the whole job.
        self._is_pass_or_fail = set(rewards) <= {0, 1, None}
        models = {(trial.phase, trial.result.agent_info.name, trial.result.model) for trial in self._trials}
        self._has_rivals = len(models) > len({(phase, agent) for phase, agent, _ in models})

    @property
    def models(self) -> list[str]:
        return list(dict.fromkeys(result.model for result in self._results if result.model))

    @property
    def datasets(self) -> list[str]:
        return list(dict.fromkeys(result.source for result in self._results if result.source))

    @property
    def agents(self) -> dict[str, str]:
        return {self._harness(result): result.agent_info.version for result in self._results}

    def limits(self) -> dict[str, Any]:
        """Each harness's, where they are not all the same."""
        found: dict[str, Json] = {}
        for trial in self._trials:
            harness, limits = self._harness(trial.result), trial.result.config.limits
            if trial.finished and trial.phase in HELD_OUT_PHASES and found.setdefault(harness, limits) != limits:
                raise NotAJob(f"The trials of {harness} had different limits: {found[harness]} and {limits}.")
        first = next(iter(found.values()), {})
        return first if all(limits == first for limits in found.values()) else found

    def events(self) -> Iterator[Json]:
        numbers = Counter[tuple[str, ...]]()
        for trial in self._trials:
            result = trial.result
            identity = {"phase": trial.phase.value, "task_id": result.task_id, "harness": self._harness(result)}
            numbers[key := tuple(identity.values())] += 1
            yield {
                "kind": "task_completed",
                **identity,
                "attempt": numbers[key],
                **self._outcome(trial),
                **_work(trial),
            }

    def _harness(self, result: TrialResult) -> str:
        """Two models in one harness must not be averaged."""
        name = result.agent_info.name
        return f"{name} ({result.model})" if self._has_rivals and result.model else name

    def _outcome(self, trial: _Trial) -> Json:
        reward, cause = _reward(trial)
        if reward is None:
            return {"outcome": Outcome.ERROR, "message": cause}
        outcome = Outcome.SCORED if not self._is_pass_or_fail else Outcome.PASSED if reward else Outcome.FAILED
        ended = next((each.exception_type for each in trial.result.exceptions), None)
        return {"outcome": outcome, "reward": reward, "message": ended}


def _trials(root: Path, folders: list[Path], phase: Phase) -> Iterator[_Trial]:
    results: dict[Path, TrialResult] = {}
    for folder in folders:
        # An agent's own files may have these names too.
        if results.keys().isdisjoint(folder.parents) and (result := _result(root, folder)):
            results[folder] = result
    # A trial's name is its task's, two underscores and a random ending.
    by_task = {result.trial_name.rpartition("__")[0]: result for result in results.values()}
    for folder in folders:
        named = [Phase(part.lower()) for part in folder.relative_to(root).parts[:-1] if part.lower() in list(Phase)]
        if folder in results:
            yield _Trial(folder, named[0] if named else phase, results[folder])
        elif results and results.keys().isdisjoint(folder.parents) and (planned := _planned(folder, by_task)):
            yield _Trial(folder, named[0] if named else phase, planned, finished=False)


def _result(root: Path, folder: Path) -> TrialResult | None:
    content = _content(folder / "result.json")
    if "task_name" not in content:
        return None
    try:
        return TrialResult.model_validate(content)
    except ValidationError as error:
        first, path = error.errors()[0], (folder / "result.json").relative_to(root)
        raise NotAJob(f"In {path}, {'.'.join(map(str, first['loc']))} is wrong: {first['msg']}.") from None


def _planned(folder: Path, by_task: dict[str, TrialResult]) -> TrialResult | None:
    try:
        config = TrialConfig.model_validate(_content(folder / "config.json"))
    except ValidationError:
        return None
    if not config.trial_name:
        return None
    task, model = config.trial_name.rpartition("__")[0] or config.trial_name, config.agent.get("model_name")
    agent = {"name": str(config.agent.get("name") or config.agent.get("import_path") or "oracle")}
    planned = {"task_name": task, "trial_name": config.trial_name}
    planned |= by_task[task].model_dump(include={"task_name", "task_checksum"}) if task in by_task else {}
    # A result names the model without its provider.
    model_info = {"name": str(model).split("/", 1)[-1]} if model else None
    return TrialResult.model_validate({**planned, "agent_info": {**agent, "model_info": model_info}})


def _reward(trial: _Trial) -> tuple[float | None, str | None]:
    try:
        return (trial.result.reward(), None) if trial.finished else (None, UNFINISHED)
    except NoReward as error:
        return None, str(error)


def _work(trial: _Trial) -> Json:
    result = trial.result
    usage = {"prompt_tokens": result.tokens("n_input_tokens"), "completion_tokens": result.tokens("n_output_tokens")}
    work = {"duration_ms": result.duration_ms, "verifier": result.verifier_result and result.verifier_result.rewards}
    order = {work.step_name: place for place, work in enumerate(result.step_results or [])}
    steps = sorted(trial.folder.glob("steps/*/agent"), key=lambda path: (order.get(path.parent.name, 0), path))
    transcript = Transcript()
    for folder in (trial.folder / "agent", *steps):
        read = _reader(folder, transcript)
        if (folder / TRAJECTORY).exists() and (trajectory := read(TRAJECTORY)):
            try:
                transcript.add(trajectory, read)
            except RecursionError:
                raise NotAJob(f"The subagents of {result.trial_name} are nested too deeply.") from None
    if transcript.turns:
        usage |= {"turns": transcript.turns, "tool_calls": transcript.tool_calls}
    return work | {"usage": usage, "messages": transcript.messages or None}


def _reader(folder: Path, transcript: Transcript) -> Callable[[str], Trajectory | None]:
    files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*.json")}
    seen = set()

    def read(reference: str) -> Trajectory | None:
        # It is relative to the agent's folder, or a path to that folder on the machine that ran the job.
        name = reference.rpartition("/agent/")[2].removeprefix("./")
        if name in seen:
            return None
        seen.add(name)
        try:
            return Trajectory.model_validate(_content(files[name]))
        except (KeyError, ValidationError):
            transcript.messages.append({"role": "note", "content": f"{name} is absent or not ATIF, so it is left out."})
            return None

    return read


def _content(path: Path) -> Json:
    """Empty for a file that is absent or cut short, as a job that was killed leaves them."""
    try:
        content = storable(json.loads(path.read_bytes())) if path.stat().st_size <= MAX_FILE_MIB * MEBIBYTE else None
    except (OSError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}
