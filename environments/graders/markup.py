"""Writes a reply in one plain way, whatever script, Markdown or LaTeX it came in. Every reader starts from this."""

import re
import unicodedata
from collections.abc import Callable

Rewrites = list[tuple[re.Pattern[str], str | Callable[[re.Match[str]], str]]]

_PUNCTUATION = str.maketrans(
    dict.fromkeys("−‐‑‒–—―﹣－➖", "-")
    | dict.fromkeys("\u00ad\u200b\u200c\u200d\u200e\u200f\u2060\ufeff\r", "")
    | dict(zip("‘’“”⁄∕∗⋅∙✕º˚٫٬٪", "''\"\"//*··×°°.,%", strict=True))
    | {"。": ". ", "、": ", ", "，": ", ", "،": ","}
)
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
# Dollar signs around a formula are not a currency. The second of two prices has a digit after it.
FORMULA = re.compile(
    r"(?s)\$\$([^$]{1,2000})\$\$|\\\[(.{1,2000}?)\\\]|\\\((.{1,2000}?)\\\)"
    r"|(?<!\\)\$(?:((?![\s$])(?:\\.|[^$\\\n]){1,2000}(?<!\s))| ((?:\\.|[^$\\\n]){1,2000}) )\$(?!\d)"
)
_SYMBOLS = {
    **dict.fromkeys(("times", "cdot", "ast"), "×"),
    **dict.fromkeys(("to", "rightarrow", "Rightarrow", "implies", "therefore"), "→"),
    **dict.fromkeys(("left", "right", "displaystyle", "rm", "bf", "checkmark"), ""),
    **dict.fromkeys(("quad", "qquad"), " "),
    **dict.fromkeys(("approx", "simeq", "sim"), "≈"),
    **dict.fromkeys(("circ", "degree"), "°"),
    **{"div": "÷", "mu": "μ", "Omega": "Ω", "euro": "€", "pounds": "£", "dots": "...", "ldots": "..."},
}
_STYLED = re.compile(
    r"\\(?:text(?:bf|it|rm|tt|normal)?|math(?:rm|bf|it|sf|tt)|mbox|emph|underline|boldsymbol|boxed|fbox)\s*\{([^{}]*)\}"
)
_ARGUMENT = r"\s*(?:\{([^{}]*)\}|(\d))"
_PLAIN_NUMBER = re.compile(r"-?\d[\d.,]*")
# Groups are rewritten from the inside out, one level a round.
_DEEPEST = 8


def compile_rewrites(*rules: tuple[str, str | Callable[[re.Match[str]], str]]) -> Rewrites:
    return [(re.compile(pattern), replacement) for pattern, replacement in rules]


def rewritten(text: str, rewrites: Rewrites) -> str:
    for pattern, replacement in rewrites:
        text = pattern.sub(replacement, text)
    return text


def _compatible(text: str) -> str:
    return unicodedata.normalize("NFKC", text).translate(_PUNCTUATION)


# NFKC alone would make 25 of 2⁵, and 31/2 of 3½.
_CHARACTERS = compile_rewrites(
    (r"[⁺⁻]?[⁰¹²³⁴-⁹ⁿ]+", lambda found: f"^{{{_compatible(found[0])}}}"),
    (r"[₀-₉]+", lambda found: f"_{{{_compatible(found[0])}}}"),
    (r" ?([¼-¾⅐-⅞])", lambda found: f" {_compatible(found[1])}"),
    (r"(?<=[０-９])，(?=[０-９])", ","),
    (r"(?<=[A-Za-z])—", " - "),
    (r"(?![0-9])\d", lambda found: str(unicodedata.digit(found[0]))),
)
_EMPHASIS = compile_rewrites(
    (r"(?m)^> (?=\*\*)", ""),
    (r"(?<=[0-9a-z)])\*\*(-?\d+(?:\.\d+)?|(?=\())(?!\*)", lambda found: f"^{{{found[1]}}}" if found[1] else "^"),
    (r"(?<=[0-9A-Za-z)}])(?:\*| \* )(?=-?[0-9A-Za-z(\\$])", " × "),
    (r"(?<![\^*])\*+|`+|(?<![\w}\\)])_+|_+(?![\w{\\(])|</?[a-z][a-z0-9]{0,9}>", ""),
)


def plain_characters(text: str) -> str:
    """ASCII digits, signs and punctuation, with powers and indices as LaTeX writes them."""
    return (
        text.replace("\r", "") if text.isascii() else _compatible(rewritten(text, _CHARACTERS).translate(_PUNCTUATION))
    )


def without_emphasis(text: str) -> str:
    """Asterisks that multiply or raise to a power become those operators."""
    return rewritten(text, _EMPHASIS)


def inside(formula: re.Match[str]) -> str:
    """What a match of `FORMULA` holds."""
    return next(filter(None, formula.groups())).strip()


def _fraction(found: re.Match[str]) -> str:
    terms = [(found[2] or found[3] or "").strip(), (found[4] or found[5] or "").strip()]
    are_numbers = all(map(_PLAIN_NUMBER.fullmatch, terms))
    return (f"{found[1]} " if found[1] else "") + "/".join(term if are_numbers else f"({term})" for term in terms)


_COMMANDS = compile_rewrites(
    # In a formula a space means nothing, so a dash that opens one is a sign.
    (FORMULA.pattern, lambda found: re.sub(r"^- +", "-", inside(found))),
    (r"\\\\|\\(?:begin|end)\{(?:align|equation|gather)[a-z*]*\}", "\n"),
    (r"\\[!()\[\]]|&(?==)", ""),
    (r"\{([,.])\}", r"\1"),
    (r"\\[,;: ]|(?<=\d)~(?!\d)", " "),
    (r"\\([%$&#])", r"\1"),
    (r"\\([A-Za-z]+)", lambda found: _SYMBOLS.get(found[1], found[0])),
)
_GROUPS = compile_rewrites(
    (_STYLED.pattern, r"\1"),
    (r"([\^_])\{ ?([-+]?\d+|°) ?\}", r"\1\2"),
    (rf"(?:(\d) ?)?\\[cdt]?frac{_ARGUMENT}{_ARGUMENT}", _fraction),
)
_LEFT_OVER = compile_rewrites((r"\^ ?°", "°"), (r"\\?\{", "("), (r"\\?\}", ")"), (r"[^\S\n]+", " "))


def without_latex(text: str) -> str:
    """Commands that only style go. One that may change the meaning stays, so that what it governs is not read."""
    text = rewritten(text, _COMMANDS)
    for _ in range(_DEEPEST):
        before, text = text, rewritten(text, _GROUPS)
        if text == before:
            break
    return rewritten(text, _LEFT_OVER)


def without_styles(text: str) -> str:
    for _ in range(_DEEPEST):
        text = _STYLED.sub(r"\1", text)
    return text


def group_end(text: str, start: int) -> int | None:
    """Where the braces close that opened just before `start`."""
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return brace.start()
    return None
