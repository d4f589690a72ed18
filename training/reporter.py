"""Reports a phase's attempts, and keeps the digest and the replay that the evidence check compares them with."""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import heldout
from environments import media
from environments.episodes import Task
from environments.graders.comparing import saved_judge
from environments.host.client import HostedEnvironment, HostedEpisode, replay
from runs.protocol.events import MAX_GRADING_CHARACTERS, Grading
from runs.protocol.manifest import PhaseRecord, ReplayRecord, ResultRow, ResultsDigest
from runs.protocol.media import media_in
from runs.protocol.text import storable_text
from runs.protocol.vocabulary import Outcome, Phase
from training.rollouts import Rollout
from training.task_plan import Environments

# The episodes wait in memory, and each batch of them costs the start of a process.
REPLAY_BATCH = 512
NAMED_TASKS = 20
NOT_DETERMINISTIC = "The environment is not deterministic, so its episodes cannot be replayed."
NO_EPISODE = "What an agent program did in its sandbox cannot be replayed."
JUDGED = "A model judged the attempts. Its reasons are saved with each, and it was not asked twice."

Event = dict[str, Any]


class PhaseReplay:
    """Grades a phase's attempts again, by playing their replies to the environment in a new process."""

    def __init__(self, environments: Environments, finish_rollouts: Callable[[], object]) -> None:
        self._environments, self._finish_rollouts = environments, finish_rollouts
        self._waiting: list[tuple[ResultRow, HostedEpisode]] = []
        self._digest = ResultsDigest()
        self._record = ReplayRecord(results_digest="")

    def add(self, row: ResultRow, episode: HostedEpisode | None) -> None:
        """`row` is the attempt as it was reported."""
        hosted = self._environments[row.environment]
        if row.outcome is Outcome.ERROR:
            self._digest.add(row)
        elif hosted.has_judge:
            self._skip(row, JUDGED)
        elif episode is None or not hosted.traits.deterministic:
            self._skip(row, NO_EPISODE if episode is None else NOT_DETERMINISTIC)
        else:
            self._waiting.append((row, episode))
        if len(self._waiting) >= REPLAY_BATCH:
            self._flush()

    def record(self) -> ReplayRecord:
        self._flush()
        return self._record.model_copy(update={"results_digest": self._digest.hexdigest()})

    def _flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        for name, hosted in self._environments.items():
            if own := [each for each in waiting if each[0].environment == name]:
                self._replay(hosted, own)

    def _replay(self, hosted: HostedEnvironment, waiting: list[tuple[ResultRow, HostedEpisode]]) -> None:
        if hosted.traits.capacity:
            # A server may have room for the sessions of only one process.
            self._finish_rollouts()
            hosted.close()
        with hosted.in_new_process() as fresh:
            for (row, first), again in zip(waiting, replay(fresh, [each for _, each in waiting]), strict=True):
                self._compare(row, first, again)

    def _compare(self, row: ResultRow, first: HostedEpisode, again: HostedEpisode) -> None:
        if again.ending.outcome is Outcome.ERROR:
            self._skip(row, f"A replay ended in an error. {again.ending.reason}")
            return
        # A control arm reports coin flips in place of its rewards.
        reward = row.reward if again.ending.reward == first.ending.reward else again.ending.reward
        self._digest.add(row.model_copy(update={"outcome": again.ending.outcome, "reward": reward}))
        self._record.replayed += 1
        agrees = (again.ending.outcome, again.ending.reward) == (row.outcome, first.ending.reward)
        if not agrees and len(self._record.differing) < NAMED_TASKS and row.task_id not in self._record.differing:
            self._record.differing.append(row.task_id)

    def _skip(self, row: ResultRow, reason: str) -> None:
        self._digest.add(row)
        self._record.not_replayed += 1
        self._record.reason = self._record.reason or reason


def replay_for(environments: Environments, finish_rollouts: Callable[[], object]) -> PhaseReplay | None:
    """None where the evidence check grades the saved answers again by itself, which anyone can repeat."""
    is_text = all(saved_judge(hosted.grader) for hosted in environments.values())
    return None if is_text else PhaseReplay(environments, finish_rollouts)


class PhaseReporter:
    def __init__(self, phase: Phase, traces: bool, replay: PhaseReplay | None = None) -> None:
        self._phase, self._traces, self._replay = phase, traces, replay
        self._earlier_replay: ReplayRecord | None = None
        self._digest = ResultsDigest()
        self.outcomes: Counter[Outcome | None] = Counter()

    def started(self, tasks: Sequence[Task], harnesses: Sequence[str | None], attempts: int, step: int | None) -> None:
        for group, (task, harness) in enumerate(zip(tasks, harnesses, strict=True)):
            for attempt in range(1, attempts + 1):
                heldout.emit({"kind": "task_started", **self._identity(task, harness, group, attempt, step)})

    def completed(self, rollouts: list[Rollout], step: int | None) -> list[Event]:
        numbers: Counter[int] = Counter()
        events = []
        for rollout in rollouts:
            numbers[rollout.group] += 1
            identity = self._identity(rollout.task, rollout.harness, rollout.group, numbers[rollout.group], step)
            trace = _trace(rollout) if self._traces else {}
            events.append({**identity, **_result(rollout), "duration_ms": round(rollout.seconds * 1000), **trace})
        rows = list(map(self._report, events))
        if self._replay:
            for row, rollout in zip(rows, rollouts, strict=True):
                self._replay.add(row, rollout.episode)
        return events

    def inherit(self, completions: list[Event], replay: ReplayRecord | None) -> None:
        """Reports the whole phase as an earlier run played and replayed it."""
        self._replay, self._earlier_replay = None, replay
        self.report(completions)

    def report(self, completions: list[Event]) -> None:
        for event in completions:
            self._report(event)

    def replayed(self) -> ReplayRecord | None:
        return self._replay.record() if self._replay else self._earlier_replay

    def record(self, **details: Any) -> PhaseRecord:
        digest = self._digest.hexdigest()
        return PhaseRecord(attempts=self._digest.attempts, results_digest=digest, replay=self.replayed(), **details)

    def _report(self, event: Event) -> ResultRow:
        media.report(event.get("messages"))
        heldout.emit({"kind": "task_completed", **event})
        row = ResultRow.model_validate(event)
        self._digest.add(row)
        self.outcomes[row.outcome] += 1
        return row

    def _identity(self, task: Task, harness: str | None, group: int, attempt: int, step: int | None) -> dict[str, Any]:
        name = f"{step}.{group + 1}" if self._phase is Phase.TRAINING else None
        return {
            "phase": self._phase,
            "task_id": task.id,
            "attempt": attempt,
            "step": step,
            "harness": harness,
            "environment": task.environment,
            "group": name,
        }


def _result(rollout: Rollout) -> Event:
    judgement, usage = rollout.judgement, rollout.usage
    message = judgement.reason if judgement.outcome is Outcome.ERROR else None
    return {
        "outcome": judgement.outcome,
        "reward": judgement.reward,
        "reward_parts": judgement.parts or None,
        "message": message,
        "grading": _grading(rollout),
        "usage": usage and usage.model_dump(),
    }


def _grading(rollout: Rollout) -> dict[str, Any]:
    """As the console will store it, so that both sides digest the same text."""
    judgement, reply = rollout.judgement, rollout.last_reply
    texts: dict[str, str | None] = {"task": rollout.task.text, "expected": rollout.task.expected}
    texts |= {"answer": judgement.answer, "reason": judgement.reason}
    stored = {name: storable_text(text)[:MAX_GRADING_CHARACTERS] for name, text in texts.items() if text is not None}
    reply_sha256 = reply and hashlib.sha256(storable_text(reply.text).encode()).hexdigest()
    grading = Grading(**stored, truncated=reply and reply.truncated, reply_sha256=reply_sha256)
    return grading.model_dump(exclude_none=True)


def _trace(rollout: Rollout) -> dict[str, Any]:
    reply = rollout.last_reply
    return {
        # Without its pictures, the prompt would pass for that of other tasks.
        "input": None if media_in(rollout.task.messages) else rollout.task.prompt,
        "output": reply and reply.text,
        "messages": rollout.messages,
        "tools": rollout.tools or None,
    }
