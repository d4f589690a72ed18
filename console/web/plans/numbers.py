"""Form fields for numbers that are often written with an exponent, such as learning rates."""

import math
import re
from typing import Any

from django import forms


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


def _number(text: str) -> int | float:
    text = text.replace("−", "-")
    if re.fullmatch(r"-?[0-9]{1,18}", text):
        return int(text)
    if re.fullmatch(r"-?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?", text, re.IGNORECASE) and math.isfinite(float(text)):
        return float(text)
    raise forms.ValidationError(f"“{text[:40]}” is not a number. Write it like 16, 0.5 or 3e-4.")
