"""One part of a composed grader. The page shows only the fields of the kind that is chosen."""

from typing import Any, get_args

from django import forms

from console.web.building.widgets import fields_of, one_of
from console.web.plans.launch_form import Body, given
from environments.graders.spec import MAX_PARTS, Part

MODELS = {model.model_fields["kind"].default: model for model in get_args(get_args(Part)[0])}
KINDS = {kind: model.model_fields["kind"].title for kind, model in MODELS.items()}
FIELDS_OF = {kind: set(model.model_fields) for kind, model in MODELS.items()}
SPARE_PARTS = 4


class PartForm(forms.Form):
    use_required_attribute = False

    def __init__(self, *args: Any, functions: list[tuple[str, str]], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for model in MODELS.values():
            for name, field in fields_of(model).items():
                # A field that kinds share goes after those of their own.
                self.fields[name] = self.fields.pop(name, field)
        self.order_fields(sorted(self.fields, key=lambda name: isinstance(self.fields[name], forms.BooleanField)))
        self.fields["kind"] = one_of("Check", [("", "No further check"), *KINDS.items()])
        self.fields["function"] = one_of("Function", functions or [("", "None has been uploaded")])
        self.initial = {"role": "required", "weight": 1, "with_system_prompt": True} | dict(self.initial)

    @property
    def options(self) -> list[tuple[forms.BoundField, str]]:
        """The fields that only some kinds have, each with those kinds."""
        own = [field for field in self if field.name not in ("kind", "role", "weight")]
        return [(field, " ".join(kind for kind in KINDS if field.name in FIELDS_OF[kind])) for field in own]

    def clean(self) -> None:
        """What a hidden field holds must not count."""
        shown = FIELDS_OF.get(self.cleaned_data.get("kind"), {"kind"})
        for name in self.errors.keys() - shown:
            del self.errors[name]

    def body(self) -> Body:
        """Empty for a row with no kind."""
        names = FIELDS_OF.get(self.cleaned_data.get("kind"), set())
        part = given({name: value for name, value in self.cleaned_data.items() if name in names})
        if "function" in part:
            part["sha256"], part["function"] = part["function"].split(":")
        return part


PartForms = forms.formset_factory(PartForm, extra=SPARE_PARTS, max_num=MAX_PARTS, absolute_max=MAX_PARTS)


def as_initial(part: Body) -> Body:
    if "sha256" not in part:
        return part
    return {"with_system_prompt": False} | part | {"function": f"{part['sha256']}:{part['function']}"}
