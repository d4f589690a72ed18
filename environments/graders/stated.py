"""Finds where a reply marks or states its answer. The last such place counts, whatever the kind of answer."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from environments.graders.markup import FORMULA, group_end, plain_characters

# box: \boxed{} or <answer>, which holds the answer and nothing else. label: "Answer:". phrase: "the answer is".
Mark = Literal["box", "label", "phrase"]
# Only the last marks are looked at, which bounds the work that one reply can cause.
MAX_MARKS = 32

_NOUN = (
    r"(?:(?<![a-z])(?:answers?|(?:correct|right|best|closest) (?:choice|option|letter)|final (?:result|value)"
    r"|respuesta|réponse|antwort|resposta|risposta|antwoord|odpowiedź|cevap|jawaban|đáp án|ответ|відповідь)"
    r"|答案|答え|解答|正解|정답|الجواب|الإجابة|उत्तर|คำตอบ|[答답](?= ?:))"
)
_QUALIFIER = r"(?: (?:final[e]?|correct[ae]?|corretta|correta|choice|here|to [^.:\n]{1,60}?))?"
_VERB = (
    r" (?:is|are|(?:would|should|must|will|seems to|appears to|has to) be|es|est|ist|lautet|é|è|là|adalah|هو|هي)\b"
    r"| ?(?:应该?)?[是为為选は은는]|คือ"
)
_STYLING = r"[*_\"'}]{0,4}"
_STATEMENT = re.compile(
    rf"{_NOUN}{_QUALIFIER}{_STYLING}(?:(?P<verb>{_VERB}){_STYLING} ?:?| ?[:=]| - |[ \t]*\n)"
    r"|(?P<choosing>(?:故|所以|因此|应)选择?)|####(?!#)",
    re.IGNORECASE,
)
# "If the answer is 5" and "a common wrong answer is 5" state none.
_NOT_CLAIMED = re.compile(
    r"\b(?:(?:if|whether|unless|suppose|assum\w+|check\w*|verify\w*|(?:might|may|could) (?:think|say))(?: that)?"
    r"|wrong|incorrect|tempting|naive|common|previous|earlier|original|another|other)"
    r"(?: (?:the|my|our|this|your))?(?: (?:final|correct))? \W{0,3}$",
    re.IGNORECASE,
)
_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{| +([^\s${}]+))|<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_DELIMITERS = r"(?:[\s$*]|\\[()\[\],;]|\\q?quad|\\text\{|\})*"
_BESIDE = re.compile(rf"{_DELIMITERS}(?:[,;]|,? ?(?:or|and))?{_DELIMITERS}(?:\w ?= ?)?")
_OR_AFTER = re.compile(
    r"(?:[$*]|\\\))*,? (or (?:maybe |possibly |perhaps )?\W{0,4}(?:\d|[A-Z]\b)[^\n]*?)\.?(?:\n|\. |$)"
)
_OPENING_EMPHASIS = re.compile(r"[*_]{1,3}(?=\s)")
_DISOWNED = re.compile(
    r"(?i)\b(?:scratch that|my mistake|I made an? (?:mistake|error)|that(?:'s| is| was) (?:wrong|incorrect|not right))"
)
_RETRACTION = re.compile(
    r"(?i)(?:^|[.!?,\n-])\s{0,3}(?:but |no |oh,? |hmm,? )?(?:wait\b|actually,|no,|sorry\b|oops\b|correction\b"
    rf"|on second thought|{_DISOWNED.pattern.removeprefix('(?i)')})"
)
_CORRECTION = re.compile(r"(?i)[^\d]{0,60}?\b(?:it(?:'s| is| should be)|should be|I meant?|make that)\b")
# A section that follows the answer and accounts for it.
_EXPLANATION = re.compile(r"(?im)^[#*( ]{0,6}(?:explanation|reason(?:ing)?|why|note|check|verification|proof)\W{0,2}:")
SENTENCE_END = re.compile(r"(?<=[.!?])[*_\"')]{0,3} +|\n")


@dataclass(frozen=True)
class Statement:
    mark: Mark
    # What the box holds, or the line or displayed formula that follows the words.
    text: str
    # The reply from there to its end.
    rest: str


def given_answer(
    reply: str,
    marked: Callable[[Statement], str | None],
    unmarked: Callable[[str], str | None],
    mark: Mark | None = None,
) -> str | None:
    """The answer that a reply gives. `mark` is the one that the text was already taken out of.

    Both readers return None where there is no answer of their kind, and the search goes on. They return an empty
    text for one that they can read only in part, and then the reply has none.
    """
    reply = plain_characters(reply)
    statements = [*([Statement(mark, reply, reply)] if mark else []), *_statements(reply)]
    for statement in reversed(statements):
        if (answer := marked(statement)) is not None:
            return _unless_retracted(answer, statement.rest, unmarked) or None
        if statement.mark == "label" and statement.text:
            # It may head the working as well as the answer. Either way, what came before it is not the answer.
            return _without_explanation(statement.rest, unmarked) or None
    return _without_explanation(reply, unmarked) or None


def last_boxed(text: str) -> str | None:
    boxes = [statement for _, statement in _boxes(text) if statement.rest.startswith("\\")]
    return boxes[-1].text if boxes else None


def line_after(text: str) -> str:
    """The answer that `text` opens with: its first line, or a whole formula that is displayed over several."""
    if emphasis := _OPENING_EMPHASIS.match(text):
        text = text[emphasis.end() :]
    text = text.lstrip()
    formula = FORMULA.match(text)
    start = formula.end() if formula else 0
    line = (text[:start] + text[start:].partition("\n")[0]).strip()
    # The label's own emphasis may close only after it, or after the whole line.
    return re.sub(r"^\*+|(?<!\^)\*+\.?$", "", line) if len(re.findall(r"\*+", line)) == 1 else line


def _statements(reply: str) -> list[Statement]:
    found = _boxes(reply)
    for words in list(_STATEMENT.finditer(reply))[-MAX_MARKS:]:
        before, rest = reply[max(words.start() - 60, 0) : words.start()], reply[words.end() :]
        is_heading = not words[0].endswith("\n") or re.search(r"(?i)(?:^|\n)\W*(?:final )?$", before)
        if is_heading and not _NOT_CLAIMED.search(before):
            mark: Mark = "phrase" if words["verb"] or words["choosing"] else "label"
            found.append((words.start(), Statement(mark, line_after(rest), rest)))
    return [statement for _, statement in sorted(found, key=lambda each: each[0])]


def _boxes(text: str) -> list[tuple[int, Statement]]:
    """Each with where it starts. Answers that are offered side by side are one box, so that a reply cannot hedge."""
    boxes: list[tuple[int, Statement]] = []
    last_end = 0
    for box in list(_BOX.finditer(text))[-MAX_MARKS:]:
        content, end = box[1] or box[2], box.end()
        if content is None:
            closing = group_end(text, end)
            content, end = ("", len(text)) if closing is None else (text[end:closing], closing + 1)
            if closing is not None and not content.strip():
                continue  # The prompt's own "\boxed{}", repeated.
        content = content.strip()
        if boxes and box.start() >= last_end and _BESIDE.fullmatch(text, last_end, box.start()):
            earlier = boxes.pop()[1].text
            content = content if earlier == content else f"{earlier}, {content}"
        if hedge := _OR_AFTER.match(text, end):
            content += f" {hedge[1]}"
        # An element may hold a sentence, as a line after a label does.
        mark: Mark = "box" if box[2] is None else "label"
        boxes.append((box.start(), Statement(mark, content, text[box.start() :] if mark == "box" else content)))
        last_end = end
    return boxes


def _unless_retracted(answer: str, rest: str, unmarked: Callable[[str], str | None]) -> str | None:
    """After second thoughts, the answer stands only if nothing else takes its place."""
    if not (retraction := _RETRACTION.search(rest)):
        return answer
    afterwards = rest[retraction.end() :]
    later = unmarked(afterwards)
    if later and _CORRECTION.match(afterwards):
        return later
    return answer if later == answer or (later is None and not _DISOWNED.search(rest)) else None


def _without_explanation(text: str, unmarked: Callable[[str], str | None]) -> str | None:
    explanation = _EXPLANATION.search(text)
    before = text[: explanation.start()].strip() if explanation else ""
    # A long text before it may be the question, said again.
    answer = unmarked(before) if before and not SENTENCE_END.search(before) else None
    return unmarked(text) if answer is None else answer
