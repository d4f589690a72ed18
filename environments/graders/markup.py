"""Writes the numbers of a reply in one plain way, whatever Markdown or LaTeX they came in."""

import re
import unicodedata
from typing import Any

_PLAIN_DIGITS = str.maketrans("−–－．％０１２３４５６７８９", "---.%0123456789")
_ACCOUNTANTS_NEGATIVE = re.compile(r"\(([$€£]?[0-9][0-9.,]*%?)\)|([0-9][0-9.,]*)-")
_SUBSTITUTES = {"\\%": "%", "\\$": "$", "{,}": ",", "\\,": "\u202f", "\\times": "×", "\\cdot": "×", "^{": "^"}
# Dollar signs around a formula are not a currency. The second of two prices has a digit after it.
_FORMULA = re.compile(r"(?<!\\)\$\$?( ?)([^\s$](?:[^$\n]*[^\s$\\])?)\1\$\$?(?!\d)")


def _degrees(found: re.Match[str]) -> str:
    return f"°{''.join(found.groups('')).upper()}"


_REWRITES: list[tuple[re.Pattern[str], Any]] = [
    (re.compile(pattern), plain)
    for pattern, plain in (
        (r"(?<=\d) ?(?=\\[dt]?frac|[¼-¾⅐-⅞])", " "),
        (r"[¼-¾⅐-⅞]", lambda found: unicodedata.normalize("NFKC", found[0]).replace("\u2044", "/")),
        (r"\\[dt]?frac\{(-?\d{1,30})\}\{(\d{1,30})\}", r"\1/\2"),
        (r"(?<=\d)\*\*(?=\d)", "^"),
        (r"(?<=\d) ?\* ?(?=\d)", "×"),
        (r"\\(?:fbox|text(?:bf)?|math(?:rm|bf))\{|\\[;!]|[*}]", ""),
        (r"\\ |(?<=\d)~(?!\d)", " "),
        (r"(?:\^\\circ|°|degrees?)\s{0,2}(?:([CF])\b|(?i:(c)elsius|(f)ahrenheit))", _degrees),
        (r"\^\\circ", "°"),
        (r"(?i)\b(?:negative|minus) (?=\d)", "-"),
    )
]


def without_markup(text: str) -> str:
    text = text.translate(_PLAIN_DIGITS)
    if negative := _ACCOUNTANTS_NEGATIVE.fullmatch(text):
        return f"-{negative[1] or negative[2]}"
    text = _FORMULA.sub(r"\2", text)
    for old, new in _SUBSTITUTES.items():
        text = text.replace(old, new)
    for pattern, plain in _REWRITES:
        text = pattern.sub(plain, text)
    return text
