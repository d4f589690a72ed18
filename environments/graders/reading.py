"""Finds the answer in a reply, and checks a reply's form."""

import json
import re

from environments.graders.spec import AnswerPlace, FormatPart, compiled, first_match
from environments.graders.stated import Mark, last_boxed, line_after

# Of a longer answer, the end counts. This bounds the work that one saved answer can cause.
MAX_ANSWER_CHARACTERS = 10_000
_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL)
THINKING, END_OF_THINKING = "<think>", "</think>"
# What each place is to the readers, which are strictest with a box.
MARKS: dict[str, Mark] = {"boxed": "box", "tag": "label", "after": "label"}


def answer_in(reply: str, where: AnswerPlace | None) -> str | None:
    found = _found(reply, where or AnswerPlace())
    return (found or "").strip()[-MAX_ANSWER_CHARACTERS:] or None


def _found(reply: str, where: AnswerPlace) -> str | None:
    text, said = where.text or "", without_thinking(reply)
    match where.place:
        case "reply":
            return said
        case "last_line":
            return said.rpartition("\n")[2]
        case "boxed":
            return last_boxed(said)
        case "tag":
            before, closed, _ = said.rpartition(f"</{text}>")
            _, opened, inside = before.rpartition(f"<{text}>")
            return inside if opened and closed else None
        case "after":
            return _after(text, said)
        case "pattern":
            return first_match(text, said)


def without_thinking(reply: str) -> str:
    """What a reasoning model only considered is not its answer, and neither is thinking that never ends."""
    return reply.rpartition(END_OF_THINKING)[2].partition(THINKING)[0].strip()


def with_thinking_opened(reply: str) -> str:
    """For a reply whose prompt is not known. If it closes thinking that it never opened, the chat template did."""
    thought, closed, _ = reply.partition(END_OF_THINKING)
    return f"{THINKING}\n{reply}" if closed and THINKING not in thought else reply


def _after(mark: str, text: str) -> str | None:
    """Models put the mark in bold or italics, with or without its colon, or else the whole line."""
    pattern = re.escape(mark.removesuffix(":")) + r"[*_]{0,3} ?[:：]" * mark.endswith(":")
    *earlier, rest = re.split(pattern, text, flags=re.IGNORECASE)
    return line_after(rest) if earlier else None


def placed(answer: str, where: AnswerPlace | None) -> str:
    """The answer where a grader would look for it."""
    match where:
        case AnswerPlace(place="boxed"):
            return f"\\boxed{{{answer}}}"
        case AnswerPlace(place="tag"):
            return f"<{where.text}>{answer}</{where.text}>"
        case AnswerPlace(place="after"):
            return f"{where.text} {answer}"
    return answer


def has_form(reply: str, form: FormatPart) -> bool:
    reply = reply.strip()
    return (
        (not form.tags or _is_elements(reply, form.tags))
        and (not form.valid_json or _is_json(reply))
        and (not form.pattern or compiled(form.pattern).fullmatch(reply) is not None)
        and (not form.max_characters or len(reply) <= form.max_characters)
    )


def _is_elements(reply: str, tags: list[str]) -> bool:
    if any(reply.count(mark) != 1 for tag in tags for mark in (f"<{tag}>", f"</{tag}>")):
        return False
    for tag in tags:
        element, closed, reply = reply.partition(f"</{tag}>")
        if not (closed and element.lstrip().startswith(f"<{tag}>")):
            return False
    return not reply


def _is_json(reply: str) -> bool:
    fenced = _FENCE.fullmatch(reply)
    try:
        # Python reads NaN and Infinity, which JSON does not have. `int` refuses them.
        json.loads(fenced[1] if fenced else reply, parse_constant=int)
    except (ValueError, RecursionError):
        return False
    return True
