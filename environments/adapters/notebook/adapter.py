"""Data analysis in a Python notebook. Each episode has a kernel of its own, which sees only the task's tables."""

from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

from environments.adapters.base import refuse_grader, seeded_tasks
from environments.adapters.notebook import ADAPTER, NotebookSettings
from environments.adapters.notebook.questions import LOAD, question_at
from environments.adapters.sandboxed import STARTING_SECONDS, ProgramEnded, SandboxedProgram
from environments.adapters.tools import MAX_CALLS, Call, ToolEpisode
from environments.episodes import Environment, EnvironmentFailure, Judgement, Message, Player, Reply, Task, Traits
from environments.graders import Grader, Submission
from environments.graders.composed import open_grader
from environments.graders.spec import ExactPart, GraderSpec, NumericPart
from environments.graders.testing import WALL_CLOCK_FACTOR
from runs.protocol.text import digest_of

KERNEL = Path(__file__).with_name("kernel.py")
OPEN_KERNELS, CELLS_AT_ONCE = 32, 8
RESTARTED = "The kernel died or took too long, and was restarted. Its variables and the files it wrote are gone."
HOW = "Use run_cell to look at the data and work it out; pandas is installed. Then reply with only the answer."
# A right answer passes whether or not it is rounded to two decimals.
NUMBER = GraderSpec(kind="composed", parts=[NumericPart(absolute_tolerance=0.0051)])
NAME = GraderSpec(kind="composed", parts=[ExactPart()])


class RunCell(Call):
    """Runs Python in a notebook, and shows what it prints and its last value. Variables last from cell to cell."""

    name = "run_cell"
    code: str


class NotebookEpisode(ToolEpisode):
    calls = (RunCell,)

    def __init__(self, task: Task, settings: NotebookSettings) -> None:
        super().__init__(task)
        self._settings = settings
        self._question = question_at(task.data["seed"])
        # It starts with the first cell.
        self._kernel: SandboxedProgram | None = None

    def run(self, call: RunCell) -> str:
        seconds, characters = self._settings.cell_seconds, self._settings.output_characters
        if self._kernel is None:
            setup = {"files": self._question.files, "seconds": seconds, "characters": characters}
            self._kernel = SandboxedProgram(KERNEL, setup)
        try:
            output = self._kernel.ask({"code": call.code}, WALL_CLOCK_FACTOR * seconds).get("output")
        except ProgramEnded:
            self._kernel = None
            return RESTARTED
        return str(output).strip() or "The cell printed nothing."

    def judge(self, answer: Reply) -> Judgement:
        grader = open_grader(NAME if isinstance(self._question.answer, str) else NUMBER)
        assert grader is not None
        grade = grader.grade(Submission(answer.text, self.task.expected))
        return Judgement(grade.outcome, grade.reward, grade.answer, grade.reason)

    def close(self) -> None:
        if self._kernel:
            self._kernel.close()


class Notebook(Environment):
    @classmethod
    def declare(cls, name: str, settings: dict[str, Any]) -> Traits:
        seconds = WALL_CLOCK_FACTOR * NotebookSettings.read(settings).cell_seconds
        return Traits(
            # What a cell prints may vary, but only the answer is judged.
            deterministic=True,
            executes_replies=True,
            concurrency=CELLS_AT_ONCE,
            capacity=OPEN_KERNELS,
            timeout_seconds=MAX_CALLS * (STARTING_SECONDS + seconds),
        )

    def __init__(self, name: str, settings: dict[str, Any], grader: Grader | None) -> None:
        refuse_grader(grader, "The notebook")
        if problem := ADAPTER.problem(name, settings):
            raise EnvironmentFailure(problem)
        self._settings = NotebookSettings.read(settings)

    def tasks(self, seed: int) -> Iterator[Task]:
        return seeded_tasks(_task, seed)

    def episode(self, task: Task) -> NotebookEpisode:
        return NotebookEpisode(task, self._settings)

    def solution(self, task: Task) -> Player:
        """It answers with what its last cell printed, so the check tests the answers against pandas."""
        first, newline, last = question_at(task.data["seed"]).cell.rpartition("\n")
        cells = iter((LOAD, f"{first}{newline}print({last})"))

        def play(conversation: list[Message]) -> Reply:
            cell = next(cells, None)
            return RunCell(code=cell).as_reply() if cell else Reply(str(conversation[-1]["content"]))

        return play


def _task(seed: int) -> Task:
    question = question_at(seed)
    answer, rounding = question.answer, ""
    if isinstance(answer, Fraction):
        answer, rounding = f"{float(answer):.6f}".rstrip("0").rstrip("."), " Give two decimals."
    prompt = f"Your notebook's folder has {' and '.join(question.files)}. {question.text}{rounding}\n\n{HOW}"
    return Task(prompt, str(answer), data={"seed": seed}, state=f"tables {digest_of(question.files)[:16]}")
