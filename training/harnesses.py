"""Plays Harbor tasks through agent programs. Their calls reach the sampler by way of the capture proxy."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import cast

from environments.adapters.harbor.adapter import harbor_task
from environments.episodes import Message, Reply, Task
from environments.harbor.network import is_allowed
from environments.harnesses import capture
from environments.harnesses.definition import HarnessError, HarnessPlan, misfit
from environments.harnesses.engine import Answer, Call, RolloutSpec, TooLong
from environments.harnesses.install import Installed, harbor_receipt, installed
from environments.harnesses.launch import Window
from environments.harnesses.runner import RolloutRunner, open_runner
from environments.harnesses.sandbox import SandboxError
from runs.protocol.vocabulary import Outcome
from training.episodes import TokenPolicy
from training.rollouts import Driver, Group, Rollout, Row
from training.session import Harness, Session
from training.workspace import JobFailure


@dataclass
class _Attempt:
    """Answers the calls of one rollout."""

    policy: TokenPolicy
    group: Group
    number: int
    versions: list[int] = field(default_factory=list)
    calls: int = 0
    # The sampler is gone for good, which ends the job.
    failure: Exception | None = None

    async def answer(self, call: Call) -> Answer:
        return await asyncio.wrap_future(self.policy.workers.submit(self._answer(call)))

    async def _answer(self, call: Call) -> Answer:
        policy, context = self.policy, self.policy.context
        prompt = policy.chat.prompt_ids(call.messages, call.tools)
        if len(prompt) >= context:
            raise TooLong(f"It has {len(prompt):,} tokens, and the context has room for {context:,}.")
        self.calls += 1
        seed = f"{self.group.seed}:{self.number}:{self.calls}"
        try:
            said = await policy.workers.sample(prompt, policy.decoding(self.group), context, seed)
        except Exception as failure:
            self.failure = failure
            raise
        self.versions.append(said.version)
        message = dict(policy.chat.read(prompt, said.token_ids, call.tools))
        return Answer(message, prompt, said.token_ids, said.logprobs, said.finish_reason == "length")


@dataclass(frozen=True)
class HarnessDriver:
    program: Installed
    runner: RolloutRunner
    policy: TokenPolicy

    async def play(self, group: Group) -> list[Rollout]:
        [trial] = self.trials([group.task])
        attempts = [_Attempt(self.policy, group, number) for number in range(group.attempts)]
        return await asyncio.gather(*(self._play(trial, attempt) for attempt in attempts))

    def abandon(self) -> None:
        self.runner.interrupt()

    def trials(self, tasks: Sequence[Task]) -> list[RolloutSpec]:
        return [RolloutSpec(harbor_task(task), self.program) for task in tasks]

    async def _play(self, trial: RolloutSpec, attempt: _Attempt) -> Rollout:
        played = await asyncio.wrap_future(self.runner.submit(trial, attempt.answer))
        if attempt.failure:
            raise attempt.failure
        record = played.capture
        return Rollout(
            attempt.group.task,
            0,
            played.judgement,
            [] if played.judgement.outcome is Outcome.ERROR else [_row(each) for each in record.sequences],
            cast(list[Message], record.messages),
            Reply(record.messages[-1]["content"], record.truncated) if record.messages else None,
            tools=record.sequences[0].tools if record.sequences else [],
            policy_version=min(attempt.versions, default=None),
            seconds=played.seconds,
        )


def _row(sequence: capture.Sequence) -> Row:
    first = sequence.loss_mask.index(1)
    token_ids = sequence.token_ids
    return Row(token_ids[:first], token_ids[first:], sequence.loss_mask[first:], sequence.logprobs[first:])


@contextmanager
def open_harness_drivers(session: Session) -> Iterator[dict[Harness, Driver]]:
    plan, policy = session.recipe.harnesses, session.token_policy(session.chat)
    assert plan is not None
    window = Window(policy.context, policy.prompt.max_new_tokens)
    with ExitStack() as opened:
        try:
            programs = {name: _fitting(installed(name), window) for name in plan.names}
            session.manifest.provenance |= _provenance(plan, programs)
            runner = opened.enter_context(open_runner(plan, window))
        except (HarnessError, SandboxError) as error:
            raise JobFailure(str(error)) from None
        yield {name: HarnessDriver(program, runner, policy) for name, program in programs.items()}


def _fitting(program: Installed, window: Window) -> Installed:
    if sentence := misfit(program.harness.title, program.harness.prompt_tokens, window.reply, window.context):
        raise HarnessError(sentence)
    return program


def _provenance(plan: HarnessPlan, programs: dict[str, Installed]) -> dict[str, object]:
    sandbox = {
        "kind": plan.sandbox,
        "network": "declared" if is_allowed() else "none",
        "limits": plan.limits.model_dump(),
    }
    if plan.sandbox != "bubblewrap" and (receipt := harbor_receipt()):
        sandbox["harbor"] = receipt.packages["harbor"]
    if plan.sandbox == "docker" and plan.image:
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
