"""The builder's form fields. None is required, since the action knows the defaults."""

from collections.abc import Iterable
from types import UnionType
from typing import Annotated, Any, Literal, Union, cast, get_args, get_origin

import tomlkit
from django import forms
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from console.web.fields import CountField
from console.web.plans.launch_form import text_field
from console.web.plans.lists import ConfigField, ListField, code_box
from console.web.plans.numbers import NumberField
from recipes.definition import settings_of


def fields_of(model: type[BaseModel], prefix: str = "") -> dict[str, forms.Field]:
    return {prefix + name: _form_field(field) for name, field in settings_of(model).items()}


def _form_field(field: FieldInfo) -> forms.Field:
    """It only reads what was typed. The model checks the range."""
    label, help_text, kind = str(field.title), field.description or "", _plain_type(field.annotation)
    options: dict[str, Any] = {"label": label, "help_text": help_text, "required": False}
    choices = cast(dict[str, Any], field.json_schema_extra or {}).get("x-labels", {}).items()
    example = field.examples[0] if field.examples else field.default
    if kind is Literal:
        return one_of(label, choices or [(each, each) for each in get_args(field.annotation)], help_text)
    if kind is list:
        return several_of(label, choices, help_text) if choices else ListField(**options)
    if kind is dict:
        return ConfigField(widget=code_box(tomlkit.dumps(example).strip(), 2), **options)
    if kind is str:
        return text_field(label, example if isinstance(example, str) else "", help_text, max_length=2000)
    if kind is bool:
        return forms.BooleanField(initial=field.default, **options)
    return CountField(**options) if kind is int else NumberField(**options)


def _plain_type(annotation: Any) -> Any:
    """Without its limits, its item type and None."""
    origin = get_origin(annotation)
    return _plain_type(get_args(annotation)[0]) if origin in (Annotated, Union, UnionType) else origin or annotation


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
