"""The recipe builder's rows for the environments after the first, and for guards."""

from typing import Any, cast

import tomlkit
from django import forms

from console.web.builder_start import chosen_value, environment_named, task_choices
from console.web.fields import CountField, NumberField, ProseField, choice_field, code_box, text_field
from console.web.launching import Body, without_blanks
from recipes.building.choices import EnvironmentChoice, read_recipe_file
from recipes.building.environment import chosen_tasks
from recipes.definition import MAX_ENVIRONMENTS
from teams.models import Team
from teams.refusals import Refused

SPARE_ROWS = 4
USES = [("environments", "Train on it"), ("guards", "Guard: only score it")]
CHECKS = [
    ("", "By default, or as set below"),
    ("exact", "The exact text"),
    ("numeric", "A number"),
    ("choice", "A choice"),
    ("math", "An equivalent formula"),
]
_PROMPT = ("system", "max_new_tokens")


class TomlField(forms.CharField):
    def clean(self, value: Any) -> Body:
        try:
            return read_recipe_file(super().clean(value).encode(errors="replace"))
        except Refused as refusal:
            raise forms.ValidationError(refusal.message.replace("The file", "This")) from None


class MemberForm(forms.Form):
    use_required_attribute = False

    tasks = choice_field("Tasks")
    use = choice_field("Use", USES)
    weight = NumberField(label="Weight", required=False, initial=1)
    label = text_field("Name in the results", max_length=64)
    check = choice_field("Check the answer as", CHECKS)
    max_new_tokens = CountField(label="Reply limit, in tokens", required=False)
    system = ProseField("Its system message", "By default, it asks for the answer where the grader looks for it.")
    others = TomlField(
        label="Other settings",
        required=False,
        widget=code_box('level = "easy"\n[[grader.parts]]\nkind = "regex"', 4),
        help_text="As in a recipe's file. What is chosen above replaces them.",
    )

    def __init__(self, *args: Any, team: Team, offered: list[Any], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._team, own = team, self.initial.get("tasks")
        copied = [(own, own)] if own and not any(own in dict(options) for _, options in offered) else []
        cast(forms.ChoiceField, self.fields["tasks"]).choices = [("", "No further tasks"), *copied, *offered]

    @property
    def table(self) -> str | None:
        """None for a row with no tasks."""
        return (self.cleaned_data.get("use") or "environments") if self.cleaned_data.get("tasks") else None

    def clean(self) -> None:
        """Ignore the fields that the page hides."""
        hidden = {"environments": [], "guards": ["weight"]}.get(self.table or "", list(self.fields)[1:])
        for name in hidden:
            self.errors.pop(name, None)
            self.cleaned_data.pop(name, None)

    def body(self) -> Body:
        values = without_blanks(self.cleaned_data)
        body = values.get("others", {}) | {name: values[name] for name in ("weight", "label") if name in values}
        if (prompt := {name: values[name] for name in _PROMPT if name in values}) and isinstance(
            given := body.get("prompt", {}), dict
        ):
            body["prompt"] = given | prompt
        if "check" in values:
            body["grader"] = {"parts": [{"kind": values["check"]}]}
        return body | environment_named(self._team, values["tasks"])


_Formset = forms.formset_factory(
    MemberForm, extra=SPARE_ROWS, max_num=2 * MAX_ENVIRONMENTS, absolute_max=2 * MAX_ENVIRONMENTS
)


def member_forms(team: Team, choices: Body, data: Any) -> Any:
    """A post with no rows at all leaves them unbound."""
    initial = [_initial(team, each, table) for table, _ in USES for each in choices.get(table, [])]
    rows = data if data and "members-TOTAL_FORMS" in data else None
    return _Formset(rows, prefix="members", initial=initial, form_kwargs={"team": team, "offered": task_choices(team)})


def _initial(team: Team, member: Body, table: str) -> Body:
    source = {name: member[name] for name in ("task_set", "adapter", "name") if name in member}
    shown = {name: value for name in _PROMPT if (value := member["prompt"][name])}
    others: Body = {name: member[name] for name in ("name", "settings", "grader") if name in member}
    others["prompt"] = {name: value for name, value in member["prompt"].items() if name not in shown}
    tasks = chosen_value(chosen_tasks(team, EnvironmentChoice(**source)))
    own = {"tasks": tasks, "use": table, "weight": member.get("weight", 1), "label": member["label"]}
    return own | shown | {"others": tomlkit.dumps(others)}
