"""Any Open Reward Standard server. Tasks are opened by split and index, so their answers stay on the server."""

import json
from collections.abc import Iterator
from contextlib import closing
from typing import Any
from urllib.parse import quote

from environments.adapters.base import refuse_grader
from environments.adapters.observations import content_of_blocks
from environments.adapters.servers import (
    Listing,
    Result,
    Server,
    ServerEpisode,
    ServerOptions,
    as_tool,
    hidden_state,
    server_events,
    task_of,
)
from environments.episodes import Environment, EnvironmentFailure, Message, Player, Task, Traits, script
from environments.graders import Grader
from environments.splits import with_given_split
from runs.protocol.media import Content


class StandardOptions(ServerOptions):
    # The field of a task that `answer_tool` accepts. Only the scripted player reads it.
    answer_field: str | None = None


class OpenRewardStandard(Environment):
    @classmethod
    def declare(cls, name: str, settings: dict[str, Any]) -> Traits:
        return StandardOptions.read(settings).traits()

    def __init__(self, name: str, settings: dict[str, Any], grader: Grader | None) -> None:
        refuse_grader(grader, "An Open Reward Standard server")
        self._options = StandardOptions.read(settings)
        self._server, self._name = Server(self._options), name.lower()
        if self._name not in (names := self._server.ask("/list_environments")):
            raise EnvironmentFailure(f"The server has no environment {name}. It has: {', '.join(names)}.")
        self._listing = Listing(self._server, _root(self._name), self._options)

    def tasks(self, seed: int) -> Iterator[Task]:
        hidden = self._options.hidden
        for place, split in self._listing.places(seed):
            with closing(Session(self._server, self._name)) as session:
                prompt = session.open(place)
            state = hidden_state(self._specification(place), hidden) if hidden else ""
            yield with_given_split(task_of(prompt, place, state), split)

    def episode(self, task: Task) -> ServerEpisode:
        return StandardEpisode(task, self._options, Session(self._server, self._name))

    def solution(self, task: Task) -> Player | None:
        if not (self._options.answer_tool and (field := self._options.answer_field)):
            return None
        if field not in (specification := self._specification(task.data)):
            raise EnvironmentFailure(f"The task has no answer_field {field}. It has: {', '.join(specification)}.")
        return script(str(specification[field]))

    def close(self) -> None:
        self._server.close()

    def _specification(self, place: dict[str, Any]) -> dict[str, Any]:
        return self._server.ask(f"{_root(self._name)}/task", place)["task"]


class Session:
    def __init__(self, server: Server, name: str) -> None:
        self._server, self._name = server, name
        answer = server.text("/create_session", {})
        # The SDK answers with events, and the specification with JSON.
        self._id = dict(server_events(answer)).get("task_id") or json.loads(answer)["sid"]

    def open(self, place: dict[str, Any]) -> Content:
        """Returns the prompt."""
        self._server.ask("/create", {"env_name": self._name, **place}, session=self._id)
        return content_of_blocks(self.read("prompt"))

    def read(self, route: str) -> Any:
        return self._server.ask(f"{_root(self._name)}/{route}", session=self._id)

    def call(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        stream = self._server.text(f"{_root(self._name)}/call", {"name": name, "input": arguments}, session=self._id)
        events = server_events(stream)
        if "end" not in (last := dict(events)):
            raise EnvironmentFailure(f"The server's tool {name} failed: {last.get('error', 'it gave no result'):.500}")
        return json.loads("".join(data for event, data in events if event in ("chunk", "end")))

    def close(self) -> None:
        self._server.text("/delete", {}, session=self._id)
        self._server.text("/delete_session", {}, session=self._id)


class StandardEpisode(ServerEpisode):
    def __init__(self, task: Task, options: ServerOptions, session: Session) -> None:
        super().__init__(task, options)
        self._session = session

    def start(self) -> list[Message]:
        prompt = self._session.open(self.task.data)
        tools = [as_tool(tool) for tool in self._session.read("task_tools")["tools"]]
        return self.begin(prompt, tools, self._options.answer_tool)

    def call(self, name: str, arguments: dict[str, Any]) -> Result:
        answer = self._session.call(name, arguments)
        if not answer["ok"]:
            return Result(answer["error"])
        output = answer["output"]
        return Result(content_of_blocks(output["blocks"]), output.get("reward"), bool(output.get("finished")))

    def close(self) -> None:
        self._session.close()


def _root(name: str) -> str:
    return f"/{quote(name, safe='')}"
