"""Tries graders that execute code or ask a judge on the replies that people have sent, one check at a time."""

import logging
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from django.conf import settings
from django.db import connection

from environments.check.replies import grade_samples, read_samples
from environments.episodes import EnvironmentFailure
from environments.graders.composed import GRADER_INPUT
from environments.graders.judge_models import JudgeModels
from environments.graders.spec import GraderSpec
from environments.host import process
from environments.hub import team_token
from recipes.actions.endpoints import Account
from recipes.actions.grader_checks import FOR_MORE, Job
from recipes.definition import Model
from recipes.hub import facts_of
from recipes.models import GraderCheck
from recipes.queries.endpoints import judge_endpoints
from recipes.tokenizing import ReplyTokenizer
from runs.models import Worker
from runs.protocol.endpoints import Chat, ChatFailed, ChatReply, ChatRequest, LimitReached, endpoint_name
from runs.protocol.text import storable
from runs.runtimes.environment import DOWNLOADS, PROXIES, inherited, worker_model_cache
from runs.runtimes.folder import JobError
from teams.models import Team
from teams.refusals import Refused
from workers.outages import RetriedTask
from workers.staging import fetch_files
from workers.storage import read_stored

MOST_MINUTES = 5
# Outside a run, a local judge has no slot and no GPU, and takes its memory from the runs.
MOST_JUDGE_PARAMETERS = 2 * 10**9
logger = logging.getLogger(__name__)


class GraderChecks:
    def __init__(self, worker: Worker) -> None:
        self._waiting = worker.grader_checks.filter(job__isnull=False).order_by("created_at")
        self._worker_id = worker.id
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
            job = Job.model_validate(check.job)
            account = Account(check.member.team_id, self._worker_id, job.spending_limit)
            try:
                ending = {"results": self._results(check, job, account)}
            except (EnvironmentFailure, JobError, Refused) as failure:
                ending = {"problem": str(failure)}
            except Exception:
                logger.exception("Grader check %s failed.", check.pk)
                ending = {"problem": "Its worker was interrupted."}
            self._waiting.filter(pk=check.pk).update(job=None, cost=account.spent, **storable(ending))

    def _results(self, check: GraderCheck, job: Job, account: Account) -> list[dict[str, Any]]:
        team, deadline = check.member.team, time.monotonic() + MOST_MINUTES * 60
        samples, results = read_samples(job.lines, job.grader), []
        with tempfile.TemporaryDirectory(prefix="heldout-check-") as inputs:
            fetch_files(job.files, Path(inputs, GRADER_INPUT), threading.Event(), read_stored)
            with (
                trial_judges(
                    team, list({id(each.grader): each.grader for each in samples}.values()), account
                ) as judges,
                closing(grade_samples(samples, Path(inputs), tokenizer_of(job.model, team), judges)) as graded,
            ):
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


@contextmanager
def trial_judges(team: Team, graders: list[GraderSpec], account: Account) -> Iterator[Chat | None]:
    """For a check or a play, where a request that the limit does not allow is an error like any other."""
    if not (names := {name for grader in graders for name in grader.judge_models}):
        yield None
        return
    for hub_id, _, revision in (name.partition("@") for name in names if endpoint_name(name) is None):
        size = facts_of(Model(id=hub_id, revision=revision, gated=True), team.id).parameters
        if size is None or size > MOST_JUDGE_PARAMETERS:
            sentence = f"Outside a run, a worker loads only judges of up to {MOST_JUDGE_PARAMETERS:,} parameters."
            raise Refused(f"{sentence} Try {hub_id} with `heldout grade`, on a machine that can hold it.")
    # Its client takes half a second to import, which most workers never need.
    from workers.endpoints import MeteredChat

    own = {"CUDA_VISIBLE_DEVICES": "", "HF_TOKEN": team_token(team) or ""} | worker_model_cache()
    with (
        closing(MeteredChat(team, judge_endpoints(team, graders), account)) as endpoints,
        closing(JudgeModels(graders, endpoints, process.environment(inherited(*DOWNLOADS, *PROXIES) | own))) as models,
    ):

        def chat(model: str, request: ChatRequest) -> ChatReply:
            try:
                return models(model, request)
            except LimitReached as limit:
                raise ChatFailed(str(limit)) from None

        yield chat
