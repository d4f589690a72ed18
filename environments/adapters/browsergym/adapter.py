"""BrowserGym. The model reads a page's accessibility tree, and replies with one of the library's own actions."""

import fnmatch
import re
from collections.abc import Iterator
from contextlib import closing
from difflib import get_close_matches
from functools import cached_property
from importlib import import_module, metadata, util
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import Any

from environments import media
from environments.adapters.base import refuse_grader, seeded_tasks
from environments.adapters.browsergym import BrowserGymOptions
from environments.adapters.gyms import SteppedEpisode
from environments.adapters.miniwob.browser import CHROMIUM_VARIABLE, FLAGS, chromium_files, find_chromium
from environments.episodes import (
    Environment,
    EnvironmentFailure,
    Judgement,
    Message,
    Player,
    Reply,
    Task,
    Traits,
    Turn,
)
from environments.graders import Grader
from environments.graders.reading import without_thinking
from runs.protocol.media import text_in

PREFIX, MINIWOB = "browsergym/", "miniwob."
ASKING = "Reply with the one action that comes next."
# Each holds two pages: the task's, and BrowserGym's chat.
OPEN_EPISODES = 8
# The model reads a page's address, which must be the same on every worker. The sandbox has its own /tmp.
PAGES = Path("/tmp/pages")
# BrowserGym's default, and what only newer Chromiums report: every text a second time.
IGNORED_ROLES = ["LineBreak", "InlineTextBox"]
# The most that `setTimeout` takes. BrowserGym's 1,000 seconds could run out while an episode waits for the model.
NO_TIME_LIMIT = 2**31 - 1
# What the page shows, without the ids and positions that do not make it another task.
PAGE_TEXT = """() => [
    document.body.innerText, ...Array.from(document.querySelectorAll("input, textarea"), field => field.value)
].join("\\n").trim()"""
# These have a scripted player, and have been seen to repeat.
SOLVED = ("miniwob.click-button", "miniwob.enter-text", "miniwob.login-user")


class BrowserGym(Environment):
    @classmethod
    def declare(cls, name: str, settings: dict[str, Any]) -> Traits:
        program = find_chromium()
        return BrowserGymOptions.read(settings).traits(
            known_to_repeat=name in SOLVED,
            capacity=OPEN_EPISODES,
            readable=(program, *chromium_files(program)) if program else (),
            variables={CHROMIUM_VARIABLE: program} if program else {},
        )

    def __init__(self, name: str, settings: dict[str, Any], grader: Grader | None) -> None:
        from browsergym.core import _get_global_playwright
        from browsergym.core.action.highlevel import HighLevelActionSet

        refuse_grader(grader, "A BrowserGym task")
        self._options = BrowserGymOptions.read(settings)
        self._ids = [each for part in name.split(",") for each in _task_ids(part.strip(), self._options.entry_point)]
        self._actions = HighLevelActionSet(subsets=self._options.actions, multiaction=False)
        PAGES.symlink_to(str(metadata.distribution("miniwob").locate_file("miniwob/html")))
        self._playwright = _get_global_playwright()
        self._browsers = Browsers(self._playwright.chromium.launch)
        self._playwright.chromium.launch = self._browsers.launch

    def tasks(self, seed: int) -> Iterator[Task]:
        return seeded_tasks(self._task, seed)

    def episode(self, task: Task) -> "BrowserEpisode":
        name, pass_at = task.data["id"], self._options.pass_at
        if pass_at is None and name.startswith(MINIWOB):
            pass_at = 1
        return BrowserEpisode(self._make(name), task.data["seed"], self._actions, pass_at, self._options.screenshot)

    def solution(self, task: Task) -> Player | None:
        return (lambda conversation: _next_action(task.data["id"], conversation)) if task.data["id"] in SOLVED else None

    def close(self) -> None:
        self._playwright.stop()

    @cached_property
    def _page(self) -> Any:
        return self._browsers.launch().new_context().new_page()

    def _make(self, name: str) -> Any:
        import gymnasium

        arguments = self._options.task_kwargs
        if name.startswith(MINIWOB):
            arguments = {"base_url": f"{PAGES.as_uri()}/miniwob/", "episode_max_time": NO_TIME_LIMIT} | arguments
        return gymnasium.make(PREFIX + name, task_kwargs=arguments, action_mapping=self._actions.to_python_code)

    def _task(self, seed: int) -> Task:
        """Only the task's own setup, since a whole reset takes many times as long."""
        name = self._ids[seed % len(self._ids)]
        with closing(self._make(name)) as env:
            task = env.unwrapped.task_entrypoint(seed=seed, **env.unwrapped.task_kwargs)
        try:
            goal, _ = task.setup(self._page)
            return Task(f"{_goal_text(goal)}\n\n{self._page.evaluate(PAGE_TEXT)}", "", {"id": name, "seed": seed})
        finally:
            task.teardown()


class Browsers:
    """BrowserGym starts two browsers at every reset, and has no option that names the program for both.

    This starts the worker's Chromium, once for each set of options. An episode still gets contexts of its own.
    """

    def __init__(self, launch: Any) -> None:
        self._launch, self._program = launch, find_chromium()
        if self._program is None:
            raise EnvironmentFailure(f"BrowserGym needs Chromium. Put it on PATH, or name it in {CHROMIUM_VARIABLE}.")
        self._running: dict[str, Any] = {}

    def launch(self, **options: Any) -> Any:
        browser = self._running.get(repr(options))
        if browser is None or not browser.is_connected():
            flags = [*options.get("args", ()), *FLAGS]
            browser = self._launch(**options | {"executable_path": self._program, "args": flags})
            self._running[repr(options)] = browser
        return SimpleNamespace(new_context=browser.new_context, close=lambda: None)


class BrowserEpisode(SteppedEpisode):
    def __init__(self, env: Any, seed: int, actions: Any, pass_at: float | None, screenshot: bool) -> None:
        super().__init__(pass_at)
        self._env, self._seed, self._actions, self._screenshot = env, seed, actions, screenshot
        self._chat_length = 0
        self._was_idle = False

    def start(self) -> list[Message]:
        seen, _ = self._env.reset(seed=self._seed)
        self._chat_length = len(seen["chat_messages"])
        actions = self._actions.describe(with_long_description=False, with_examples=True).strip()
        return [self._message(seen, f"# Goal\n{_goal_text(seen['goal_object'])}", f"# Actions\n{actions}")]

    def step(self, reply: Reply) -> Turn | Judgement:
        """BrowserGym leaves it to the agent to give up. A model that cannot write an action would never do so."""
        response, was_idle = super().step(reply), self._was_idle
        try:
            self._actions.to_python_code(without_thinking(reply.text))
            self._was_idle = False
        except (ValueError, NameError):
            self._was_idle = True
        if was_idle and self._was_idle and isinstance(response, Turn):
            return self.end("Two replies in a row were not an action.", response)
        return response

    def act(self, text: str) -> tuple[list[Message], float, bool]:
        seen, reward, terminated, truncated, _ = self._env.step(without_thinking(text))
        done = terminated or truncated
        return [] if done else [self._message(seen)], reward, done

    def close(self) -> None:
        self._env.close()

    def _message(self, seen: dict[str, Any], *first: str) -> Message:
        picture = [media.image(seen["screenshot"])] if self._screenshot else []
        return Message(role="user", content=media.content_of([*picture, "\n\n".join((*first, *self._view(seen)))]))

    def _view(self, seen: dict[str, Any]) -> Iterator[str]:
        from browsergym.utils.obs import flatten_axtree_to_str

        news, self._chat_length = seen["chat_messages"][self._chat_length :], len(seen["chat_messages"])
        yield from (f"# Message\n{each['message']}" for each in news if each["role"] == "user")
        if error := seen["last_action_error"]:
            # Playwright's log of its retries depends on the clock.
            yield f"# Error\n{error.partition('Call log:')[0].strip()}"
        if len(titles := seen["open_pages_titles"]) > 1:
            yield "# Tabs\n" + "\n".join(f"{number}: {title}" for number, title in enumerate(titles))
        yield f"# Page\n{flatten_axtree_to_str(seen['axtree_object'], ignored_roles=IGNORED_ROLES)}"
        yield ASKING


def _task_ids(name: str, entry_point: str | None) -> list[str]:
    """A benchmark's module registers its tasks, and is named by the first part of their ids."""
    import gymnasium
    from browsergym.core.registration import register_task

    if entry_point:
        register_task(name, resolve_name(entry_point))
    elif (benchmark := name.partition(".")[0]).isidentifier() and util.find_spec(f"browsergym.{benchmark}"):
        import_module(f"browsergym.{benchmark}")
    known = sorted(each.removeprefix(PREFIX) for each in gymnasium.registry if each.startswith(PREFIX))
    if ids := fnmatch.filter(known, name):
        return ids
    raise EnvironmentFailure(
        f"BrowserGym has no task {name}. Install its benchmark, such as browsergym-miniwob, or set entry_point. "
        f"The nearest: {', '.join(get_close_matches(name, known, n=5, cutoff=0))}."
    )


def _goal_text(goal: Any) -> str:
    if isinstance(goal, str):
        return goal
    if any(part["type"] != "text" for part in goal or ()):
        raise EnvironmentFailure("The task's goal has an image, which this adapter cannot show.")
    return "\n".join(part["text"] for part in goal or ())


def _next_action(name: str, conversation: list[Message]) -> Reply:
    opening = text_in(conversation[0]["content"])
    named, page = re.findall(r'"([^"]*)"', opening.split("\n")[1]), opening.rpartition("# Page\n")[2]
    buttons = re.findall(r"\[(\w+)\] button '(.*?)'", page)
    if name == "miniwob.click-button":
        actions = [f"click({bid!r})" for bid, label in buttons if label == named[0]]
    else:
        fields = zip(re.findall(r"\[(\w+)\] textbox", page), named, strict=True)
        actions = [*(f"fill({bid!r}, {text!r})" for bid, text in fields), f"click({buttons[-1][0]!r})"]
    return Reply(next(iter(actions[sum(each["role"] == "assistant" for each in conversation) :]), ""))
