"""Plays Harbor tasks through agent programs. Their calls reach the sampler by way of the capture proxy."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import cast

from environments.adapters.harbor.adapter import harbor_task
from environments.episodes import Message, Reply, Task
from environments.harnesses import capture
from environments.harnesses.definition import HarnessError, HarnessPlan, misfit
from environments.harnesses.engine import Answer, Call, RolloutSpec, TooLong
from environments.harnesses.install import Installed, installed
from environments.harnesses.launch import Window
from environments.harnesses.runner import RolloutResult, RolloutRunner, open_runner
from environments.harnesses.sandbox import SandboxError
from runs.protocol.vocabulary import Outcome
from training.chat import Chat
from training.rollouts import Driver, Rollout, Row
from training.samplers.base import Decoding, Sampler, sample_within
from training.session import Harness, Session
from training.workspace import JobFailure, SamplerFailure


@dataclass
class SampledPolicy:
    chat: Chat
    sampler: Sampler
    context: int
    # The sampler is gone for good. The rollouts that it cut short are errors, and no more are started.
    failure: SamplerFailure | None = field(default=None, init=False)

    def require_sampler(self) -> None:
        if self.failure:
            raise self.failure

    def answer(self, decoding: Decoding, calls: list[Call]) -> list[Answer | Exception]:
        if self.failure:
            return [self.failure] * len(calls)
        prompts = [self._prompt(call) for call in calls]
        fitting = [prompt for prompt in prompts if isinstance(prompt, list)]
        try:
            rooms = [self.context - len(prompt) for prompt in fitting]
            completions = iter(sample_within(self.sampler, fitting, rooms, decoding))
        except SamplerFailure as failure:
            self.failure = failure
            return [failure] * len(calls)
        answers: list[Answer | Exception] = []
        for call, prompt in zip(calls, prompts, strict=True):
            if isinstance(prompt, Exception):
                answers.append(prompt)
                continue
            said = next(completions)
            message = dict(self.chat.read(prompt, said.token_ids, call.tools))
            answers.append(Answer(message, prompt, said.token_ids, said.logprobs, said.finish_reason == "length"))
        return answers

    def _prompt(self, call: Call) -> list[int] | Exception:
        try:
            prompt = self.chat.prompt_ids(call.messages, call.tools)
        except Exception as error:  # A template may refuse one conversation, which must not cost the batch.
            return error
        if len(prompt) >= self.context:
            return TooLong(f"It has {len(prompt):,} tokens, and the context has room for {self.context:,}.")
        return prompt


@dataclass(frozen=True)
class HarnessDriver:
    program: Installed
    runner: RolloutRunner
    policy: SampledPolicy

    def play(self, tasks: Sequence[Task], attempts: int, decoding: Decoding) -> list[Rollout]:
        self.policy.require_sampler()
        trials = self.trials(tasks)
        groups = [group for group in range(len(tasks)) for _ in range(attempts)]
        played = self.runner.play([trials[group] for group in groups], partial(self.policy.answer, decoding))
        return [self._rollout(tasks[group], group, each) for group, each in zip(groups, played, strict=True)]

    def trials(self, tasks: Sequence[Task]) -> list[RolloutSpec]:
        return [RolloutSpec(harbor_task(task), self.program) for task in tasks]

    def _rollout(self, task: Task, group: int, played: RolloutResult) -> Rollout:
        record, name = played.capture, self.program.harness.name
        rows = [] if played.judgement.outcome is Outcome.ERROR else [_row(each) for each in record.sequences]
        reply = Reply(record.messages[-1]["content"], record.truncated) if record.messages else None
        messages, tools = cast(list[Message], record.messages), record.sequences[0].tools if record.sequences else []
        return Rollout(task, group, played.judgement, rows, messages, reply, harness=name, tools=tools)


def _row(sequence: capture.Sequence) -> Row:
    first = sequence.loss_mask.index(1)
    token_ids = sequence.token_ids
    return Row(token_ids[:first], token_ids[first:], sequence.loss_mask[first:], sequence.logprobs[first:])


@contextmanager
def open_harness_drivers(session: Session) -> Iterator[dict[Harness, Driver]]:
    plan, prompt = session.recipe.harnesses, session.recipe.prompt
    assert plan is not None
    context = min(filter(None, (prompt.max_episode_tokens, session.policy.context)))
    window = Window(context, prompt.max_new_tokens)
    with ExitStack() as opened:
        try:
            programs = {name: _fitting(installed(name), window) for name in plan.names}
            session.manifest.provenance |= _provenance(plan, programs)
            runner = opened.enter_context(open_runner(plan, window))
        except (HarnessError, SandboxError) as error:
            raise JobFailure(str(error)) from None
        policy = SampledPolicy(session.chat, session.sampler, context)
        session.require_sampler = policy.require_sampler
        yield {name: HarnessDriver(program, runner, policy) for name, program in programs.items()}


def _fitting(program: Installed, window: Window) -> Installed:
    if sentence := misfit(program.harness.title, program.harness.prompt_tokens, window.reply, window.context):
        raise HarnessError(sentence)
    return program


def _provenance(plan: HarnessPlan, programs: dict[str, Installed]) -> dict[str, object]:
    sandbox = {"kind": plan.sandbox, "network": "none", "limits": plan.limits.model_dump()}
    if plan.image:
        from runs.runtimes.container import pulled_image

        sandbox["image"] = {"name": plan.image, "id": pulled_image(plan.image, SandboxError)["id"]}
    return {"sandbox": sandbox, "harnesses": {name: _described(program) for name, program in programs.items()}}


def _described(program: Installed) -> dict[str, str]:
    package = program.harness.package
    return {
        "package": package.name,
        "version": package.version,
        "runtime": program.receipt.runtime,
        "api": program.harness.api,
        "digest": program.digest,
    }
