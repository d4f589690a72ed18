"""Collects a teacher's rollouts on training tasks, for a warm start.

This comes before the job's own model is loaded, so that a local teacher has the memory and the sampler to itself.
"""

import asyncio
import gc
import logging
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import wait
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import torch
from pydantic import BaseModel, ValidationError
from transformers import AutoTokenizer

from environments import media
from environments.episodes import Task
from recipes.compile import MAX_SEED, JobRequest
from recipes.definition import THINKING_SWITCH, WARM_START_FOLDER, Example, Prompt, WarmStart, to_imitate
from runs.protocol.endpoints import CONCURRENCY, ChatReply
from runs.protocol.manifest import RolloutCounts, TeacherRecord
from runs.protocol.vocabulary import Outcome
from training.endpoints import EndpointPolicy
from training.episodes import EpisodeDriver, EpisodePolicy, TokenPolicy
from training.hardware import Hardware
from training.policy import Policy, load_policy
from training.rollouts import Group
from training.samplers.choice import open_sampler, uses_vllm
from training.session import BATCH, BaseSession
from training.task_plan import TaskPlan, mixed_tasks
from training.workspace import JobFailure, Stopped, Workspace, write_output

logger = logging.getLogger(__name__)

COLLECTED = f"{WARM_START_FOLDER}/teacher.json"
QUALIFICATION_TASKS = 32
# So many errors in a row are an outage, which a resumed run can wait out.
MOST_ERRORS = 32
# The file is written whole, so the time between saves grows with it, as a share of the time so far.
SAVE_SECONDS, SAVE_SHARE = 5, 1 / 20


class Attempt(BaseModel):
    task_id: str
    outcome: Outcome
    reason: str
    # If it passed.
    example: Example | None = None


class Collected(BaseModel):
    teacher: TeacherRecord
    is_complete: bool = False
    # By their seeds.
    attempts: dict[str, Attempt] = {}
    # An endpoint's, by their requests. They outlast an attempt that a stop or an error broke off.
    replies: dict[str, ChatReply] = {}

    @classmethod
    def read(cls, outputs: Path) -> "Collected":
        return cls.model_validate_json((outputs / COLLECTED).read_bytes())

    @property
    def examples(self) -> list[Example]:
        """In an order that does not depend on which finished first."""
        return [each.example for _, each in sorted(self.attempts.items()) if each.example]

    def record(self, kept: int) -> TeacherRecord:
        errors, replies = sum(each.outcome is Outcome.ERROR for each in self.attempts.values()), self.replies.values()
        counts = RolloutCounts(tried=len(self.attempts), errors=errors, passed=len(self.examples), kept=kept)
        if self.teacher.served:
            counts.cost = float(sum(each.cost for each in replies))
            counts.cost_is_bound = any(each.prompt_tokens is None for each in replies)
        return self.teacher.model_copy(update={"rollouts": counts})


def collect(request: JobRequest, workspace: Workspace, tasks: TaskPlan, student: Path, hardware: Hardware) -> None:
    """Leaves `COLLECTED` among the outputs, however it ends."""
    plan = request.recipe.warm_start
    assert plan
    count = min(plan.examples, QUALIFICATION_TASKS) if request.qualification else plan.examples
    # Another order than the later steps', as for reference solutions.
    drawn = mixed_tasks(request, tasks, MAX_SEED - request.settings.seed, count)
    distinct = list({(task.environment, task.id): task for task in drawn}.values())
    teacher = workspace.teachers["warm_start"].record.model_copy(update={"task_ids": sorted({t.id for t in distinct})})
    collected = _inherited(workspace, teacher) or Collected(teacher=teacher)
    write_output(workspace.outputs, COLLECTED, collected)
    if collected.is_complete:
        return
    logger.info("Teacher: %s tries %d training tasks.", plan.teacher, len(distinct))
    with _open_session(request, workspace, tasks, student, hardware, collected) as session:
        _Collector(session, plan, collected).run(distinct)
    del session
    gc.collect()
    torch.cuda.empty_cache()


def _inherited(workspace: Workspace, teacher: TeacherRecord) -> Collected | None:
    if workspace.earlier is None:
        return None
    with suppress(OSError, ValidationError):
        saved = Collected.read(workspace.earlier)
        require_same_files(saved.teacher, teacher)
        if not saved.is_complete:
            saved.attempts = {seed: each for seed, each in saved.attempts.items() if each.outcome is not Outcome.ERROR}
        logger.info("Teacher: %d attempts are taken over from the earlier run.", len(saved.attempts))
        return saved
    return None


def require_same_files(earlier: TeacherRecord, now: TeacherRecord) -> None:
    if earlier.digest != now.digest:
        raise JobFailure(f"The files of the teacher {now.model} have changed. Launch the recipe afresh.")


def load_teacher(folder: Path, hardware: Hardware, on_host: bool = False, with_encoders: bool = False) -> Policy:
    try:
        return load_policy(folder, hardware, on_host=on_host, with_encoders=with_encoders)
    except JobFailure as failure:
        raise JobFailure(str(failure).replace("The model", "The teacher", 1)) from failure


@contextmanager
def _open_session(
    request: JobRequest, workspace: Workspace, tasks: TaskPlan, student: Path, hardware: Hardware, collected: Collected
) -> Iterator[BaseSession]:
    with ExitStack() as opened:
        policy_for: Callable[[Prompt], EpisodePolicy]
        if folder := workspace.teachers["warm_start"].folder:
            policy = load_teacher(folder, hardware, uses_vllm(hardware.device), bool(request.recipe.media))
            plain = request.recipe.trainer.model_copy(update={"method": "lora", "lora_rank": 1})
            unsized = request.recipe.prompt.model_copy(update={"processor_options": {}})
            recipe = request.tuned_recipe.model_copy(update={"trainer": plain, "distillation": None, "prompt": unsized})
            sampler = opened.enter_context(closing(open_sampler(policy, recipe, workspace.outputs)))
            session = opened.enter_context(closing(BaseSession(request, workspace, tasks, sampler)))
            session.batch, context = BATCH[hardware.device], min(policy.context, sampler.context)
            # The limit on a reply was set for the student, so the teacher thinks only if the student does.
            template = AutoTokenizer.from_pretrained(student, trust_remote_code=False).chat_template
            options = {} if THINKING_SWITCH in str(template) else {THINKING_SWITCH: False}

            def policy_for(prompt: Prompt) -> EpisodePolicy:
                # The processor's options are the student's.
                changes = {"template_options": options | prompt.template_options, "processor_options": {}}
                own = prompt.model_copy(update=changes)
                return TokenPolicy(policy.chat(own), session.workers, policy.stop_ids, context)
        else:
            session = opened.enter_context(closing(BaseSession(request, workspace, tasks)))
            session.batch = CONCURRENCY

            def policy_for(prompt: Prompt) -> EpisodePolicy:
                return EndpointPolicy(collected.teacher.model, prompt, bought=collected.replies)

        for name, each in session.recipes.items():
            session.episodes[name] = EpisodeDriver(tasks.environments[name], policy_for(each.prompt))
        yield session


class _Collector:
    """After a stop or a failure it begins no attempt, and waits for those that are being paid for."""

    def __init__(self, session: BaseSession, plan: WarmStart, collected: Collected) -> None:
        self._session, self._plan, self._collected = session, plan, collected
        self._stopping, self._errors = False, 0
        self._failure: Exception | None = None

    def run(self, tasks: list[Task]) -> None:
        queue, began = iter(tasks), time.monotonic()
        usual = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_stopping", True))
        try:
            workers, saved = (
                [self._session.workers.submit(self._work(queue)) for _ in range(self._session.batch)],
                began,
            )
            while wait(workers, timeout=1).not_done:
                if self._stopping or (now := time.monotonic()) - saved > max(SAVE_SECONDS, SAVE_SHARE * (now - began)):
                    self._save()
                    saved = time.monotonic()
            self._collected.is_complete = bool(self._collected.examples) and not (self._stopping or self._failure)
            self._save()
        finally:
            signal.signal(signal.SIGTERM, usual)
        if self._stopping:
            raise Stopped
        if self._failure:
            raise self._failure
        if not self._collected.is_complete:
            raise JobFailure(_nothing_passed(self._collected.teacher.model, self._collected.attempts))

    def _save(self) -> None:
        # Copied, because other threads add to them.
        collected = self._collected
        copy = collected.model_copy(update={"attempts": collected.attempts.copy(), "replies": collected.replies.copy()})
        write_output(self._session.workspace.outputs, COLLECTED, copy)
        logger.info("Teacher: %d of %d attempts have passed.", len(copy.examples), len(copy.attempts))

    async def _work(self, queue: Iterator[Task]) -> None:
        try:
            for task in queue:
                for number in range(self._plan.teacher_attempts):
                    if self._stopping or self._failure:
                        return
                    seed = f"{self._session.settings.seed}:{task.environment or ''}:{task.id}:{number}"
                    if (self._collected.attempts.get(seed) or await self._attempt(task, seed)).example:
                        break
        except Exception as error:  # `run` raises it, once the other attempts are saved.
            self._failure = self._failure or error

    async def _attempt(self, task: Task, seed: str) -> Attempt:
        group = Group(task, 1, self._plan.teacher_temperature, seed)
        [[rollout]] = await asyncio.wrap_future(self._session.start([group], [None]))
        judgement, episode = rollout.judgement, rollout.episode
        attempt = Attempt(task_id=task.id, outcome=judgement.outcome, reason=judgement.reason or "")
        if judgement.outcome is Outcome.PASSED and episode and episode.replies and not rollout.cut_off:
            messages = media.inline_messages(to_imitate(rollout.messages, len(episode.replies)))
            tools = rollout.tools or None
            attempt.example = Example(
                task_id=task.id, task=task.text, environment=task.environment, messages=messages, tools=tools
            )
        # A stop's signal reaches the graders too, so such an attempt is graded again by the run that resumes this one.
        if attempt.example or not self._stopping:
            self._collected.attempts[seed] = attempt
        self._errors = self._errors + 1 if judgement.outcome is Outcome.ERROR else 0
        if self._errors >= MOST_ERRORS:
            raise JobFailure(f"The teacher's last {MOST_ERRORS} attempts were errors. {judgement.reason}")
        return attempt


def _nothing_passed(model: str, attempts: Mapping[str, Attempt]) -> str:
    errors = sum(each.outcome is Outcome.ERROR for each in attempts.values())
    counts = f"none of {len(attempts):,} attempts by {model} passed, and {errors:,} were errors"
    return f"The warm start has nothing to learn from: {counts}. The last: {list(attempts.values())[-1].reason}"
