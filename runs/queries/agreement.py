"""How far two runs gave the same results, task by task. It is what tells whether a run was reproduced."""

from collections.abc import Iterator
from statistics import fmean

from pydantic import BaseModel

from runs.evidence.comparison import Verdict
from runs.evidence.pairing import change
from runs.evidence.tries import reduced
from runs.models import Run
from runs.protocol.vocabulary import Phase
from runs.queries.changes import Scoring
from runs.queries.comparison import comparison_of
from runs.queries.results import results_of


class TaskResult(BaseModel):
    # The mean over the task's attempts: 1 for a pass, 0 for a failure, or the reward of one that was scored.
    score: float
    answer: str | None


class TaskAgreement(BaseModel):
    phase: Phase
    task_id: str
    task: str | None
    agrees: bool
    # Null unless both runs kept a hash of each reply.
    same_reply: bool | None
    run: TaskResult
    other: TaskResult


class PhaseAgreement(BaseModel):
    shared: int
    same_outcome: int
    same_reply: int | None
    only_run: int
    only_other: int


class Verdicts(BaseModel):
    run: Verdict
    other: Verdict


class Agreement(BaseModel):
    verdicts: Verdicts
    phases: dict[Phase, PhaseAgreement] = {}
    tasks: list[TaskAgreement] = []


class _Task:
    def __init__(self) -> None:
        self.values: list[float] = []
        self.replies: set[bytes | str | None] = set()
        self.text: str | None = None
        self.answer: str | None = None

    def result(self) -> TaskResult:
        return TaskResult(score=fmean(self.values), answer=self.answer)


def agreement_of(run: Run, other: Run) -> Agreement:
    """Over baseline and evaluation. Training samples at random, so its attempts are not expected to repeat."""
    agreement = Agreement(verdicts=Verdicts(run=comparison_of(run)["verdict"], other=comparison_of(other)["verdict"]))
    for phase in (Phase.BASELINE, Phase.EVALUATION):
        ours, theirs = _tasks(run, phase), _tasks(other, phase)
        if not (ours or theirs):
            continue
        shared = list(_shared(phase, ours, theirs))
        replies = [task.same_reply for task in shared if task.same_reply is not None]
        agreement.tasks += shared
        agreement.phases[phase] = PhaseAgreement(
            shared=len(shared),
            same_outcome=sum(task.agrees for task in shared),
            same_reply=sum(replies) if replies else None,
            only_run=len(ours) - len(shared),
            only_other=len(theirs) - len(shared),
        )
    return agreement


def _tasks(run: Run, phase: Phase) -> dict[str, _Task]:
    side = Scoring(run, phase).side()
    tasks: dict[str, _Task] = {}
    for row in filter(side.counts, results_of(run, phase)):
        attempt = reduced(row)
        if (value := attempt.value(by_reward=False)) is not None:
            task = tasks.setdefault(row.task_id, _Task())
            task.values.append(value)
            task.replies.add(attempt.reply)
            if row.grading:
                task.text, task.answer = row.grading.task, row.grading.answer
    return tasks


def _shared(phase: Phase, ours: dict[str, _Task], theirs: dict[str, _Task]) -> Iterator[TaskAgreement]:
    for task_id, one in ours.items():
        if two := theirs.get(task_id):
            yield TaskAgreement(
                phase=phase,
                task_id=task_id,
                task=one.text or two.text,
                agrees=not change(one.result().score, two.result().score),
                same_reply=None if None in one.replies | two.replies else one.replies == two.replies,
                run=one.result(),
                other=two.result(),
            )
