"""Short ways to declare the builder's many fields. None is required, since the action knows the defaults."""

from collections.abc import Iterable
from typing import Any

from django import forms

from console.web.fields import CountField
from console.web.plans.numbers import NumberField


def count(label: str, help_text: str = "") -> forms.Field:
    return CountField(label=label, required=False, help_text=help_text)


def number(label: str, help_text: str = "") -> forms.Field:
    return NumberField(label=label, required=False, help_text=help_text)


def flag(label: str, initial: bool = False) -> forms.Field:
    return forms.BooleanField(label=label, required=False, initial=initial)


def one_of(label: str, choices: Iterable[Any] = (), help_text: str = "", **options: Any) -> forms.ChoiceField:
    return forms.ChoiceField(label=label, required=False, choices=choices, help_text=help_text, **options)


def several_of(label: str, choices: Iterable[Any] = (), help_text: str = "") -> forms.MultipleChoiceField:
    return forms.MultipleChoiceField(
        label=label, required=False, choices=choices, help_text=help_text, widget=forms.CheckboxSelectMultiple
    )


class ProseField(forms.CharField):
    """Several lines, with the line breaks that the model will read and not those that a browser sends."""

    def __init__(self, label: str, help_text: str = "", rows: int = 2) -> None:
        widget = forms.Textarea({"rows": rows})
        super().__init__(label=label, required=False, strip=False, help_text=help_text, widget=widget)

    def to_python(self, value: Any) -> str:
        return (super().to_python(value) or "").replace("\r\n", "\n")
