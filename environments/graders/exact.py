"""Compares an answer with the expected text, apart from what a chat model puts around any short answer."""

import re
import unicodedata

from environments.graders.markup import FORMULA, inside, plain_characters, without_styles
from environments.graders.spec import ExactPart
from environments.graders.stated import Statement, given_answer

_WRAPPED = re.compile(r"(\*{1,3}|`{1,3}|[\"'])(.+)\1|「(.+)」|« ?(.+?) ?»")
_UNDERSCORED = re.compile(r"(_{1,2})(.+)\1\.?")
# After a digit, it may be a factorial.
_FULL_STOP = re.compile(r"(?:\.|(?<!\d)!)$")


def text_in(answer: str, expected: str, part: ExactPart) -> str:
    """What the answer marks or states, or else all of it."""
    if _is_same(answer, expected, part):
        return answer
    return given_answer(answer, _stated, lambda _: None) or answer


def same_text(answer: str, expected: str, part: ExactPart) -> bool:
    return _is_same(text_in(answer, expected, part), expected, part)


def _stated(statement: Statement) -> str | None:
    # The end of a JSON member is not part of its text.
    return re.sub(r'(?<=")\s*[,}]$', "", statement.text) or None


def _is_same(answer: str, expected: str, part: ExactPart) -> bool:
    # Underscores stress an answer, but are part of an expected one such as __init__.
    stressed = _UNDERSCORED.fullmatch(answer.strip())
    return _plain(expected, part) in {_plain(text, part) for text in (answer, stressed and stressed[2]) if text}


def _plain(text: str, part: ExactPart) -> str:
    text = whole = " ".join(plain_characters(text).split())
    for _ in range(3):
        text = _FULL_STOP.sub("", without_styles(text).strip())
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
