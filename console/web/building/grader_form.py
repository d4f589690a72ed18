"""One part of a composed grader. The page shows only the fields of the kind that is chosen."""

from typing import Any, get_args

from django import forms

from console.web.building.widgets import count, flag, number, one_of
from console.web.plans.launch_form import Body, given, text_field
from console.web.plans.lists import ListField
from environments.graders.spec import MAX_PARTS, Part

KINDS = {
    "exact": "Exact text",
    "numeric": "Number",
    "choice": "Multiple choice",
    "regex": "Regular expression",
    "math": "Mathematical equivalence",
    "format": "Format of the reply",
    "python": "Python function",
}
ROLES = [
    ("required", "Needed for a pass"),
    ("gate", "Gate: no reward without it"),
    ("shaping", "Only adds to the reward"),
]
FIELDS_OF = {model.model_fields["kind"].default: set(model.model_fields) for model in get_args(get_args(Part)[0])}
SPARE_PARTS = 4


class PartForm(forms.Form):
    use_required_attribute = False

    kind = one_of("Check", [("", "No further check"), *KINDS.items()])
    role = one_of("Role", ROLES, initial="required")
    weight = number("Weight")
    function = one_of("Function")
    pass_at = number("Passes from a score of")
    timeout_seconds = number("Seconds allowed")
    absolute_tolerance = number("Absolute tolerance")
    relative_tolerance = number("Relative tolerance", "0.01 is one percent.")
    decimal_mark = one_of("Decimal mark", [("point", "Point: 1,234.5"), ("comma", "Comma: 1.234,5")])
    letters = text_field("Letters", "ABCDEFGHIJ")
    pattern = text_field("Pattern", max_length=2000)
    tags = ListField(label="Tags, in order", required=False, help_text="Such as think, answer.")
    max_characters = count("Most characters")
    separator = text_field("Separator", help_text="Between several right answers, if a task has them.")
    require_unit = flag("The unit must be named")
    ignore_case = flag("Ignore case", initial=True)
    ignore_punctuation = flag("Ignore punctuation")
    plain_text = flag("Pass it text, not messages")
    with_system_prompt = flag("Pass it the system prompt too", initial=True)
    valid_json = flag("Must be valid JSON")

    def __init__(self, *args: Any, functions: list[tuple[str, str]], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fields["function"] = one_of("Function", functions or [("", "None has been uploaded")])
        self.fields["weight"].initial = 1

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
