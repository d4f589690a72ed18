"""What a trial's files in a Harbor job folder say. Fields that are not named here are ignored."""

from datetime import datetime
from typing import Any

from pydantic import BaseModel

from environments.harbor.rewards import NoReward, reward_of

# The model ran out of time or tokens, or refused. After any other exception a reward says nothing about it.
MODELS_OWN = (
    *("AgentTimeoutError", "ContextWindowExceededError", "ContextLengthExceededError", "OutputTokenExceededError"),
    *("OutputLengthExceededError", "AgentSafetyRefusalError", "ContentPolicyViolationError"),
)
_ENVIRONMENT_LIMITS = ("type", "override_cpus", "override_memory_mb", "override_storage_mb", "override_gpus")
_TIME_LIMITS = ("override_timeout_sec", "max_timeout_sec")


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
