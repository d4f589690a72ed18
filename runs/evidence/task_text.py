"""Recognises a task by its text, whichever field reported it, apart from case, spacing and the prompt's template."""

import hashlib
import re
from collections.abc import Iterable
from os.path import commonprefix
from typing import Any, NamedTuple

from runs.protocol.conversation import conversation_in, has_marks
from runs.protocol.text import loosely

# Where an `input` that is a row of a dataset has its question.
_QUESTION_FIELDS = ("question", "problem", "prompt", "messages", "instruction", "query", "task", "input", "text")
_ASKING_ROLES = ("input", "messages", "user", "human")
_INSTRUCTING_ROLES = ("system", "developer")
# "2 + 2" is "2+2", but "1 23" is not "12 3".
_SPACE_BY_A_MARK = re.compile(r" (?:(?!\w)|(?<!\w ))")
# A template ends and begins between sentences or lines, though the questions may well share their first and last words.
_TEMPLATE_START = re.compile(r".*(?:[.:?!]\s|\n)", re.DOTALL)
_TEMPLATE_END = re.compile(r"(?:(?<=[.?!])\s|\n).*", re.DOTALL)


class TaskText(NamedTuple):
    """The texts that one attempt reports for its task."""

    task_id: str
    # These two are from its grading.
    task: str | None
    expected: str | None
    # From its trace.
    prompts: tuple[str, ...]

    @property
    def texts(self) -> list[str]:
        return [text for text in (self.task, *self.prompts) if text and not text.isspace()]


def prompts_in(given: Any, messages: Any) -> tuple[str, ...]:
    """From a trace's `input` and `messages`. Worked examples may come before an input's question, and in a transcript
    an environment's answers may follow it."""
    if isinstance(given, dict):
        fields = [name for name in _QUESTION_FIELDS if given.get(name)]
        # Beside other fields, such as a passage or a seed, the whole row is the task.
        if len(fields) == 1 and given.keys() <= {*fields, "id", "task_id", "index", "split", "answer", "solution"}:
            given = given[fields[0]]
    asked, said = _prompts("input", given, -1), _prompts("messages", messages, 0)
    # Without its picture, a question would pass for that of every other picture.
    if said and has_marks(said[0]) and not any(map(has_marks, asked)):
        asked = []
    return tuple(dict.fromkeys([*asked, *said]))


def _prompts(field: str, value: Any, question: int) -> list[str]:
    """One of the user's turns, and the whole conversation up to the last of them."""
    if not value:
        return []
    turns = [message for message in conversation_in({field: value}) if message.role not in _INSTRUCTING_ROLES]
    asking = [at for at, message in enumerate(turns) if message.role in _ASKING_ROLES]
    return [turns[asking[question]].text, "\n".join(turn.text for turn in turns[: asking[-1] + 1])] if asking else []


class Template:
    """The sentences with which all of a run's prompts begin and end."""

    def __init__(self, sample: Iterable[TaskText]) -> None:
        prompts = list({item.prompts[-1] for item in sample if item.prompts})
        self._start = self._end = ""
        if len(prompts) > 1:
            start = _TEMPLATE_START.match(shared_start(prompts))
            end = _TEMPLATE_END.search(shared_start([prompt[::-1] for prompt in prompts])[::-1])
            self._start, self._end = start[0] if start else "", end[0] if end else ""

    def question(self, item: TaskText) -> str | None:
        return item.prompts[-1].removeprefix(self._start).removesuffix(self._end) if item.prompts else None


def shared_start(texts: list[str]) -> str:
    return commonprefix(texts)  # noqa: RUF071 (character by character is what is wanted)


def text_key(text: str) -> int:
    return key_of("text", _SPACE_BY_A_MARK.sub("", loosely(text)))


def key_of(*parts: str) -> int:
    """A hash that fits a bigint. It is all that is kept of the tasks of a deleted run."""
    return int.from_bytes(hashlib.blake2b("\0".join(parts).encode(), digest_size=8).digest(), signed=True)
