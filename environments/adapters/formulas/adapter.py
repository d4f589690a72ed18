"""Pictures of generated formulas, to be written down in LaTeX. A formula has one picture, so it is in one split."""

import re
from collections.abc import Iterator, Sequence
from random import Random
from typing import TYPE_CHECKING, Any

from rapidfuzz.distance import Levenshtein

from environments import media
from environments.adapters.base import seeded_tasks
from environments.adapters.formulas import FormulaOptions
from environments.episodes import Environment, Episode, Message, Player, QuestionEpisode, Task, Traits, script
from environments.graders import Grade, Grader, Submission
from environments.graders.grade import CUT_OFF, NO_ANSWER
from environments.graders.reading import answer_in
from runs.protocol.vocabulary import Outcome

if TYPE_CHECKING:
    from PIL.Image import Image

QUESTION = "Write the formula in LaTeX."
# Without those that look like another letter or a digit.
LETTERS = (*"abcfhkmnpqrtxyz", r"\alpha", r"\beta", r"\theta", r"\pi", r"\lambda")
DPI, MARGIN, LONGEST_SIDE = 400, 32, 1024
# The most that a wrong reply earns.
NEAR_MISS = 0.5

_SYMBOL = re.compile(r"\\[a-zA-Z]+|\\.|\S")
_WRAPPING = re.compile(r"```(?:latex|tex|math)?|\\(?:begin|end)\{(?:equation|displaymath)\*?\}")
# These change no symbol in the picture.
_UNSEEN = {"$", "~", "\\ ", r"\,", r"\;", r"\!", r"\[", r"\]", r"\(", r"\)", r"\left", r"\right", r"\displaystyle"}
_SAME = {r"\dfrac": r"\frac", r"\tfrac": r"\frac"}


def formula(chance: Random, terms: int, depth: int) -> str:
    first, *rest = (_term(chance, depth) for _ in range(terms))
    return first + "".join(f" {chance.choice('+-')} {term}" for term in rest)


def _term(chance: Random, depth: int) -> str:
    letter, digit = chance.choice(LETTERS), chance.randrange(2, 10)
    if not depth:
        return chance.choice((letter, str(digit), f"{digit}{letter}"))
    inner, other = (formula(chance, chance.randint(1, min(depth, 2)), depth - 1) for _ in range(2))
    shapes = (rf"\frac{{{inner}}}{{{other}}}", rf"\sqrt{{{inner}}}", f"{letter}^{{{digit}}}", f"{letter}_{{{digit}}}")
    return chance.choice(shapes)


def picture_of(latex: str) -> "Image":
    """Square, since some models stretch every picture to that."""
    import numpy as np
    from matplotlib.font_manager import FontProperties
    from matplotlib.mathtext import MathTextParser
    from PIL import Image, ImageOps

    drawn = MathTextParser("agg").parse(f"${latex}$", DPI, FontProperties(size=12, math_fontfamily="cm"))
    ink = ImageOps.invert(Image.fromarray(np.asarray(drawn.image)))
    ink.thumbnail((LONGEST_SIDE - 2 * MARGIN,) * 2)
    side = max(ink.size) + 2 * MARGIN
    page = Image.new("L", (side, side), "white")
    page.paste(ink, ((side - ink.width) // 2, (side - ink.height) // 2))
    return page


def symbols(latex: str) -> list[str]:
    """Without delimiters, spacing, a full stop and the braces around one symbol, so that `$x^2$.` equals `x^{2}`."""
    kept: list[str] = []
    for symbol in _SYMBOL.findall(_WRAPPING.sub(" ", latex)):
        if symbol == "}" and kept[-2:-1] == ["{"]:
            del kept[-2]
        elif symbol not in _UNSEEN:
            kept.append(_SAME.get(symbol, symbol))
    return kept[:-1] if kept[-1:] == ["."] else kept


class _SameSymbols:
    reads_columns = False

    def grade(self, submission: Submission) -> Grade:
        answer = None if submission.truncated else answer_in(submission.reply, None)
        if answer is None:
            return Grade(Outcome.FAILED, 0.0, None, CUT_OFF if submission.truncated else NO_ANSWER, final=True)
        written, shown = symbols(answer), symbols(submission.expected)
        if written == shown:
            return Grade(Outcome.PASSED, 1.0, answer, "It has the formula's symbols, in their order.")
        reward = NEAR_MISS * Levenshtein.normalized_similarity(written, shown)
        reason = f"Its edit distance from the formula's {len(shown)} symbols is {Levenshtein.distance(written, shown)}."
        return Grade(Outcome.FAILED, reward, answer, reason)

    def grade_group(self, group: Sequence[Submission]) -> list[Grade]:
        return list(map(self.grade, group))

    def right_reply(self, expected: str) -> str:
        return expected


class Formulas(Environment):
    @classmethod
    def declare(cls, name: str, settings: dict[str, Any]) -> Traits:
        return Traits(deterministic=True, timeout_seconds=120)

    def __init__(self, name: str, settings: dict[str, Any], grader: Grader | None) -> None:
        self._options, self._grader = FormulaOptions.read(settings), grader or _SameSymbols()

    def tasks(self, seed: int) -> Iterator[Task]:
        return seeded_tasks(self._task, seed)

    def _task(self, seed: int) -> Task:
        latex = formula(Random(seed), self._options.terms, self._options.depth)
        content = [media.image(picture_of(latex)), media.text(QUESTION)]
        return Task(QUESTION, latex, messages=[Message(role="user", content=content)])

    def episode(self, task: Task) -> Episode:
        return QuestionEpisode(task, self._grader)

    def solution(self, task: Task) -> Player:
        return script(self._grader.right_reply(task.expected))
