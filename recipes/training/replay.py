"""Grades a phase's attempts again, by playing their replies to the environment in a new process."""

from environments.graders.saved import saved_judge
from environments.host.client import HostedEnvironment
from environments.host.episode import HostedEpisode
from environments.host.play import replay
from runs.protocol.manifest import ReplayRecord
from runs.protocol.results import ResultRow, ResultsDigest
from runs.protocol.vocabulary import Outcome

# The episodes wait in memory, and each batch of them costs the start of a process.
BATCH = 512
NAMED_TASKS = 20
NOT_DETERMINISTIC = "The environment is not deterministic, so its episodes cannot be replayed."
NO_EPISODE = "What an agent program did in its sandbox cannot be replayed."


class PhaseReplay:
    def __init__(self, hosted: HostedEnvironment) -> None:
        self._hosted = hosted
        self._waiting: list[tuple[ResultRow, HostedEpisode]] = []
        self._digest = ResultsDigest()
        self._record = ReplayRecord(results_digest="")

    def add(self, row: ResultRow, episode: HostedEpisode | None) -> None:
        """`row` is the attempt as it was reported. Call this only while no episode is open."""
        if row.outcome is Outcome.ERROR:
            self._digest.add(row)
        elif episode is None or not self._hosted.traits.deterministic:
            self._leave(row, NO_EPISODE if episode is None else NOT_DETERMINISTIC)
        else:
            self._waiting.append((row, episode))
        if len(self._waiting) >= BATCH:
            self._flush()

    def record(self) -> ReplayRecord:
        self._flush()
        return self._record.model_copy(update={"results_digest": self._digest.hexdigest()})

    def _flush(self) -> None:
        if not self._waiting:
            return
        waiting, self._waiting = self._waiting, []
        # One process at a time, since a server may have room for only one.
        self._hosted.close()
        for (row, first), again in zip(waiting, replay(self._hosted, [each for _, each in waiting]), strict=True):
            self._compare(row, first, again)

    def _compare(self, row: ResultRow, first: HostedEpisode, again: HostedEpisode) -> None:
        if again.ending.outcome is Outcome.ERROR:
            self._leave(row, f"A replay ended in an error. {again.ending.reason}")
            return
        # A control arm reports coin flips in place of its rewards.
        reward = row.reward if again.ending.reward == first.ending.reward else again.ending.reward
        self._digest.add(row.model_copy(update={"outcome": again.ending.outcome, "reward": reward}))
        self._record.replayed += 1
        agrees = (again.ending.outcome, again.ending.reward) == (row.outcome, first.ending.reward)
        if not agrees and len(self._record.differing) < NAMED_TASKS and row.task_id not in self._record.differing:
            self._record.differing.append(row.task_id)

    def _leave(self, row: ResultRow, reason: str) -> None:
        self._digest.add(row)
        self._record.not_replayed += 1
        self._record.reason = self._record.reason or reason


def replay_for(hosted: HostedEnvironment) -> PhaseReplay | None:
    """None where the evidence check grades the saved answers again by itself, which anyone can repeat."""
    return None if saved_judge(hosted.grader) else PhaseReplay(hosted)
