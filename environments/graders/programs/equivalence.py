"""Mathematical equivalence, as a reward function. SymPy evaluates what it parses, so only `caller` loads this."""

import logging
import re
from typing import Any

from math_verify import parse, verify

# Its own timeouts cannot interrupt a long multiplication. They are off, which it would warn of.
logging.getLogger("math_verify").setLevel(logging.ERROR)
_DELIMITED = re.compile(r"(?<!\\)\$|\\boxed|\\[(\[]")
_LATEX_WORD = re.compile(r"\\(?:text|mathrm|begin|end)\{[^}]*\}|\\[A-Za-z]+")
_PLAIN_NAME = re.compile(r"(?<![\\A-Za-z])(sin|cos|tan|log|ln|exp|pi)\b")
_LAST_CLAUSE = re.compile(r".*(?:\bis\b:?|:)(.*)", re.DOTALL)
_MORE_THAN_A_NUMBER = re.compile(r"[\^+π]|\w\*\*?\w|sqrt|\bor\b")
_DENIAL = re.compile(r"(?:\bnot|n['’]t) [$*]*-?[\d./]+\W*$")


def equivalent(answer: list[str], expected: list[str]) -> list[bool]:
    gold = _parsed(expected[0], is_bare=not _DELIMITED.search(expected[0]))
    if not gold:
        raise ValueError("the expected answer is not mathematics that math-verify can read")
    given = _formula_in(answer[0])
    if _DENIAL.search(given) and "\\boxed" not in given:
        return [False]
    return [verify(gold, _parsed(given, is_bare=_is_formula(given)), timeout_seconds=None)]


def _formula_in(text: str) -> str:
    """Of a sentence that ends in a formula with no delimiters, the library would read only one number."""
    clause = None if _DELIMITED.search(text) or _is_formula(text) else _LAST_CLAUSE.match(text)
    ending = clause[1].strip(" \n*.") if clause else ""
    return ending if _MORE_THAN_A_NUMBER.search(ending) and _is_formula(ending) else text


def _is_formula(text: str) -> bool:
    return not (_DELIMITED.search(text) or re.search(r"[A-Za-z]{3}|\bis\b", _LATEX_WORD.sub("", _as_latex(text))))


def _as_latex(text: str) -> str:
    """SymPy's spelling, which Reasoning Gym's answers have."""
    text = re.sub(r"(?<!\\)sqrt\(([^()]*)\)", r"\\sqrt{\1}", text.strip("*").replace("π", "\\pi "))
    return _PLAIN_NAME.sub(r"\\\1", re.sub(r"\*\*(-?\d+)", r"^{\1}", text).replace("**", "^"))


def _parsed(text: str, *, is_bare: bool) -> list[Any]:
    # Without delimiters, it would read "x^2 + 1" as the number 1.
    return parse(f"${_as_latex(text.removesuffix('.'))}$" if is_bare else text, parsing_timeout=None)


# The first call builds the parser, and that must not count against a reply's time.
equivalent(["\\frac{x}{2}"], ["0.5x"])
