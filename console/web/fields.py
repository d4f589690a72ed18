"""Form fields that accept what people type, or say exactly what is ambiguous about it."""

import csv
import json
import math
import re
import shlex
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any

from django import forms

from runs.protocol.fields import MAX_DOLLARS
from runs.protocol.spec import money_text
from runs.protocol.text import MAX_DEPTH, storable, storable_text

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
_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_QUOTED_VALUE = re.compile(r"""("(?:\\.|[^"\\])*"|'[^']*')\s*(?:#.*)?""")


def text_field(label: str, placeholder: str = "", help_text: str = "", max_length: int = 200) -> forms.CharField:
    widget = forms.TextInput({"placeholder": placeholder, "autocomplete": "off"})
    return forms.CharField(label=label, required=False, max_length=max_length, help_text=help_text, widget=widget)


def choice_field(label: str, choices: Iterable[Any] = (), help_text: str = "", **options: Any) -> forms.ChoiceField:
    return forms.ChoiceField(label=label, required=False, choices=choices, help_text=help_text, **options)


def checkboxes_field(label: str, choices: Iterable[Any] = (), help_text: str = "") -> forms.MultipleChoiceField:
    return forms.MultipleChoiceField(
        label=label, required=False, choices=choices, help_text=help_text, widget=forms.CheckboxSelectMultiple
    )


def code_box(placeholder: str, rows: int = 3) -> forms.Textarea:
    attrs = {"rows": rows, "class": "mono", "spellcheck": "false", "autocapitalize": "off", "placeholder": placeholder}
    return forms.Textarea(attrs)


class ProseField(forms.CharField):
    """Several lines, with the line breaks that the model will read and not those that a browser sends."""

    def __init__(self, label: str, help_text: str = "", rows: int = 2) -> None:
        widget = forms.Textarea({"rows": rows})
        super().__init__(label=label, required=False, strip=False, help_text=help_text, widget=widget)

    def to_python(self, value: Any) -> str:
        return (super().to_python(value) or "").replace("\r\n", "\n")


class _ParsedField(forms.Field):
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


class MoneyField(_ParsedField):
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


class NumberField(forms.Field):
    """An int or a float, as typed. The action that takes it knows its range."""

    def widget_attrs(self, widget: forms.Widget) -> dict[str, Any]:
        return {"autocomplete": "off", "spellcheck": "false"}

    def to_python(self, value: Any) -> Any:
        text = "" if value is None else str(value).strip()
        return _number(text) if text else None

    def prepare_value(self, value: Any) -> Any:
        return str(value).removesuffix(".0") if isinstance(value, float) else value


class NumbersField(NumberField):
    """One or more, separated by commas or spaces."""

    def __init__(self, *, whole: bool, **options: Any) -> None:
        super().__init__(**options)
        self.whole = whole

    def to_python(self, value: Any) -> list[int | float]:
        text = self.prepare_value(value) or ""
        if not self.whole and (pair := re.search(r"(?<![0-9.e-])[0-9]+,[0-9]+(?![0-9.e])", text)):
            advice = "Write decimals with a point, and put a space after each comma."
            raise forms.ValidationError(f"“{pair[0]}” is ambiguous: it could be one number or two. {advice}")
        return [_number(each) for each in re.split(r"[,;\s]+", text) if each]

    def prepare_value(self, value: Any) -> Any:
        if isinstance(value, int | float):
            value = [value]
        return ", ".join(map(str, value)) if isinstance(value, list) else value


class WordsField(NumberField):
    """One or more of a few words, each of which stands for a value."""

    def __init__(self, values: dict[str, Any], **options: Any) -> None:
        super().__init__(help_text=", ".join(values), **options)
        self.values = values

    def to_python(self, value: Any) -> list[Any]:
        words = re.findall(r"[^,;\s]+", self.prepare_value(value))
        if unknown := next((word for word in words if word not in self.values), None):
            raise forms.ValidationError(f"“{unknown[:40]}” is not one of: {self.help_text}.")
        return [self.values[word] for word in words]

    def prepare_value(self, value: Any) -> str:
        values = value if isinstance(value, list) else [] if value is None else [value]
        return ", ".join(map(str, values)).lower()


def _number(text: str) -> int | float:
    text = text.replace("−", "-")
    if re.fullmatch(r"-?[0-9]{1,18}", text):
        return int(text)
    if re.fullmatch(r"-?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?", text, re.IGNORECASE) and math.isfinite(float(text)):
        return float(text)
    raise forms.ValidationError(f"“{text[:40]}” is not a number. Write it like 16, 0.5 or 3e-4.")


class DurationField(_ParsedField):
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


class CommandField(_ParsedField):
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


class ListField(forms.Field):
    """Items separated by commas. One that holds a comma is quoted, as in CSV."""

    def to_python(self, value: Any) -> list[str]:
        try:
            rows = list(csv.reader(storable_text(value or "").split("\n"), skipinitialspace=True))
        except csv.Error:
            raise forms.ValidationError("This cannot be read as a list. Separate short items with commas.") from None
        return [item.strip() for row in rows for item in row if item.strip()]

    def prepare_value(self, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        return ", ".join('"' + item.replace('"', '""') + '"' if re.search('^"|,', item) else item for item in value)


class LinesField(forms.Field):
    """One item a line, whatever it holds."""

    def to_python(self, value: Any) -> list[str]:
        return [line.strip() for line in storable_text(value or "").split("\n") if line.strip()]

    def prepare_value(self, value: Any) -> Any:
        return "\n".join(value) if isinstance(value, list) else value


class _PairsField(forms.Field):
    """One name and value a line. Empty lines and comments are skipped."""

    pair: re.Pattern[str]
    shape: str

    def to_python(self, value: Any) -> dict[str, Any]:
        pairs: dict[str, Any] = {}
        for number, line in _lines(value or ""):
            match = self.pair.fullmatch(line)
            try:
                if match is None:
                    raise ValueError(f"is not of the form {self.shape}")
                if match["name"] in pairs:
                    raise ValueError(f"sets {match['name']} a second time")
                pairs[match["name"]] = self.read(match["value"])
            except ValueError as error:
                raise forms.ValidationError(f"Line {number} {error}.") from None
        return pairs

    def read(self, text: str) -> Any:
        if quoted := _QUOTED_VALUE.fullmatch(text):
            return _unquoted(quoted[1])
        if text.startswith(("'", '"')):
            raise ValueError("has a quote that is not closed at its end. Write a line break as \\n in double quotes")
        if text.startswith(("“", "‘")):
            raise ValueError("has curly quotes. Use ' or \"")
        if re.search(r"\s#", text):
            raise ValueError("is ambiguous: the # could start a comment or belong to the value. Quote the value")
        return text


class VariablesField(_PairsField):
    """Environment variables, as a .env file or a shell writes them."""

    pair = re.compile(r"(?:export\s+)?(?P<name>[^\s=]+)\s*=\s*(?P<value>.*)")
    shape = "NAME=value"

    def prepare_value(self, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return "\n".join(f"{name}={_quoted_if_needed(text)}" for name, text in value.items())


class ConfigField(_PairsField):
    """A JSON object, or lines such as `lr = 1e-5` and `model: small`."""

    pair = re.compile(r"(?P<name>[^=:]+?)\s*[=:]\s*(?P<value>.+)")
    shape = "name = value (nested values need a JSON object)"

    def to_python(self, value: Any) -> dict[str, Any]:
        text = (value or "").removeprefix("\ufeff")
        try:
            config = json.loads(text) if text.lstrip().startswith("{") else super().to_python(text)
            # The config is one level down in a launch body.
            return storable(config, depth=1)
        except RecursionError:
            raise forms.ValidationError(f"This is nested more than {MAX_DEPTH} levels deep.") from None
        except ValueError as error:
            raise forms.ValidationError(f"This begins like JSON, but cannot be read as JSON. {error}.") from None

    def read(self, text: str) -> Any:
        if re.fullmatch(r"-?[0-9.]+(,[0-9.]*)+", text):
            raise ValueError(f"is ambiguous: “{text}” could be a number or text. Leave out the comma, or quote it")
        try:
            return _PYTHON_WORDS[text] if text in _PYTHON_WORDS else json.loads(text)
        except ValueError:
            return float(text) if re.fullmatch(r"-?\.[0-9]+", text) else super().read(text)

    def prepare_value(self, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return json.dumps(value, indent=2, ensure_ascii=False) if value else ""


def _lines(text: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(text.removeprefix("\ufeff").split("\n"), 1):
        if line.strip() and not line.lstrip().startswith("#"):
            yield number, line.strip()


def _unquoted(text: str) -> str:
    if text.startswith("'"):
        return text[1:-1]
    try:
        return json.loads(text, strict=False)
    except ValueError:
        raise ValueError("has a backslash that escapes nothing. Double it, or use single quotes") from None


def _quoted_if_needed(text: str) -> str:
    return text if re.fullmatch(r"[\w./:,=@+-]*", text) else json.dumps(text, ensure_ascii=False)
