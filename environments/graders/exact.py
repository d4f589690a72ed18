"""Compares an answer with the expected text, apart from what a chat model puts around any short answer."""

import re
import unicodedata

from environments.graders.markup import (
    FORMULA,
    inside,
    plain_characters,
    without_emphasis,
    without_latex,
    without_styles,
)
from environments.graders.spec import ExactPart
from environments.graders.stated import Statement, given_answer

_LONGEST = 1000
_WRAPPED = re.compile(r"(\*{1,3}|`{1,3}|[\"'])(.+)\1|「(.+)」|« ?(.+?) ?»")
_UNDERSCORED = re.compile(r"(_{1,2})(.+)\1\.?")
# After a digit, it may be a factorial.
_FULL_STOP = re.compile(r"(?:\.|(?<!\d)!)$")
_ORNAMENT = re.compile(r"^#{2,} |(?<=\S) [✅✔✓]\ufe0f?$")
_FENCED = re.compile(r"\s*```\w*\n(.+)\n```")
_EXPLAINED = re.compile(r"(?:, which|,? because|,? since|\. (?:It|This|That|I hope)) (?!.*\b(?:or|not|wrong)\b).*")
_STRESSED_ENDING = re.compile(r"[^*\n.]{1,200} (?:is|are|was|were) (\*\*[^*\n]+\*\*)\.?")
# A file stores true where its question asks for yes or no, and the other way round.
_TRUTH = {"yes": True, "true": True, "no": False, "false": False}
# Such a word stands alone, unlike those in "no idea" and "true north".
_VERDICT = re.compile(r"(?ia)(?<!not )(?<!n't )\b(yes|no|true|false)(?=[\"']?(?: *$|[.!,;:\n]| [-(]| because| since))")
_CONCLUDING = re.compile(r"(?i)(?:\n|\. |\b(?:so|thus|therefore|statement is|claim is),? )$")
_DOUBT = re.compile(
    r"(?i)\b(?:wait|but|however|actually|maybe|perhaps|unsure|not sure|(?:yes|no|true|false),? (?:or|and))\b"
)


def text_in(answer: str, expected: str, part: ExactPart) -> str:
    """What the answer marks or states, or else all of it."""
    if _is_same(answer, expected, part):
        return answer
    if _plain(expected, part) in _TRUTH:
        return given_answer(answer, lambda statement: _verdict(_stated(statement) or ""), _verdict) or answer
    stated = given_answer(answer, _stated, _stressed) or answer
    return stated if _is_same(stated, expected, part) else _EXPLAINED.sub("", stated[:_LONGEST]) + stated[_LONGEST:]


def same_text(answer: str, expected: str, part: ExactPart) -> bool:
    return _is_same(text_in(answer, expected, part), expected, part)


def _stated(statement: Statement) -> str | None:
    if fenced := _FENCED.match(statement.rest):
        return fenced[1]
    # The end of a JSON member is not part of its text.
    return re.sub(r'(?<=")\s*[,}]$', "", statement.text) or None


def _stressed(reply: str) -> str | None:
    """Of a reply that is one sentence, such as "The capital is **Lima**."."""
    found = _STRESSED_ENDING.fullmatch(reply.strip())
    return found[1] if found else None


def _verdict(text: str) -> str | None:
    """The yes or no that the text opens or concludes with. Empty if it also says the opposite."""
    text = without_latex(without_emphasis(text)).strip(" \n\"'")
    if not (found := list(_VERDICT.finditer(text))):
        return None
    last = found[-1]
    concludes = text[last.end() :] in ("", ".", "!") and _CONCLUDING.search(text[: last.start()][-20:])
    if len({_TRUTH[each[1].casefold()] for each in found}) > 1 or not (concludes or found[0].start() == 0):
        return ""
    return last[1] if concludes or not _DOUBT.search(text) else ""


def _is_same(answer: str, expected: str, part: ExactPart) -> bool:
    if (wanted := _TRUTH.get(_plain(expected, part))) is not None and _TRUTH.get(_plain(answer, part)) is wanted:
        return True
    # Underscores stress an answer, but are part of an expected one such as __init__.
    stressed = _UNDERSCORED.fullmatch(answer.strip())
    return _plain(expected, part) in {_plain(text, part) for text in (answer, stressed and stressed[2]) if text}


def _plain(text: str, part: ExactPart) -> str:
    text = whole = " ".join(plain_characters(text).split())
    for _ in range(3):
        text = _FULL_STOP.sub("", _ORNAMENT.sub("", without_styles(text).strip()))
        if formula := FORMULA.fullmatch(text):
            text = inside(formula).replace("\\ ", " ")
        elif wrapped := _WRAPPED.fullmatch(text):
            text = wrapped[2] or wrapped[3] or wrapped[4]
        else:
            break
    if part.ignore_punctuation:
        # Before a digit, a mark may be a sign or a decimal point. C# is not C, nor 5% 5.
        text = " ".join(re.sub(r"[^\w\s#%](?!\d)", _unless_punctuation, text).split())
    # An answer may be nothing but punctuation.
    text = text or whole
    return text.casefold() if part.ignore_case else text


def _unless_punctuation(found: re.Match[str]) -> str:
    return "" if unicodedata.category(found[0]).startswith("P") else found[0]
