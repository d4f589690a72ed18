"""Hosts the environments that people try in the browser, each on a thread of its own."""

import logging
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from typing import Any
from uuid import UUID

from django.conf import settings
from django.db import connection
from django.db.models import QuerySet

from environments import media
from environments.adapters.registry import adapter_named
from environments.episodes import EnvironmentFailure, Split, Task
from environments.graders.judge import Judge
from environments.host.client import HostedEnvironment, HostedEpisode
from environments.splits import distinct_tasks, split_of
from recipes.actions.endpoints import Account
from recipes.models import Play, PlayStatus
from recipes.queries.endpoints import TRIAL_LIMIT
from recipes.requests import Move, PlaySetup
from runs.actions.media import keep_media, release_media
from runs.models import Worker
from runs.protocol.media import media_in
from runs.protocol.text import storable
from runs.queries.media import read_media
from runs.runtimes.folder import JobError
from teams.refusals import Refused
from workers.grader_checks import tokenizer_of, trial_judges
from workers.host import package_store
from workers.outages import RetriedTask
from workers.staging import fetch_files
from workers.storage import read_stored

IDLE_MINUTES = 10
CLOSING_SECONDS = 5
MOST_TURNS = 500
IDLE = f"It was closed after {IDLE_MINUTES} minutes without a move."
INTERRUPTED = "Its worker was interrupted."
NO_REFERENCE = "This environment has no scripted player for this task."
logger = logging.getLogger(__name__)


class Plays:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._threads: dict[UUID, _PlayThread] = {}
        self._lock = threading.Lock()

    def poll(self) -> None:
        with self._lock:
            self._threads = {key: thread for key, thread in self._threads.items() if thread.is_alive()}
            for thread in self._threads.values():
                thread.woken.set()
            unattended = self._worker.plays.exclude(status=PlayStatus.CLOSED).exclude(pk__in=self._threads)
            for play in unattended.only("table", "task_number", "worker", "member"):
                if play.task_number:
                    _close(play.pk, INTERRUPTED)
                else:
                    self._threads[play.pk] = _PlayThread(play)
                    self._threads[play.pk].start()

    def close(self) -> None:
        for thread in list(self._threads.values()):
            thread.closing = True
            thread.woken.set()
            thread.join(CLOSING_SECONDS)


class _PlayThread(threading.Thread):
    def __init__(self, play: Play) -> None:
        super().__init__(name=f"play {play.pk}", daemon=True)
        self._id, self._setup, self._team = play.pk, PlaySetup.model_validate(play.table), play.member.team
        self._account = Account(self._team.id, play.worker_id, TRIAL_LIMIT)
        self.woken = threading.Event()
        self.closing = False

    def run(self) -> None:
        try:
            with (
                tempfile.TemporaryDirectory(prefix="heldout-play-") as folder,
                media.own_folder(),
                self._host(Path(folder)) as hosted,
                trial_judges(self._team, [self._setup.grader], self._account) as judges,
            ):
                reason = self._serve(
                    _PlaySession(hosted, self._setup, Judge(self._setup.grader, judges) if judges else None)
                )
        except (EnvironmentFailure, JobError, Refused, media.MediaError) as failure:
            reason = str(failure)
        except Exception:
            logger.exception("Play %s failed.", self._id)
            reason = INTERRUPTED
        RetriedTask("close a play", lambda: _close(self._id, reason)).attempt()
        connection.close()

    def _host(self, inputs: Path) -> HostedEnvironment:
        source, grader = self._setup.source, self._setup.grader.model_dump(mode="json")
        for item in self._setup.inputs:
            fetch_files(item.files, inputs / item.name, threading.Event(), read_stored)
        if folder := adapter_named(source.adapter).folder:
            (inputs / folder).symlink_to(Path(settings.INPUT_FOLDERS[folder]).resolve())
        tokenize = tokenizer_of(self._setup.model, self._team)
        hosted = HostedEnvironment(
            source.adapter,
            source.name,
            source.settings,
            grader,
            inputs=inputs,
            system_prompt=self._setup.system_prompt,
            store=package_store(self._team.id),
        )
        hosted.tokenize = tokenize
        return hosted

    def _serve(self, session: "_PlaySession") -> str:
        last_move = time.monotonic()
        while time.monotonic() - last_move < IDLE_MINUTES * 60:
            self.woken.clear()
            play = _open(self._id).only("move").first()
            if play is None or self.closing:
                return INTERRUPTED
            if play.move:
                state = storable(session.answer(Move.model_validate(play.move)))
                hashes = {part["sha256"] for part in media_in(state["messages"])}
                keep_media(self._team.id, hashes, media.read_file, owner=self._id)
                # A task set's files are not staged for a play, and a judge is shown them.
                for path in (media.folder() / sha256 for sha256 in hashes if self._setup.grader.judges):
                    # A package can write to the folder, and a link of its making must not be followed.
                    with suppress(FileExistsError), path.open("xb") as file:
                        file.write(read_media(self._team.id, path.name))
                _open(self._id).update(status=PlayStatus.READY, move=None, **state)
                last_move = time.monotonic()
            self.woken.wait(IDLE_MINUTES * 60)
        return IDLE


class _PlaySession:
    def __init__(self, hosted: HostedEnvironment, setup: PlaySetup, judge: Judge | None) -> None:
        self._hosted, self._judge = hosted, judge
        self._max_turns = min(setup.max_turns or MOST_TURNS, MOST_TURNS)
        self._tasks = enumerate(cycle(_playable_tasks(hosted, setup)), 1)
        self._number = 0
        self._episode: HostedEpisode

    def answer(self, move: Move) -> dict[str, Any]:
        """The play's columns after the move."""
        note = self._next_task() if move.next_task else self._reply(move)
        episode = self._episode
        shown = {"messages": _transcript(episode), "tools": episode.tools, "judgement": _judgement(episode)}
        return {"task_number": self._number, "note": note, **shown}

    def _next_task(self) -> str | None:
        if self._number:
            self._hosted.stop([self._episode], "The player went on to the next task.")
        if (numbered := next(self._tasks, None)) is None:
            raise EnvironmentFailure("The environment has no training tasks.")
        self._number = numbered[0]
        [self._episode] = self._hosted.start([numbered[1]])
        return None

    def _reply(self, move: Move) -> str | None:
        episode = self._episode
        reply = self._hosted.advise([episode])[0] if move.reference else move.as_reply(len(episode.replies) + 1)
        if reply is None:
            return None if episode.judgement else NO_REFERENCE
        self._hosted.step([episode], [reply])
        if len(episode.replies) >= self._max_turns:
            self._hosted.stop([episode], f"The limit of {self._max_turns} turns was reached.")
        if self._judge and episode.judgement:
            episode.judgement = self._judge.of_episode(episode)
        return None


def _playable_tasks(hosted: HostedEnvironment, setup: PlaySetup) -> Iterator[Task]:
    """What people see shapes the prompts and graders that they write, so held-out tasks stay out of sight."""
    tasks = distinct_tasks(hosted.tasks(seed=0))
    return (task for task in tasks if setup.source.evaluation_only or split_of(task) is not Split.HELD_OUT)


def _transcript(episode: HostedEpisode) -> list[dict[str, Any]]:
    """Each reply with what it was paid. An opening may hold replies too, so they are matched from the end."""
    messages = [dict(message) for message in episode.messages]
    replies = [message for message in messages if message["role"] == "assistant"]
    for message, reward in zip(reversed(replies), reversed(episode.rewards), strict=False):
        if reward is not None:
            message["reward"] = reward
    return messages


def _judgement(episode: HostedEpisode) -> dict[str, Any] | None:
    if (judgement := episode.judgement) is None:
        return None
    named = {name: getattr(judgement, name) for name in ("outcome", "reward", "answer", "reason")}
    return named | {"expected": episode.task.expected or None}


def _open(play_id: UUID) -> QuerySet[Play]:
    return Play.objects.filter(pk=play_id).exclude(status=PlayStatus.CLOSED)


def _close(play_id: UUID, reason: str) -> None:
    _open(play_id).update(status=PlayStatus.CLOSED, move=None, reason=storable(reason))
    release_media(play_id)
