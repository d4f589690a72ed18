"""Form fields that hold several values in one box."""

import csv
import json
import re
from collections.abc import Iterator
from typing import Any

from django import forms

from runs.protocol.text import MAX_DEPTH, storable, storable_text

_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_QUOTED = re.compile(r"""("(?:\\.|[^"\\])*"|'[^']*')\s*(?:#.*)?""")


def code_box(placeholder: str, rows: int = 3) -> forms.Textarea:
    attrs = {"rows": rows, "class": "mono", "spellcheck": "false", "autocapitalize": "off", "placeholder": placeholder}
    return forms.Textarea(attrs)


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
        if quoted := _QUOTED.fullmatch(text):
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
