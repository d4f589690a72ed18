"""NeMo Gym. A row of its data is a task, which its own agent plays against its own resources server."""

import json
import os
from collections.abc import Iterator, Sequence
from queue import SimpleQueue
from threading import Thread
from typing import TYPE_CHECKING, Any

from environments.adapters.base import refuse_grader
from environments.adapters.gyms import CUT_OFF, judgement, reaches
from environments.adapters.nemo_gym import NemoGymOptions
from environments.adapters.rows import Row, Rows, field_of, filled, package_file
from environments.episodes import (
    Environment,
    EnvironmentFailure,
    Episode,
    Judgement,
    Message,
    Player,
    Reply,
    Task,
    Tool,
    ToolCall,
    Traits,
    Turn,
    script,
)
from runs.protocol.text import digest_of
from runs.protocol.vocabulary import Outcome

if TYPE_CHECKING:
    from environments.adapters.nemo_gym.servers import Servers
    from environments.graders import Grader

# Each holds two sockets and two threads.
OPEN_EPISODES = 256
THREADS = 32
# The settings of servers that come with NeMo Gym, and have been seen to pay 1 or 0 and to repeat.
_KNOWN = {"pass_at": 1, "deterministic": True}
SHIPPED: dict[str, dict[str, Any]] = {
    "mcqa": _KNOWN | {"reference": "\\boxed{${expected_answer}}"},
    "example_multi_step": _KNOWN
    | {"reference_tool": "extract_synonym_values", "reference": '{"synonym_values": ${expected_synonym_values}}'},
    "example_session_state_mgmt": _KNOWN | {"hidden": ["initial_count"]},
}


def _options(name: str, settings: dict[str, Any]) -> NemoGymOptions:
    return NemoGymOptions.read(SHIPPED.get(name, {}) | settings)


class NemoGym(Environment):
    @classmethod
    def declare(cls, name: str, settings: dict[str, Any]) -> Traits:
        return _options(name, settings).traits(executes_replies=True, concurrency=THREADS, capacity=OPEN_EPISODES)

    def __init__(self, name: str, settings: dict[str, Any], grader: "Grader | None") -> None:
        refuse_grader(grader, "A NeMo Gym resources server")
        # The package's own servers and data then come before NeMo Gym's. It is read on import.
        os.environ["NEMO_GYM_EXTRA_ROOTS"] = os.environ["HELDOUT_PACKAGE"]
        from environments.adapters.nemo_gym.servers import Servers

        options = _options(name, settings)
        self._servers = servers = Servers(name, options)
        if not (options.train_data or options.val_data):
            files = {"train_data": servers.datasets("train"), "val_data": servers.datasets("validation")}
            files = files if any(files.values()) else {"train_data": servers.datasets("example")[:1]}
            if not any(files.values()):
                raise EnvironmentFailure("None of the configuration's data sets is in the package. Set train_data.")
            options = options.model_copy(update=files)
        self._options, self._rows = options, Rows(options, _read, _opening)

    def tasks(self, seed: int) -> Iterator[Task]:
        return self._rows.tasks(seed)

    def episode(self, task: Task) -> "Rollout":
        return Rollout(self._servers, self._rows.row(task), self._options.pass_at)

    def solution(self, task: Task) -> Player | None:
        if self._options.reference is None:
            return None
        text = filled(self._options.reference, self._rows.row(task))
        if (tool := self._options.reference_tool) is None:
            return script(text)
        call = ToolCall(id="call_1", type="function", function={"name": tool, "arguments": text})
        return script(Reply("", tool_calls=[call]), "Done.")


class Rollout(Episode):
    def __init__(self, servers: "Servers", row: Row, pass_at: float | None) -> None:
        self._servers, self._row, self._pass_at = servers, row, pass_at
        self._asked: SimpleQueue[Any] = SimpleQueue()
        self._replies: SimpleQueue[Reply | None] = SimpleQueue()

    def start(self) -> list[Message]:
        Thread(target=self._run, daemon=True).start()
        asked = self._next()
        if isinstance(asked, dict):
            raise EnvironmentFailure("The agent ended the episode without asking the model.")
        messages, self._tools = asked
        return messages

    def tools(self) -> list[Tool]:
        return self._tools

    def step(self, reply: Reply) -> Turn | Judgement:
        self._replies.put(reply)
        asked = self._next()
        if isinstance(asked, dict):
            return self._judgement(asked, CUT_OFF if reply.truncated else None)
        messages = asked[0]
        last = max(place for place, each in enumerate(messages) if each["role"] == "assistant")
        return Turn(messages[last + 1 :])

    def stop(self, reason: str) -> Judgement:
        while True:
            self._replies.put(Reply("", truncated=True))
            if isinstance(asked := self._next(), dict):
                return self._judgement(asked, reason)

    def close(self) -> None:
        self._replies.put(None)

    def _next(self) -> Any:
        if isinstance(asked := self._asked.get(), Exception):
            raise asked
        return asked

    def _run(self) -> None:
        def ask(messages: list[Message], tools: list[Tool]) -> Reply:
            self._asked.put((messages, tools))
            if (reply := self._replies.get()) is None:
                raise EnvironmentFailure("The episode was closed.")
            return reply

        try:
            self._asked.put(self._servers.run(self._row, ask))
        except Exception as error:
            self._asked.put(error)

    def _judgement(self, result: Row, cut_short: str | None) -> Judgement:
        if result.get("mask_sample") or result.get("verification_skipped"):
            cause = result.get("failure_reason") or result.get("failure_kind") or "It was masked, or not verified."
            return Judgement(Outcome.ERROR, None, None, f"NeMo Gym says that the reward is no measurement. {cause}")
        return judgement(result["reward"], reaches(result["reward"], self._pass_at), cut_short)


def _read(name: str) -> Sequence[Row]:
    content = package_file(name).read_bytes()
    rows = []
    for number, line in enumerate(content.decode(json.detect_encoding(content), "surrogateescape").split("\n"), 1):
        try:
            rows += [json.loads(line.encode())] if line.strip() else []
        except ValueError:
            raise EnvironmentFailure(f"Line {number:,} of {name} is not JSON in UTF-8.") from None
    return rows


def _opening(row: Row) -> list[Message]:
    """What tells the task from others. The model gets what the agent makes of it."""
    given = field_of(row, "responses_create_params.input")
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if instructions := row["responses_create_params"].get("instructions"):
        items = [{"role": "system", "content": instructions}, *items]
    return [Message(role=each.get("role", "tool"), content=_text(each.get("content", [each]))) for each in items]


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(part["text"] if "text" in part else f"[{digest_of(part)[:16]}]" for part in content)
    return content or ""
