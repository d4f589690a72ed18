"""Reads the formula that a reply gives, and settles what needs no algebra. Nothing here evaluates text."""

import re
from collections.abc import Callable

from environments.graders.exact import same_text, text_in
from environments.graders.markup import (
    FORMULA,
    compile_rewrites,
    inside,
    plain_characters,
    rewritten,
    without_emphasis,
    without_styles,
)
from environments.graders.numeric import expected_quantities, same_numbers
from environments.graders.quantities import SCALE_WORDS, Quantity
from environments.graders.spec import ExactPart, NumericPart
from environments.graders.stated import SENTENCE_END, Mark, Statement, given_answer, last_boxed
from environments.graders.stated_numbers import NumberReader

_NUMBERS = NumberReader(prefers_fraction=True)
_COMMAND = re.compile(r"\\(?:text\w*|mathrm|mbox|operatorname|begin|end)\{[^}]*\}|\\[A-Za-z]+")
_PROSE = re.compile(r"[^\W\d_]{3}|\b(?:is|so|to|of|be|we|it|as|by|at|on|no)\b|[^\x00-\u22ff]")
_JOINED = re.compile(r" ?(?:,|,? ?(?:and|or)) ?")
_LAST_CLAUSE = re.compile(r"(?s).*(?:\b(?:is|are|be|equals|get)\b:?|: |[是为])(.*)")
_REASON = re.compile(r",? (?:because|since|which|as|where|when|for)\b.*|\.$", re.DOTALL)
# Neither a condition nor a variable that a sentence names is its answer: "42 ways to seat $n$ people for $n = 3$".
_BY_THE_WAY = re.compile(
    rf"(?s) (?:for|when|where|if) (?:{FORMULA.pattern.removeprefix('(?s)')})|(?<= )\$[a-z]\$(?= \w)"
)
_DENIAL = re.compile(r"(?:\b(?:can)?not|n't)(?: be)? $")
_UNIT = re.compile(r"(?<=[^\s,=(])(?:\\[,; ]|[ ~])*\\(?:text|mathrm|mbox)\{ *([A-Za-z./ ]{1,30})\}(?:\^\{?\d\}?)?$")
_CHANGES_THE_AMOUNT = {*SCALE_WORDS, "or", "not", "more", "less", "squared", "cubed", "percent", "i", "e"}
_BASE = re.compile(r"(?<=[0-9A-F])_\{?(\d+)\}?")
_TIME = re.compile(r"\d{1,2}:\d\d(?::\d\d)?(?: ?[AaPp]\.?[Mm]\.?)?")
_AS_LATEX = compile_rewrites(
    (r" (?:square |cubic )?(?:[cmk]m|kg|units|degrees|radians|inches|feet|meters|dollars)$", ""),
    (r" ?°[CF]$", ""),
    (r"\^\((-?\d+)\)", r"^{\1}"),
    (r"(?<=\d) x (?=10\^)", "×"),
    (r"(?<!\\)(?:sqrt|√) ?(?:\(([^()]*)\)|(\d+(?:\.\d+)?|[a-z]))", lambda found: f"\\sqrt{{{found[1] or found[2]}}}"),
    (r"(?<![\\A-Za-z])(sin|cos|tan|log|ln|exp|pi)\b", r"\\\1"),
    (
        "[π√×·÷±∞≤≥≠∪°θαβ]",
        lambda found: {
            **{"π": "\\pi ", "√": "\\sqrt", "×": "\\cdot ", "·": "\\cdot ", "÷": "/", "±": "\\pm ", "∞": "\\infty "},
            **{"≤": "\\le ", "≥": "\\ge ", "≠": "\\ne ", "∪": "\\cup ", "°": "^\\circ "},
            **{"θ": "\\theta ", "α": "\\alpha ", "β": "\\beta "},
        }[found[0]],
    ),
    (r"(?<=\d)(?:\\,|,\\!|\{,\}| )(?=\d{3}(?!\d))", ""),
    # The parser would add two numbers that stand side by side.
    (r"(?<![\w^_.])(?<!frac )(\d+) +(?=\d+(?![\d/]))", r"\1, "),
    (r"(?<![\w.])(\d+(?:\.\d+)?)[eE]([-+]?\d+)(?![\w.])", r"(\1 \\cdot 10^{\2})"),
    (r"\^(-?\d{2,}|-\d)", r"^{\1}"),
)


def formula_in(reply: str, expected: str, mark: Mark | None = None) -> str | None:
    if _is_time_or_word(_bare(expected)):
        return text_in(reply, expected, ExactPart())
    return given_answer(reply, _marked, _unmarked, mark)


def same_formula(answer: str, expected: str, equivalent: Callable[[str, str], bool]) -> bool:
    """`answer` is what `formula_in` read. `equivalent` does the algebra, on LaTeX."""
    expected = plain_characters(expected).strip()
    expected = _bare(last_boxed(expected) or expected)
    if answer.split() == expected.split():
        return True
    if _is_time_or_word(expected):
        return same_text(_squeezed(answer), _squeezed(expected), ExactPart())
    given, wanted = _number(answer), _number(expected)
    if given and wanted:
        if same_numbers(answer, expected, NumericPart()):
            return True
        # What is left to algebra is 4/2 for 2, and a fraction to six decimals.
        if given.unit or given.scale or wanted.unit or wanted.scale or not (given.is_fraction or wanted.is_fraction):
            return False
    # The parser drops the base of a number.
    if (bases := _BASE.findall(answer)) and bases != _BASE.findall(expected):
        return False
    return equivalent(_latex(answer, given), _latex(expected, wanted))


def _squeezed(text: str) -> str:
    return re.sub(r"\\[,; ]|\s", "", without_styles(text))


def _is_time_or_word(expected: str) -> bool:
    """Algebra would take the one for a ratio, and the other for a product whose letters may come in any order."""
    text = _squeezed(expected)
    # A product is written in the order of the alphabet.
    is_word = text.isalpha() and len(text) > 2 and list(text) != sorted(text) and _PROSE.search(_as_latex(text))
    return bool(is_word or _TIME.fullmatch(text))


def _as_latex(text: str) -> str:
    return rewritten(text, _AS_LATEX).strip()


def _number(text: str) -> Quantity | None:
    """Only where all of the text is one number, as the numeric grader reads it."""
    found = expected_quantities(text, NumericPart())
    # In a formula, brackets do not make an amount negative, and a letter that is not set as text is a variable.
    is_algebra = text.startswith("(") or re.search(
        r"(?<![A-Za-z])[A-Za-z]{1,2}(?![A-Za-z])(?![-+]?\d)", _COMMAND.sub("", text)
    )
    return found[0] if len(found) == 1 and not is_algebra else None


def _latex(text: str, number: Quantity | None) -> str:
    if number and number.number is not None and (number.is_fraction or number.scale) and number.unit != "%":
        value = number.number * (number.scale or 1)
        return f"\\frac{{{value.numerator}}}{{{value.denominator}}}"
    text = _as_latex(text)
    unit = _UNIT.search(text)
    return text[: unit.start()] if unit and not _CHANGES_THE_AMOUNT & set(unit[1].lower().split()) else text


def _bare(text: str) -> str:
    text = FORMULA.sub(inside, without_emphasis(text)).strip()
    return re.sub(r"(?<!\\right)\.$", "", text).strip()


def _is_formula(text: str) -> bool:
    words = _COMMAND.sub("", re.sub(r"\b(?:or|and)\b", ",", _as_latex(text)))
    return bool(text) and not _PROSE.search(words)


def _marked(statement: Statement) -> str | None:
    text = _bare(statement.text)
    if statement.mark == "box":
        return text
    opening = _bare(_REASON.sub("", SENTENCE_END.split(text.replace("\n", " "))[0])).strip('"')
    is_calculation = (
        statement.mark == "label" and "=" in opening and re.search(r"\d", statement.rest.partition(statement.text)[2])
    )
    if _is_formula(opening) and not is_calculation:
        return opening
    line = without_emphasis(statement.text).strip()
    if (formula := FORMULA.match(line)) and not is_calculation and not re.match(r"[^.]*\bor\b", line[formula.end() :]):
        return _with_scale(formula)
    return _NUMBERS.marked(statement)


def _unmarked(reply: str) -> str | None:
    """The formula or number that comes last."""
    text = without_emphasis(reply).strip()
    if ("\n" not in text or FORMULA.fullmatch(text)) and _is_formula(bare := _bare(text)):
        return bare
    reply, text = _BY_THE_WAY.sub("", reply), _BY_THE_WAY.sub("", text)
    formulas = list(FORMULA.finditer(text))
    if formulas and not re.search(r"\d", text[formulas[-1].end() :]):
        first = len(formulas) - 1
        while first and _JOINED.fullmatch(text, formulas[first - 1].end(), formulas[first].start()):
            first -= 1
        if _DENIAL.search(text[: formulas[first].start()][-20:]):
            return ""
        return ", ".join([*map(inside, formulas[first:-1]), _with_scale(formulas[-1])])
    last_line = text.rpartition("\n")[2].removeprefix("- ")
    clause = _LAST_CLAUSE.match(last_line)
    if clause and _DENIAL.search(last_line[: clause.start(1)][-20:] + " "):
        return ""
    ending = _bare(clause[1] if clause else last_line)
    return ending if _is_formula(ending) and re.search(r"\d|\\", ending) else _NUMBERS.unmarked(reply)


def _with_scale(formula: re.Match[str]) -> str:
    word = re.match(r" (\w+)", formula.string[formula.end() :])
    return inside(formula) + (word[0] if word and word[1].lower() in SCALE_WORDS else "")
