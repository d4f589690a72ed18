"""What all launch forms share: each builds the body that a script would send."""

from typing import Any

from django import forms

from console.web.fields import DurationField, MoneyField
from console.web.plans.lists import ListField
from teams.models import Membership
from teams.refusals import Refused

MODES = [("train_and_compare", "Train and compare"), ("evaluate", "Evaluate the base model")]
Body = dict[str, Any]


def given(values: Body) -> Body:
    """Leaves out what was not filled in, so that the API's own defaults apply."""
    return {name: value for name, value in values.items() if value not in (None, "", [], {})}


def text_field(label: str, placeholder: str = "", help_text: str = "", max_length: int = 200) -> forms.CharField:
    widget = forms.TextInput({"placeholder": placeholder, "autocomplete": "off"})
    return forms.CharField(label=label, required=False, max_length=max_length, help_text=help_text, widget=widget)


class LaunchForm(forms.Form):
    use_required_attribute = False

    name = text_field("Name")
    tags = ListField(required=False, help_text="Separate them with commas.")

    def __init__(self, member: Membership, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.member = member

    def body(self) -> Body:
        return self.values("name", "tags")

    def values(self, *names: str) -> Body:
        return given({name: self.cleaned_data[name] for name in names})

    def keep_files(self) -> list[str]:
        """Stores the files that came with the form, so that a mistake elsewhere loses none. Returns their hashes."""
        return []

    def problems(self) -> list[str]:
        """The form's errors, each with its field's label."""
        labels = {name: str(self[name].label) for name in self.fields}
        labelled = ((labels.get(name, ""), str(error)) for name, errors in self.errors.items() for error in errors)
        return [error if error.startswith(label) else f"{label}: {error}" for label, error in labelled]

    def refuse(self, refusal: Refused) -> None:
        """The API names a field by its path, such as `settings.tasks` or `env.LR`. One part of it is the form's."""
        for problem in refusal.problems:
            parts = (problem.field or "").split(".")
            names = [] if parts[0] == "inputs" else [part for part in parts if part in self.fields]
            self.add_error(names[0] if names else None, problem.message)


class LimitedForm(LaunchForm):
    """For runs that a worker executes, and so bills."""

    spending_limit = MoneyField(
        label="Spending limit", required=False, help_text="In US dollars. The run is stopped before it spends more."
    )
    time_limit = DurationField(label="Time limit", required=False, help_text="Such as 45m or 2h 30m.")

    def clean_spending_limit(self) -> str | None:
        limit = self.cleaned_data["spending_limit"]
        return None if limit is None else self.fields["spending_limit"].prepare_value(limit)

    def body(self) -> Body:
        return super().body() | self.values("spending_limit", "time_limit")
