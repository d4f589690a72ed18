"""Conversations to and from the Agent Trajectory Interchange Format, whose models forbid unknown fields."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from pydantic import BaseModel

from runs.protocol.conversation import Call, TraceMessage, conversation_in, tools_in
from runs.protocol.events import Usage
from runs.protocol.manifest import ResultRow
from runs.protocol.text import storable

SCHEMA_VERSION = "ATIF-v1.6"
Json = dict[str, Any]
_SOURCES = {"system": "system", "developer": "system", "user": "user", "input": "user"}
_RESULTS = ("tool", "function")


def trajectory_of(row: ResultRow, trace: Json, session: str, agent: Json) -> Json:
    """`agent` has a name and a version, and may have a model_name. The trace must not be empty."""
    steps: list[Json] = []
    for said in conversation_in(trace):
        if said.role in _RESULTS and steps and steps[-1]["source"] == "agent":
            steps[-1].setdefault("observation", {"results": []})["results"].append(_result(said, steps[-1]))
        else:
            steps.append(_step(said, len(steps) + 1))
    usage = row.usage or Usage()
    tokens = _known(total_prompt_tokens=usage.prompt_tokens, total_completion_tokens=usage.completion_tokens)
    # Arguments were parsed from a model's text, which may have held NaN.
    return storable(
        {
            "schema_version": SCHEMA_VERSION,
            "session_id": session,
            "agent": _known(**agent, tool_definitions=tools_in(trace) or None),
            "steps": steps,
            "final_metrics": tokens | {"total_steps": len(steps)},
            "extra": row.model_dump(mode="json", include={"phase", "task_id", "attempt", "step", "outcome", "reward"}),
        }
    )


def _step(said: TraceMessage, number: int) -> Json:
    step = {"step_id": number, "source": "agent" if said.is_reply else _SOURCES.get(said.role, "system")}
    extra = _known(role=None if said.is_reply or said.role in _SOURCES else said.role, reward=said.reward)
    extra |= _known(subagent=said.subagent)
    if said.is_reply:
        calls = [_call(call, f"call_{number}_{index}") for index, call in enumerate(said.calls, 1)]
        step |= _known(tool_calls=calls or None, reasoning_content=said.reasoning)
    return step | _known(message=said.text, extra=extra or None)


def _call(call: Call, made_up_id: str) -> Json:
    arguments = call.arguments if isinstance(call.arguments, dict) else {"unreadable": call.arguments}
    return {"tool_call_id": call.id or made_up_id, "function_name": call.name, "arguments": arguments}


def _result(said: TraceMessage, step: Json) -> Json:
    """A result may name only a call of its own step."""
    if said.reward is not None:
        extra = step.setdefault("extra", {})
        extra["reward"] = extra.get("reward", 0) + said.reward
    ids = [call["tool_call_id"] for call in step.get("tool_calls", [])]
    return _known(source_call_id=said.call_id if said.call_id in ids else None, content=said.text)


def _known(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


class _ToolCall(BaseModel):
    tool_call_id: str
    function_name: str
    arguments: Any = {}


class _Reference(BaseModel):
    trajectory_id: str | None = None
    trajectory_path: str | None = None


class _Result(BaseModel):
    source_call_id: str | None = None
    content: Any = None
    subagent_trajectory_ref: list[_Reference] | None = None


class _Observation(BaseModel):
    results: list[_Result] = []


class _Step(BaseModel):
    source: str
    message: Any = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None
    observation: _Observation | None = None
    # Repeats a step of another trajectory, for context.
    is_copied_context: bool | None = None

    @property
    def results(self) -> list[_Result]:
        return self.observation.results if self.observation else []

    def messages(self) -> Iterator[Json]:
        calls = [
            {
                "id": call.tool_call_id,
                "type": "function",
                "function": {"name": call.function_name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
            }
            for call in self.tool_calls or []
        ]
        role = "assistant" if self.source == "agent" else self.source
        yield _known(
            role=role, content=self.message, reasoning_content=self.reasoning_content, tool_calls=calls or None
        )
        for result in self.results:
            yield _known(role="tool", tool_call_id=result.source_call_id, content=result.content)


class _Agent(BaseModel):
    name: str = ""


class Trajectory(BaseModel):
    """As much of any version as a transcript needs."""

    trajectory_id: str | None = None
    agent: _Agent = _Agent()
    steps: list[_Step]
    subagent_trajectories: list["Trajectory"] | None = None
    continued_trajectory_ref: str | None = None


class Transcript:
    """Trajectories as one conversation. A subagent's messages follow the step that called it, and name it."""

    def __init__(self) -> None:
        self.messages: list[Json] = []
        self.turns = self.tool_calls = 0

    def add(self, trajectory: Trajectory, read: Callable[[str], Trajectory | None], subagent: str = "") -> None:
        """`read` gives the trajectory in a file that this one refers to. It gives each file once, so loops end."""
        part: Trajectory | None = trajectory
        while part:
            embedded = {
                each.trajectory_id or place: each for place, each in enumerate(part.subagent_trajectories or [])
            }
            for step in part.steps:
                if step.is_copied_context:
                    continue
                self.messages += (message | _known(subagent=subagent or None) for message in step.messages())
                self.turns += step.source == "agent"
                self.tool_calls += len(step.tool_calls or [])
                for ref in (ref for result in step.results for ref in result.subagent_trajectory_ref or []):
                    called = embedded.pop(ref.trajectory_id, None) if ref.trajectory_id else None
                    if called := called or (read(ref.trajectory_path) if ref.trajectory_path else None):
                        self.add(called, read, called.agent.name or "unnamed")
            for uncalled in embedded.values():
                self.add(uncalled, read, uncalled.agent.name or "unnamed")
            part = read(part.continued_trajectory_ref) if part.continued_trajectory_ref else None
