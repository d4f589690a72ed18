"""NeMo Gym. A row of its data is a task, which its own agent plays against its own resources server."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from environments.adapters.base import refuse_grader
from environments.adapters.model_calls import LoopEpisode, judged
from environments.adapters.nemo_gym import NemoGymOptions
from environments.adapters.rows import Row, Rows, field_of, filled, package_file
from environments.episodes import (
    Environment,
    EnvironmentFailure,
    Judgement,
    Message,
    Player,
    Reply,
    Survey,
    Task,
    ToolCall,
    Traits,
    script,
)
from runs.protocol.text import digest_of
from runs.protocol.vocabulary import Outcome

if TYPE_CHECKING:
    from environments.graders import Grader

# Each holds two sockets.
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

    @classmethod
    def survey(cls) -> Survey:
        return Survey(_own_servers() or list(SHIPPED))

    def __init__(self, name: str, settings: dict[str, Any], grader: "Grader | None") -> None:
        refuse_grader(grader, "A NeMo Gym resources server")
        # The package's own servers and data then come before NeMo Gym's. It is read on import.
        os.environ["NEMO_GYM_EXTRA_ROOTS"] = str(_package())
        from environments.adapters.nemo_gym.servers import Servers

        options = _options(name, settings)
        self._servers = servers = Servers(name, options)
        if not (options.train_data or options.val_data):
            options = options.model_copy(update=_configured_data(name, servers.datasets))
        self._options, self._rows = options, Rows(options, _read, _opening)

    def tasks(self, seed: int) -> Iterator[Task]:
        return self._rows.tasks(seed)

    def episode(self, task: Task) -> LoopEpisode:
        return LoopEpisode(partial(self._play, self._rows.row(task)))

    def solution(self, task: Task) -> Player | None:
        if self._options.reference is None:
            return None
        text = filled(self._options.reference, self._rows.row(task))
        if (tool := self._options.reference_tool) is None:
            return script(text)
        call = ToolCall(id="call_1", type="function", function={"name": tool, "arguments": text})
        return script(Reply("", tool_calls=[call]), "Done.")

    async def _play(self, row: Row, episode: LoopEpisode) -> Judgement:
        result = await self._servers.run(row, episode)
        if result.get("mask_sample") or result.get("verification_skipped"):
            cause = result.get("failure_reason") or result.get("failure_kind") or "It was masked, or not verified."
            return Judgement(Outcome.ERROR, None, None, f"NeMo Gym says that the reward is no measurement. {cause}")
        return judged(result["reward"], self._options.pass_at, f"The resources server paid {result['reward']:g}.")


def _configured_data(name: str, datasets: Callable[[str], list[str]]) -> dict[str, list[str]]:
    """NeMo Gym's own servers come without their data, but for an example. A team's must have what it names."""
    files = {"train_data": datasets("train"), "val_data": datasets("validation")}
    paths = [path for each in files.values() for path in each]
    if paths and (name in _own_servers() or any((_package() / path).exists() for path in paths)):
        return files
    if not datasets("example"):
        raise EnvironmentFailure("The configuration names no data that is in the package. Set train_data.")
    return {"train_data": datasets("example")[:1]}


def _package() -> Path:
    return Path(os.environ["HELDOUT_PACKAGE"])


def _own_servers() -> list[str]:
    return sorted(path.parent.name for path in _package().glob("resources_servers/*/configs"))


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
