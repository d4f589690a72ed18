"""Form fields that take what people type, or say exactly what is ambiguous about it."""

import re
import shlex
from decimal import Decimal
from typing import Any

from django import forms

from runs.protocol.billing import money_text
from runs.protocol.fields import MAX_DOLLARS
from teams.refusals import Refused

_GROUPED = r"(?:[0-9]+|[1-9][0-9]{0,2}(?:,[0-9]{3})+)"
_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86_400),
}
_SPAN = r"([0-9]+(?:\.[0-9]+)?|\.[0-9]+)\s*([a-z]+)[\s,]*"
_SINGLE_QUOTED = r"'[^']*'"
_DOUBLE_QUOTED = r'"(?:\\.|[^"\\])*"'
_QUOTED = re.compile(rf"\\.|{_SINGLE_QUOTED}|{_DOUBLE_QUOTED}", re.DOTALL)


def add_refusal(form: forms.BaseForm, refusal: Refused) -> None:
    """Show an action's problems beside their fields."""
    for problem in refusal.problems:
        form.add_error(problem.field if problem.field in form.fields else None, problem.message)


class _Typed(forms.Field):
    """Parses trimmed text, and gives None for none."""

    max_length = 100
    attrs: dict[str, str] = {}

    def widget_attrs(self, widget: forms.Widget) -> dict[str, Any]:
        return {"autocomplete": "off", **self.attrs}

    def to_python(self, value: Any) -> Any:
        text = "" if value is None else str(value).strip()
        if len(text) > self.max_length:
            raise forms.ValidationError(f"Use at most {self.max_length:,} characters.")
        return self.parse(text) if text else None

    def parse(self, text: str) -> Any:
        raise NotImplementedError


class MoneyField(_Typed):
    """US dollars, as a Decimal that is not negative."""

    attrs = {"inputmode": "decimal"}

    def parse(self, text: str) -> Decimal:
        digits = re.sub(r"^(?:US\$|USD|\$)\s*|\s*(?:USD|\$)$", "", text, flags=re.IGNORECASE)
        if re.match(r"\$?[-−]", text):
            raise forms.ValidationError("An amount cannot be negative.")
        if not re.fullmatch(rf"{_GROUPED}(?:\.[0-9]*)?|\.[0-9]+", digits):
            raise forms.ValidationError(_not_an_amount(text, digits))
        amount = Decimal(digits.replace(",", ""))
        if amount > MAX_DOLLARS:
            raise forms.ValidationError(f"Enter at most ${MAX_DOLLARS:,}.")
        if amount != round(amount, 6):
            raise forms.ValidationError("Use at most six decimal places.")
        return amount

    def prepare_value(self, value: Any) -> Any:
        return money_text(value) if isinstance(value, Decimal) else value


def _not_an_amount(text: str, digits: str) -> str:
    if re.fullmatch(r"[0-9]+,[0-9]+", digits):
        decimal, whole = digits.replace(",", "."), int(digits.replace(",", ""))
        return f"“{text}” is ambiguous: it could be {decimal} or {whole}. Write decimals with a point."
    if re.fullmatch(r"[0-9.,]*,[0-9.,]*", digits):
        return f"“{text}” is ambiguous. Write decimals with a point and thousands with commas, as in 1,000.50."
    return f"“{text}” is not an amount in US dollars. Write it like 5 or $1,000.50."


class CountField(forms.IntegerField):
    """A whole number, with or without thousands separators."""

    widget = forms.TextInput(attrs={"inputmode": "numeric", "autocomplete": "off"})

    def to_python(self, value: Any) -> int | None:
        text = "" if value is None else str(value).strip()
        if re.fullmatch(rf"-?{_GROUPED}", text):
            text = text.replace(",", "")
        elif re.fullmatch(r"[0-9]+,[0-9]+|[0-9]+\.[0-9]{3}", text):
            raise forms.ValidationError(f"“{text}” is ambiguous. Write a whole number, like 1500 or 1,500.")
        return super().to_python(text)


class DurationField(_Typed):
    """Whole seconds, from "90s", "1h 30m", "1.5 hours" or "1:30:00". A bare number needs `unit` to have a meaning."""

    def __init__(self, *, unit: str | None = None, **options: Any) -> None:
        super().__init__(**options)
        self.unit = unit

    def parse(self, text: str) -> int:
        seconds = self._seconds(text)
        if seconds != int(seconds):
            raise forms.ValidationError(f"“{text}” is not a whole number of seconds.")
        if seconds >= 2**31:
            raise forms.ValidationError(f"“{text}” is too long.")
        return int(seconds)

    def _seconds(self, text: str) -> Decimal:
        if clock := re.fullmatch(r"([0-9]+):([0-5][0-9]):([0-5][0-9])", text):
            return Decimal(int(clock[1]) * 3600 + int(clock[2]) * 60 + int(clock[3]))
        if clock := re.fullmatch(r"([0-9]+):([0-5][0-9])", text):
            first, second = clock.groups()
            raise forms.ValidationError(f"“{text}” is ambiguous. Write {first}h {second}m or {first}m {second}s.")
        if re.fullmatch(r"[0-9]+(?:\.[0-9]+)?", text):
            if self.unit is None:
                raise forms.ValidationError(f"“{text}” needs a unit: {text}s, {text}m or {text}h.")
            return Decimal(text) * _SECONDS[self.unit]
        spans = re.findall(_SPAN, text.lower())
        if not re.fullmatch(f"(?:{_SPAN})+", text.lower()) or any(unit not in _SECONDS for _, unit in spans):
            raise forms.ValidationError(f"“{text}” is not a length of time. Write it like 90s, 45m or 1h 30m.")
        return sum((Decimal(count) * _SECONDS[unit] for count, unit in spans), Decimal(0))

    def prepare_value(self, value: Any) -> Any:
        if not isinstance(value, int):
            return value
        counts = {"h": value // 3600, "m": value // 60 % 60, "s": value % 60}
        return " ".join(f"{count}{unit}" for unit, count in counts.items() if count) or "0s"


class CommandField(_Typed):
    """A command as it would be typed in a terminal, as a list of arguments.

    Text that only a shell can run (pipes, variables, globs, several lines) becomes `sh -c TEXT`.
    """

    max_length = 100_000
    widget = forms.Textarea(attrs={"rows": 3})
    attrs = {"class": "mono", "spellcheck": "false", "autocapitalize": "off"}

    def parse(self, text: str) -> list[str]:
        if "\0" in text:
            raise forms.ValidationError("A command cannot hold a NUL character.")
        text = text.replace("\r\n", "\n").removeprefix("$ ")
        # Spaces after a continuation's backslash are invisible, and a common leftover of pasting.
        joined = re.sub(rf"(\\[ \t]*\n)|\\.|{_SINGLE_QUOTED}|{_DOUBLE_QUOTED}", _join_lines, text, flags=re.DOTALL)
        unquoted = _QUOTED.sub("_", joined)
        if re.search("[“”‘’]", unquoted):
            raise forms.ValidationError("The command has curly quotes, which a shell takes as text. Use ' or \".")
        if _leaves_a_quote_open(joined):
            raise forms.ValidationError("The command has a quote that is never closed.")
        if _needs_shell(joined, unquoted):
            return ["sh", "-c", joined]
        try:
            return shlex.split(joined)
        except ValueError:
            raise forms.ValidationError("The command ends with a backslash.") from None

    def prepare_value(self, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        is_script = len(value) == 3 and value[:2] == ["sh", "-c"] and _needs_shell(value[2], _QUOTED.sub("_", value[2]))
        return value[2] if is_script else shlex.join(value)


def _join_lines(match: re.Match[str]) -> str:
    if match[1]:
        return ""
    return match[0].replace("\\\n", "") if match[0].startswith('"') else match[0]


def _leaves_a_quote_open(text: str) -> bool:
    # Quotes nest in a substitution and mean nothing in a here-document, so only the shell can judge those.
    if re.search(r"<<|\$\(|`", text) and _needs_shell(text, _QUOTED.sub("_", text)):
        return False
    outside = re.sub(rf"{_QUOTED.pattern}|(?<!\S)#[^\n]*", "", text, flags=re.DOTALL)
    return "'" in outside or '"' in outside


def _needs_shell(text: str, unquoted: str) -> bool:
    expands = any(part.startswith('"') and re.search("[$`]", part) for part in _QUOTED.findall(text))
    return expands or bool(re.search(r"[|&;<>()$`*?\n]|(?:^|\s)[#~]|^\w+=", unquoted))
