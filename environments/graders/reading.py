"""Finds the answer in a reply, and checks a reply's form."""

import json
import re

from environments.graders.patterns import compiled, first_match
from environments.graders.spec import AnswerPlace, FormatPart

# Of a longer answer, the end counts. This bounds the work that one saved answer can cause.
MAX_ANSWER_CHARACTERS = 10_000
_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL)
_BOX_BESIDE = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}[\s$\\()]*(,? ?or|,? ?and|,)[\s$\\()]*$")


def answer_in(reply: str, where: AnswerPlace | None) -> str | None:
    found = _found(reply, where or AnswerPlace())
    return (found or "").strip()[-MAX_ANSWER_CHARACTERS:] or None


def _found(reply: str, where: AnswerPlace) -> str | None:
    text = where.text or ""
    # What a reasoning model only considered is not its answer.
    said = reply.rpartition("</think>")[2].partition("<think>")[0].strip()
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


def _after(mark: str, text: str) -> str | None:
    """Models put the mark in bold, with or without its colon, or else the whole line."""
    pattern = re.escape(mark.removesuffix(":")) + r"(?:\*\*)?:" * mark.endswith(":")
    *earlier, rest = re.split(pattern, text, flags=re.IGNORECASE)
    if not earlier:
        return None
    line = re.sub(r"^\*\*\s", "", rest).strip().partition("\n")[0].strip()
    return re.sub(r"\*\*\.?$", "", line) if line.count("**") == 1 else line


def last_boxed(text: str) -> str | None:
    """With a box that is offered beside it, so that a reply cannot pass by boxing several answers."""
    before, opened, rest = text.rpartition("\\boxed{")
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", rest if opened else ""):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            inside, beside = rest[: brace.start()], _BOX_BESIDE.search(before[-500:])
            return f"{beside[1]} {beside[2]} {inside}" if beside and beside[1] != inside else inside
    return None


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
