import re
import unicodedata

from environments.graders.spec import ExactPart

_PLAIN_QUOTES = str.maketrans("‘’“”", "''\"\"")
_WRAPPERS = ("**", "*", "`", '"', "'")
_LATEX_TEXT = re.compile(r"\\text(?:bf)?\{([^{}]*)\}")


def same_text(answer: str, expected: str, part: ExactPart) -> bool:
    accepted = expected.split(part.separator) if part.separator else [expected]
    return _plain(answer, part) in {_plain(text, part) for text in accepted if text.strip()}


def _plain(text: str, part: ExactPart) -> str:
    """Without what a chat model puts around any short answer: emphasis, quotes and a full stop."""
    whole = " ".join(unicodedata.normalize("NFC", text).translate(_PLAIN_QUOTES).split())
    text = _LATEX_TEXT.sub(r"\1", whole).removesuffix(".")
    for mark in _WRAPPERS:
        if text.startswith(mark) and text.endswith(mark):
            text = text[len(mark) : -len(mark)].removesuffix(".")
    if part.ignore_punctuation:
        # Before a digit, a mark may be a sign or a decimal point. C# is not C, nor 5% 5.
        text = " ".join(re.sub(r"[^\w\s#%](?!\d)", _unless_punctuation, text).split())
    # An answer may be nothing but punctuation.
    text = text or whole
    return text.casefold() if part.ignore_case else text


def _unless_punctuation(found: re.Match[str]) -> str:
    return "" if unicodedata.category(found[0]).startswith("P") else found[0]
