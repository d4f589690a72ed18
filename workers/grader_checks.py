"""Tries graders that execute code on the replies that people have sent, one check at a time."""

import logging
import tempfile
import threading
import time
from contextlib import closing
from pathlib import Path
from typing import Any

from django.conf import settings
from django.db import connection

from environments.check.replies import grade_samples, read_samples
from environments.episodes import EnvironmentFailure
from environments.graders.composed import GRADER_INPUT
from environments.hub import team_token
from recipes.actions.grader_checks import FOR_MORE, Job
from recipes.definition import Model
from recipes.models import GraderCheck
from recipes.tokenizing import ReplyTokenizer
from runs.models import Worker
from runs.protocol.text import storable
from runs.runtimes.folder import JobError
from teams.models import Team
from workers.outages import RetriedTask
from workers.staging import fetch_files

MOST_MINUTES = 5
logger = logging.getLogger(__name__)


class GraderChecks:
    def __init__(self, worker: Worker) -> None:
        self._waiting = worker.grader_checks.filter(job__isnull=False).order_by("created_at")
        self._woken = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="grader checks", daemon=True)
        self._closed = False
        self._thread.start()

    def poll(self) -> None:
        if self._waiting.exists():
            self._woken.set()

    def close(self) -> None:
        self._closed = True
        self._woken.set()

    def _serve(self) -> None:
        task = RetriedTask("check a grader", self._check_all)
        while self._woken.wait() and not self._closed:
            self._woken.clear()
            task.attempt()
            connection.close()

    def _check_all(self) -> None:
        while not self._closed and (check := self._waiting.first()):
            ending: dict[str, Any]
            try:
                ending = {"results": self._results(check)}
            except (EnvironmentFailure, JobError) as failure:
                ending = {"problem": str(failure)}
            except Exception:
                logger.exception("Grader check %s failed.", check.pk)
                ending = {"problem": "Its worker was interrupted."}
            self._waiting.filter(pk=check.pk).update(job=None, **storable(ending))

    def _results(self, check: GraderCheck) -> list[dict[str, Any]]:
        job, deadline = Job.model_validate(check.job), time.monotonic() + MOST_MINUTES * 60
        samples, results = read_samples(job.lines, job.grader), []
        with tempfile.TemporaryDirectory(prefix="heldout-check-") as inputs:
            fetch_files(job.files, Path(inputs, GRADER_INPUT), threading.Event())
            with closing(grade_samples(samples, Path(inputs), tokenizer_of(job.model, check.member.team))) as graded:
                for result in graded:
                    results.append(result)
                    if self._closed or not self._waiting.filter(pk=check.pk).exists():
                        raise EnvironmentFailure("Its worker was interrupted.")
                    if time.monotonic() > deadline:
                        done = f"{len(results):,} of {len(samples):,} replies were graded in {MOST_MINUTES} minutes"
                        raise EnvironmentFailure(f"Only {done}, which is the limit. {FOR_MORE}")
        return results


def tokenizer_of(model: Model | None, team: Team) -> ReplyTokenizer | None:
    if model and model.folder in settings.INPUT_FOLDERS:
        return ReplyTokenizer(Path(settings.INPUT_FOLDERS[str(model.folder)]))
    if model and model.revision:
        return ReplyTokenizer(model.id, model.revision, team_token(team) if model.gated else None)
    return None
