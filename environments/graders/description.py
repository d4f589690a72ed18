"""A grader in words, for a recipe whose author wrote none."""

from environments.graders import spec

_OPENING = "Passes a reply that ends its turn and "
FIXED = {
    "last_number": "Passes a reply that ends its turn and whose last number equals the expected answer.",
    "environment": "The environment judges each attempt itself.",
}
PLACES = {
    "reply": "",
    "last_line": " The answer is the reply's last line.",
    "boxed": " The answer is in the last \\boxed{{}}.",
    "tag": " The answer is in the last <{}> element.",
    "after": " The answer follows the last “{}”.",
    "pattern": " The answer is what {} finds.",
}


def is_generated(description: str) -> bool:
    return description in FIXED.values() or description.startswith(_OPENING)


def describe(grader: spec.GraderSpec) -> str:
    if grader.kind in FIXED:
        return FIXED[grader.kind]
    text = f"{_OPENING}{' and '.join(map(demand, grader.deciding))}."
    if grader.answer:
        text += PLACES[grader.answer.place].format(grader.answer.text)
    for part in grader.parts:
        if part.role == "shaping" and isinstance(part, spec.PythonPart):
            text += f" Reward only: {part.weight:g} times the score of {part.function}."
        elif part.role == "shaping":
            text += f" Reward only: {part.weight:+g} if it {demand(part)}."
    return text[:4000]


def demand(part: spec.Part) -> str:
    """Ends the sentence "It passes a reply that ..."."""
    match part:
        case spec.ExactPart():
            return "gives the expected text" + (", in any case" if part.ignore_case else "")
        case spec.NumericPart():
            return f"gives the expected number{' with its unit' if part.require_unit else ''}{_within(part)}"
        case spec.ChoicePart():
            return "picks the expected choice"
        case spec.RegexPart():
            return f"matches {part.pattern or 'the expected pattern'}"
        case spec.MathPart():
            return "is mathematically equal to the expected answer"
        case spec.FormatPart():
            return " and ".join(_forms(part)) or "has its answer in place"
        case spec.PythonPart():
            return f"scores at least {part.pass_at:g} with {part.function}"


def _within(part: spec.NumericPart) -> str:
    margins = [f"{part.absolute_tolerance:g}"] if part.absolute_tolerance else []
    margins += [f"{part.relative_tolerance * 100:g}%"] if part.relative_tolerance else []
    return f" within {' or '.join(margins)}" if margins else ""


def _forms(part: spec.FormatPart) -> list[str]:
    forms = {
        f"consists of {' then '.join(f'<{tag}>' for tag in part.tags)}": part.tags,
        "is valid JSON": part.valid_json,
        f"has the form {part.pattern}": part.pattern,
        f"has at most {part.max_characters} characters": part.max_characters,
    }
    return [words for words, asked in forms.items() if asked]
