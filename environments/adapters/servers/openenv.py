"""Any OpenEnv server. Tasks come from its task routes if it has them, and else from the seed of a reset."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from random import Random
from typing import Any
from urllib.parse import quote

from environments.adapters.options import refuse_grader
from environments.adapters.seeded import seeded_tasks
from environments.adapters.servers.http import Server, ServerRefused
from environments.adapters.servers.listing import Listing, hidden_state
from environments.adapters.servers.openenv_episode import OpenEnvEpisode, OpenEnvOptions
from environments.adapters.servers.openenv_session import Rejected, Session, capacity_of, free_session
from environments.episodes import Environment, EnvironmentFailure, Player, Split, Task, Traits, script
from environments.graders import Grader
from environments.splits import with_given_split

# How many tasks may look the same without a reset argument, before it counts as dropped.
PROBES = 12


class OpenEnv(Environment):
    """`name` is only a label, since a server has one environment."""

    @classmethod
    def declare(cls, name: str, settings: dict[str, Any]) -> Traits:
        return OpenEnvOptions.read(settings).traits()

    def __init__(self, name: str, settings: dict[str, Any], grader: Grader | None) -> None:
        self._options, self._grader = OpenEnvOptions.read(settings), grader
        if not self._options.questions:
            refuse_grader(grader, "Unless the recipe brings questions, an OpenEnv server")
        self._server = Server(self._options)
        self._action = self._server.ask("/schema")["action"]
        self._listing = None if self._options.questions else self._find_listing()
        self._check_reset()

    def refine(self, declared: Traits) -> Traits:
        capacity = capacity_of(self._server, self._options.sessions)
        return replace(declared, capacity=capacity, concurrency=capacity)

    def tasks(self, seed: int) -> Iterator[Task]:
        if questions := self._options.questions:
            return (Task(each.prompt, each.expected) for each in Random(seed).sample(questions, len(questions)))
        if self._listing:
            return (self._task(place, split) for place, split in self._listing.places(seed))
        return seeded_tasks(lambda drawn: self._task({"seed": drawn}, None), seed)

    def episode(self, task: Task) -> OpenEnvEpisode:
        return OpenEnvEpisode(task, self._options, self._server, self._action, self._grader)

    def solution(self, task: Task) -> Player | None:
        return script(self._grader.right_reply(task.expected)) if self._grader else None

    def close(self) -> None:
        self._server.close()

    def _session(self) -> closing[Session]:
        return closing(free_session(self._server))

    def _task(self, place: dict[str, Any], split: Split | None) -> Task:
        """In a session of its own, like an episode: a server may carry something over from one reset to the next."""
        options = self._options
        with self._session() as session:
            prompt = options.observed(session.ask("reset", options.reset_arguments(place)))
            state = hidden_state(session.ask("state") | place, options.hidden) if options.hidden else ""
        return with_given_split(Task(prompt, "", data=place, state=state), split)

    def _find_listing(self) -> Listing | None:
        try:
            root = "/" + quote(self._server.ask("/list_environments")[0], safe="")
            return Listing(self._server, root, self._options)
        except ServerRefused as refusal:
            # The task routes are optional, and older servers lack them altogether.
            if refusal.status in (404, 501) and not self._options.splits:
                return None
            raise

    def _check_reset(self) -> None:
        listed = next(self._listing.places(0), None) if self._listing else None
        places = [listed[0]] if listed else [{"seed": seed} for seed in range(1, PROBES + 1)]
        resets = [self._options.reset_arguments(place) for place in places]
        if not self._options.questions and self._task(places[0], None) != self._task(places[0], None):
            raise EnvironmentFailure(
                "The server gives different tasks for the same seed or index, so baseline and evaluation cannot be "
                "paired. If only some fields of its observations vary, name the others in show."
            )
        for name in self._options.reset:
            if not any(self._has_effect(name, arguments) for arguments in resets):
                raise EnvironmentFailure(
                    f"The reset argument {name} changes nothing that the server shows, and OpenEnv drops unknown "
                    "ones silently. If it is spelled right, move it to unchecked_reset."
                )

    def _has_effect(self, name: str, arguments: dict[str, Any]) -> bool:
        with self._session() as session:
            whole = self._options.observed(session.ask("reset", arguments))
        with self._session() as session:
            try:
                without = session.ask("reset", {key: value for key, value in arguments.items() if key != name})
            except Rejected:
                return True
        return self._options.observed(without) != whole
