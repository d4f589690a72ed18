"""A small Linux desktop, seen in screenshots. Each episode has an X server and a home folder of its own."""

import base64
import re
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from environments.adapters import screens
from environments.adapters.base import Options, refuse_grader, seeded_tasks
from environments.adapters.desktop import ADAPTER
from environments.adapters.desktop.errands import State, errand_at
from environments.adapters.desktop.session import SIZE
from environments.adapters.sandboxed import STARTING_SECONDS, SandboxedProgram
from environments.episodes import (
    Environment,
    EnvironmentFailure,
    Episode,
    Judgement,
    Message,
    Player,
    Reply,
    Task,
    Traits,
    Turn,
    script,
)
from environments.graders import Grader
from environments.graders.reading import without_thinking
from runs.protocol.text import digest_of
from runs.protocol.vocabulary import Outcome
from runs.runtimes.job import Mount

SESSION = Path(__file__).with_name("session.py")
FONTS = ("/etc/fonts", "/var/cache/fontconfig")
OPEN_DESKTOPS, ACTIONS_AT_ONCE = 16, 8
ACTION_SECONDS = 60
ACTIONS = f"{screens.instructions(SIZE)} When you have finished, reply: done"
X_KEYS = {"Enter": "Return", "Backspace": "BackSpace", "Space": "space"}
_DONE = re.compile(r"\bdone\b", re.IGNORECASE)


class Session:
    size = SIZE

    def __init__(self, state: State) -> None:
        fonts = [Mount(Path(path), path) for path in FONTS if Path(path).exists()]
        self._program = SandboxedProgram(SESSION, asdict(state), fonts)
        self._seen = self._program.ask({}, ACTION_SECONDS)

    @property
    def state(self) -> State:
        return State(self._seen["files"], self._seen["settings"])

    def click_at(self, x: int, y: int) -> None:
        self._xdotool("mousemove", str(x), str(y), "click", "--delay", "0", "1")

    def write(self, text: str) -> None:
        self._xdotool("type", "--delay", "0", "--", text)

    def press(self, key: str) -> None:
        self._xdotool("key", X_KEYS.get(key, key.removeprefix("Arrow")))

    def screenshot(self) -> bytes:
        return base64.b64decode(self._seen["png"])

    def close(self) -> None:
        self._program.close()

    def _xdotool(self, *words: str) -> None:
        self._seen = self._program.ask({"xdotool": words}, ACTION_SECONDS)


class DesktopEpisode(Episode):
    def __init__(self, task: Task) -> None:
        self._task, self._errand = task, errand_at(task.data["seed"])
        self._session = Session(self._errand.before)
        self._mistakes = 0

    def start(self) -> list[Message]:
        return [screens.shown(self._session, self._task.prompt)]

    def step(self, reply: Reply) -> Turn | Judgement:
        mistake = screens.act(self._session, text := without_thinking(reply.text))
        if mistake == screens.NO_ACTION and _DONE.search(text):
            return self.stop("The model said that it had finished.")
        self._mistakes = self._mistakes + 1 if mistake else 0
        if self._mistakes > screens.ALLOWED_MISTAKES:
            return self.stop(f"Two actions in a row were invalid. {mistake}")
        return Turn([Message(role="user", content=f"{mistake} {ACTIONS}") if mistake else screens.shown(self._session)])

    def stop(self, reason: str) -> Judgement:
        if self._session.state.is_like(self._errand.after):
            return Judgement(Outcome.PASSED, 1.0, None, f"{reason} The files and settings are as asked.")
        return Judgement(Outcome.FAILED, 0.0, None, f"{reason} The files and settings are not as asked.")

    def close(self) -> None:
        self._session.close()


class Desktop(Environment):
    @classmethod
    def declare(cls, name: str, settings: dict[str, Any]) -> Traits:
        Options.read(settings)
        return Traits(
            deterministic=True,
            executes_replies=True,
            concurrency=ACTIONS_AT_ONCE,
            capacity=OPEN_DESKTOPS,
            timeout_seconds=STARTING_SECONDS + 2 * ACTION_SECONDS,
            readable=FONTS,
        )

    def __init__(self, name: str, settings: dict[str, Any], grader: Grader | None) -> None:
        refuse_grader(grader, "The desktop")
        if problem := ADAPTER.problem(name, settings):
            raise EnvironmentFailure(problem)
        if not ADAPTER.has_programs():
            raise EnvironmentFailure(
                f"The desktop needs {' and '.join(ADAPTER.programs)}. Install them on this worker."
            )

    def tasks(self, seed: int) -> Iterator[Task]:
        return seeded_tasks(_task, seed)

    def episode(self, task: Task) -> DesktopEpisode:
        return DesktopEpisode(task)

    def solution(self, task: Task) -> Player:
        return script(*errand_at(task.data["seed"]).actions, "done")


def _task(seed: int) -> Task:
    """Its id leaves out the screenshot, whose pixels depend on the worker's fonts."""
    errand = errand_at(seed)
    state = f"desktop {digest_of(asdict(errand.before))[:16]}"
    return Task(f"{errand.instruction}\n\n{ACTIONS}", "", data={"seed": seed}, state=state)
