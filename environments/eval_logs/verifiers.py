"""Reads what `vf-eval` saves: traces.jsonl, and the results.jsonl of verifiers 0.1."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from environments.eval_logs.samples import (
    Json,
    NotALog,
    Sample,
    Score,
    Source,
    beside,
    chat_message,
    content_id,
    number,
    rows,
    settings_in,
)

TOOL, REWARD = "verifiers", "reward"
_TOKENS = ("prompt_tokens", "cached_input_tokens", "completion_tokens")


class _Metadata(BaseModel):
    env_id: str | None = None
    model: str | None = None
    sampling_args: Json | None = None


class _Result(BaseModel):
    example_id: int | str | None = None
    prompt: str | list[Json] | None = None
    completion: str | list[Json] | None = None
    answer: Any = None
    info: Any = None
    reward: Any
    metrics: Json | None = None
    error: Json | str | None = None
    is_truncated: bool | None = None
    token_usage: Json | None = None
    tool_defs: Any = None


def read_results(path: Path) -> Iterator[Sample]:
    about = beside(_Metadata, path.with_name("metadata.json"))
    source = Source(TOOL, about.env_id, about.model, settings_in(about.sampling_args), REWARD)
    for row in rows(_Result, path):
        prompt, completion = _messages(row.prompt, "user"), _messages(row.completion, "assistant")
        # Without an answer, what sets a task apart is in its `info`.
        task_id = content_id([each for each in prompt if each.get("role") != "system"], row.answer or row.info or None)
        error, tokens = row.error, row.token_usage or {}
        yield Sample(
            source,
            task_id,
            str(row.example_id),
            _scores((row.metrics or {}) | {REWARD: row.reward}),
            error=str(error.get("error_chain_repr") or error) if isinstance(error, dict) else error,
            expected=None if row.answer in (None, "") else str(row.answer),
            truncated=row.is_truncated,
            fields={
                "messages": prompt + completion,
                "tools": row.tool_defs or None,
                "usage": _usage(tokens.get("input_tokens"), tokens.get("output_tokens")),
            },
        )


class _Error(BaseModel):
    type: str
    message: str


class _Reward(BaseModel):
    score: Any = None
    weight: float = 1


class _Node(BaseModel):
    message: Json


class _Call(BaseModel):
    finish_reason: str | None = None
    usage: Json | None = None


class _Agent(BaseModel):
    config: Json = {}
    trainable: bool = True


class _Outcome(BaseModel):
    ok: bool = False
    errors: list[_Error] = []

    @property
    def problem(self) -> str | None:
        """`errors` also lists those that a retry overcame."""
        if self.ok:
            return None
        return f"{self.errors[-1].type}: {self.errors[-1].message}" if self.errors else "The rollout did not finish."


class _Trace(_Outcome):
    agent: _Agent = _Agent()
    nodes: list[_Node] = []
    calls: list[_Call] = []
    tools: list[Json] = []
    rewards: dict[str, _Reward | None] = {}
    metrics: Json = {}

    @property
    def values(self) -> Json:
        parts = {name: number(each.score) if each else None for name, each in self.rewards.items()}
        weighted = [(parts[name] or 0) * each.weight for name, each in self.rewards.items() if each]
        return self.metrics | parts | {REWARD: sum(weighted) if parts and None not in parts.values() else None}


class _Task(BaseModel):
    data: Json
    key: str | None = None
    hash: str | None = None


class _Run(BaseModel):
    work: Json = {}


class _Episode(_Outcome):
    env: Json = {}
    run: _Run = _Run()
    task: _Task
    traces: list[_Trace]


def read_traces(path: Path) -> Iterator[Sample]:
    for episode in rows(_Episode, path):
        if (work := episode.run.work).get("type") == "train":
            raise NotALog("It holds training rollouts. Only evaluations can be imported.")
        data = episode.task.data
        # The tool's own key may depend on the task's place in its set.
        key = None if episode.task.key == episode.task.hash else episode.task.key
        task_id = content_id(key or {name: data[name] for name in data.keys() - {"idx", "system_prompt"}})
        # As in the tool's own mean, a judge or a simulated user is not scored.
        for trace in [each for each in episode.traces if each.agent.trainable] or episode.traces or [_Trace(ok=True)]:
            config, spent = trace.agent.config, [call.usage for call in trace.calls if call.usage]
            model = config.get("model") and f"{config['model']}{' at step ' + str(work.get('step')) if work else ''}"
            tokens = [sum(number(each.get(name)) or 0 for each in spent) for name in _TOKENS]
            yield Sample(
                Source(TOOL, str(episode.env.get("id", "")), model, settings_in(config.get("sampling")), REWARD),
                task_id,
                str(key or data.get("idx")),
                _scores(trace.values),
                error=trace.problem or episode.problem,
                expected=None if data.get("answer") is None else str(data["answer"]),
                truncated=trace.calls[-1].finish_reason == "length" if trace.calls else None,
                fields={
                    "messages": [chat_message(node.message) for node in trace.nodes] or None,
                    "input": None if trace.nodes else data.get("prompt"),
                    "tools": trace.tools or None,
                    "usage": _usage(tokens[0] + tokens[1], tokens[2]) if spent else None,
                },
            )


def _messages(value: str | list[Json] | None, role: str) -> list[Json]:
    return [{"role": role, "content": value}] if isinstance(value, str) else list(map(chat_message, value or []))


def _scores(values: Json) -> dict[str, Score]:
    return {name: Score(number(value)) for name, value in values.items()}


def _usage(prompt: Any, completion: Any) -> Json:
    counts = {"prompt_tokens": number(prompt), "completion_tokens": number(completion)}
    return {name: int(count) for name, count in counts.items() if count is not None}
