"""Reads Harbor job folders as a run's events."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from environments.harbor.atif import Json, Trajectory, Transcript
from environments.harbor.verdicts import NoReward, reward_of
from heldout.capture.log import MEBIBYTE
from runs.protocol.text import storable
from runs.protocol.vocabulary import HELD_OUT_PHASES, Outcome, Phase, phase_in

# The model ran out of time or tokens, or refused. After any other exception a reward says nothing about it.
MODELS_OWN = (
    *("AgentTimeoutError", "ContextWindowExceededError", "ContextLengthExceededError", "OutputTokenExceededError"),
    *("OutputLengthExceededError", "AgentSafetyRefusalError", "ContentPolicyViolationError"),
)
_ENVIRONMENT_LIMITS = ("type", "override_cpus", "override_memory_mb", "override_storage_mb", "override_gpus")
_TIME_LIMITS = ("override_timeout_sec", "max_timeout_sec")

MAX_FILE_MIB = 256
# Of all that a job folder holds, only these are read.
WANTED = re.compile(r"(.*/)?(config|result|agent/.*(trajectory|subagent).*)\.json", re.DOTALL)
TRAJECTORY = "trajectory.json"
UNFINISHED = "The trial has no readable result.json, so it did not finish."


class _Model(BaseModel):
    name: str


class _Agent(BaseModel):
    name: str
    version: str = "unknown"
    model_info: _Model | None = None


class _Tokens(BaseModel):
    n_input_tokens: int | None = None
    n_output_tokens: int | None = None


class _Rewards(BaseModel):
    rewards: Any = None


class _Exception(BaseModel):
    exception_type: str
    exception_message: str = ""


class _Work(BaseModel):
    # Only in `step_results`.
    step_name: str = ""
    agent_result: _Tokens | None = None
    exception_info: _Exception | None = None


class TrialConfig(BaseModel):
    trial_name: str = ""
    timeout_multiplier: float = 1
    agent_timeout_multiplier: float | None = None
    agent: dict[str, Any] = {}
    environment: dict[str, Any] = {}
    verifier: dict[str, Any] = {}

    @property
    def limits(self) -> dict[str, Any]:
        limits = {name: self.environment.get(name) for name in _ENVIRONMENT_LIMITS}
        limits |= {name: self.agent.get(name) for name in _TIME_LIMITS}
        limits |= {"type": limits["type"] or "docker"}
        limits |= {"timeout_multiplier": self.agent_timeout_multiplier or self.timeout_multiplier}
        return {name: value for name, value in limits.items() if value is not None}


class TrialResult(_Work):
    """A trial's result.json. Fields that are not named here are ignored."""

    task_name: str
    trial_name: str
    task_checksum: str = ""
    # The dataset's name.
    source: str | None = None
    config: TrialConfig = TrialConfig()
    agent_info: _Agent
    verifier_result: _Rewards | None = None
    step_results: list[_Work] | None = None
    started_at: datetime | None = None
    finished_at: datetime | None = None

    @property
    def task_id(self) -> str:
        """With its checksum, so that a task that was edited is never paired with its old self."""
        name = self.task_name.encode()[:200].decode(errors="ignore")
        return f"{name}@{self.task_checksum[:12]}" if self.task_checksum else name

    @property
    def model(self) -> str | None:
        return self.agent_info.model_info.name if self.agent_info.model_info else None

    @property
    def duration_ms(self) -> float | None:
        if not (self.started_at and self.finished_at):
            return None
        return max(self.finished_at.timestamp() - self.started_at.timestamp(), 0) * 1000

    @property
    def exceptions(self) -> list[_Exception]:
        return [work.exception_info for work in self._works if work.exception_info]

    def tokens(self, name: str) -> int | None:
        counts = [getattr(work.agent_result, name, None) for work in self._works]
        known = [count for count in counts if count is not None]
        return sum(known) if known else None

    def reward(self) -> float:
        """Harbor's own mean counts any missing reward as 0. Here that is only so if the model is the cause."""
        rewards = self.verifier_result and self.verifier_result.rewards
        if causes := [each for each in self.exceptions if each.exception_type not in MODELS_OWN]:
            raise NoReward(f"{causes[0].exception_type}: {causes[0].exception_message}")
        if rewards:
            return reward_of(rewards)
        if self.exceptions and not self.config.verifier.get("disable"):
            return 0
        raise NoReward("The trial has no reward.")

    @property
    def _works(self) -> list[_Work]:
        return [self, *(self.step_results or [])]


class NotAJob(ValueError):
    """The message says what is wrong with the folder."""


@dataclass(frozen=True)
class _Trial:
    folder: Path
    phase: Phase
    result: TrialResult
    # If it did not finish, `result` holds only what its config.json names.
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
        side = phase_in(folder.relative_to(root).parts[:-1], phase)
        if folder in results:
            yield _Trial(folder, side, results[folder])
        elif results and results.keys().isdisjoint(folder.parents) and (planned := _planned(folder, by_task)):
            yield _Trial(folder, side, planned, finished=False)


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
