"""Reasoning Gym's generated questions. A pass is the library's full score on the stripped answer."""

import ast
import json
import random
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import count
from typing import Any

from environments.adapters.offensive_words import is_offensive
from environments.adapters.reasoning_gym.library import dataset_maker
from environments.episodes import (
    Environment,
    EnvironmentFailure,
    Episode,
    Judgement,
    Message,
    Player,
    QuestionEpisode,
    Reply,
    Task,
    Traits,
    script,
)
from environments.graders import Grader
from environments.graders.grade import CUT_OFF, NO_ANSWER
from environments.graders.reading import without_thinking
from environments.graders.stated import last_boxed
from runs.protocol.vocabulary import Outcome

# Item i comes from Random(seed + i), so neighbouring seeds would give nearly the same stream.
SEED_SPACING = 2**32
# Some families prepare all of a dataset's items at once, so the stream is a row of small datasets.
DATASET_SIZE = 500
# Their scorers pass the reply to `eval`.
EVALUATING = frozenset({"binary_matrix", "n_queens", "spiral_matrix", "string_insertion"})
# Theirs pass it to SymPy's parser, which ends in `eval` too.
PARSING = frozenset(
    {"countdown", "intermediate_integration", "polynomial_multiplication", "puzzle24", "simple_integration"}
)
EXECUTING = EVALUATING | PARSING
# Each task of these has a few words from a dictionary.
WORD_FAMILIES = frozenset({"bf", "figlet_font", "spell_backward", "word_ladder"})
# Where the families that have no `answer` keep one that passes.
SOLUTION_KEYS = ("example_correct_answer", "possible_answer", "example_answer")
# A generator can give up on a single item. One that fails this often in a row is broken.
FAILURES_IN_A_ROW = 20
KEPT_DATASETS, KEPT_ENTRIES = 8, 4096
# `number_sequence` throws away any sequence with a term above 1,000.
LARGEST_TERM = 10**6

_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)

SIDE = 6
RED_CAR_OUT = 0b11 << (3 * SIDE - 2)
LEFT_EDGE, TOP_EDGE = sum(1 << SIDE * row for row in range(SIDE)), 2**SIDE - 1

# Each vehicle's cells as bits, the red car's first.
Board = tuple[int, ...]


class ReasoningGym(Environment):
    @classmethod
    def declare(cls, name: str, settings: dict[str, Any]) -> Traits:
        return Traits(deterministic=True, executes_replies=name in EXECUTING)

    def __init__(self, name: str, settings: dict[str, Any], grader: Grader | None) -> None:
        self._name, self._grader, self._solver = name, grader, SOLVERS.get(name)
        self._dataset = lru_cache(KEPT_DATASETS)(dataset_maker(name, settings))
        self._scorer = self._dataset(0, DATASET_SIZE)
        self._entry = lru_cache(KEPT_ENTRIES)(self._generate)
        module = sys.modules[type(self._scorer).__module__]
        if name == "number_sequence":
            _bound_terms(module.PatternRule)
        if name in EVALUATING:
            # The real one would let a reply read and change the scorer's own variables, the answer among them.
            vars(module)["eval"] = ast.literal_eval

    def tasks(self, seed: int) -> Iterator[Task]:
        failures = 0
        for index in count():
            try:
                entry, failures = self._entry(seed, index), 0
            except Exception:
                if (failures := failures + 1) == FAILURES_IN_A_ROW:
                    raise
            else:
                yield Task(entry["question"], _reference(entry), {"seed": seed, "index": index})

    def episode(self, task: Task) -> Episode:
        if self._grader:
            return QuestionEpisode(task, self._grader)
        # Some scorers misgrade an entry that has been through JSON, so it is generated again and never sent.
        entry = self._entry(task.data["seed"], task.data["index"])
        if entry["question"] != task.prompt:
            raise EnvironmentFailure("The generator gave another question when it was asked for this one again.")
        return _ScoredEpisode(task, self._scorer, entry)

    def solution(self, task: Task) -> Player | None:
        if self._solver and not self._grader:
            return script(self._solver(self._entry(task.data["seed"], task.data["index"])))
        if not task.expected:
            return None
        return script(self._grader.right_reply(task.expected) if self._grader else task.expected)

    def _generate(self, seed: int, index: int) -> dict[str, Any]:
        place = index % DATASET_SIZE
        dataset = self._dataset(seed * SEED_SPACING + index - place, DATASET_SIZE)
        # One family shortens itself when it gives up on an item.
        dataset.size = DATASET_SIZE
        # Some families draw from the global generator as well as from their own.
        random.seed(seed * SEED_SPACING + index)
        entry = dataset[place]
        if self._name in WORD_FAMILIES and is_offensive(f"{entry['answer']} {entry['metadata'].get('word', '')}"):
            # `tasks` goes on to the next, so all others stay the library's own.
            raise EnvironmentFailure(f"{self._name} draws only words that are listed as offensive.")
        return entry


@dataclass(frozen=True)
class _ScoredEpisode(Episode):
    task: Task
    dataset: Any
    entry: dict[str, Any]

    def start(self) -> list[Message]:
        return self.task.opening

    def step(self, reply: Reply) -> Judgement:
        said = without_thinking(reply.text)
        answer = [last_boxed(said) or said, *_TAGGED.findall(said)][-1].strip() or None
        if reply.truncated or answer is None:
            return Judgement(Outcome.FAILED, 0.0, answer, CUT_OFF if reply.truncated else NO_ANSWER)
        try:
            score = self.dataset.score_answer(answer, self.entry)
        except Exception as error:
            # Several raise on prose. As an error, that would cost a model nothing; so it is one only if the scorer
            # cannot read its own answer either.
            self.dataset.score_answer(self.task.expected, self.entry)
            return Judgement(Outcome.FAILED, 0.0, answer, f"The scorer could not read the answer: {error!r:.200}")
        if score >= 1:
            return Judgement(Outcome.PASSED, 1.0, answer, "Reasoning Gym's scorer gave the answer its full score.")
        # Partial credit goes to "2920" for 292, so it is no reward.
        return Judgement(Outcome.FAILED, 0.0, answer, f"Reasoning Gym's scorer gave {score:.3g}, and a pass needs 1.")


@cache
def _bound_terms(rule: Any) -> None:
    """A rule that squares four times would work out a term of a billion digits, only to throw it away."""
    apply = rule.apply

    def bounded(*arguments: Any) -> int:
        if abs(term := apply(*arguments)) > LARGEST_TERM:
            # On this the generator tries its next rule, so the tasks stay the library's own.
            raise OverflowError
        return term

    rule.apply = bounded


def _reference(entry: dict[str, Any]) -> str:
    answers = [entry["answer"], *(entry["metadata"].get(key) for key in SOLUTION_KEYS)]
    answer = next((answer for answer in answers if answer is not None), "")
    return json.dumps(answer) if isinstance(answer, dict) else str(answer)


def _rush_hour(entry: dict[str, Any]) -> str:
    """A breadth-first search. The board is read from the question, because that renames the vehicles."""
    cells = "".join(entry["question"].rpartition("Board:")[2].split())
    masks = {name: sum(1 << place for place, cell in enumerate(cells) if cell == name) for name in set(cells) - {"."}}
    walls, names = masks.pop("x", 0), sorted(masks)
    boards = [tuple(masks[name] for name in names)]
    moves = {boards[0]: ""}
    for board in boards:
        if board[0] == RED_CAR_OUT:
            return moves[board].strip()
        for vehicle, sign, after in _slides(board, walls):
            if after not in moves:
                moves[after] = f"{moves[board]} {names[vehicle]}{sign}1"
                boards.append(after)
    return ""


def _slides(board: Board, walls: int) -> Iterator[tuple[int, str, Board]]:
    taken = sum(board) | walls
    for vehicle, mask in enumerate(board):
        stride, edge = (1, LEFT_EDGE) if mask & mask >> 1 else (SIDE, TOP_EDGE)
        for sign, blocked, moved in (("-", edge, mask >> stride), ("+", edge << stride * (SIDE - 1), mask << stride)):
            if not (mask & blocked or moved & (taken ^ mask)):
                yield vehicle, sign, (*board[:vehicle], moved, *board[vehicle + 1 :])


def _boxnet(entry: dict[str, Any]) -> str:
    """One box at a time, since the scorer does not count steps."""
    squares = entry["metadata"]["initial_state"]
    things = [(name, [float(part) for part in square.split("_")]) for square in squares for name in squares[square]]
    boxes, targets = (sorted(each for each in things if each[0].startswith(kind)) for kind in ("box", "target"))
    plan = []
    for (box, here), (target, there) in zip(boxes, targets, strict=True):
        while here != there:
            agent, axis = f"Agent{here}", int(here[0] == there[0])
            here[axis] += 1 if here[axis] < there[axis] else -1
            plan.append({agent: f"move({box}, square{here})"})
        plan.append({f"Agent{here}": f"move({box}, {target})"})
    return json.dumps(plan)


SOLVERS: dict[str, Callable[[dict[str, Any]], str]] = {"boxnet": _boxnet, "rush_hour": _rush_hour}
