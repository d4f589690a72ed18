from typing import Any

from django import forms

from console.web.fields import CountField, MoneyField
from console.web.plans.launch_form import MODES, text_field
from console.web.plans.reported_form import environment_choices
from environments.catalog import find_entry
from recipes.models import Draft
from recipes.queries.drafts import choices_of
from recipes.queries.recipes import recipe_of, recipes_of


class DraftForm(forms.Form):
    use_required_attribute = False

    name = text_field("Name")
    mode = forms.ChoiceField(choices=MODES, widget=forms.RadioSelect)
    model_label = text_field("Model label", help_text="For your own command. A recipe fixes its model.")
    task_target = CountField(
        label="Task target",
        required=False,
        min_value=1,
        max_value=10**12,
        help_text="With a recipe, the number of held-out tasks.",
    )
    spending_limit = MoneyField(
        label="Planned spending limit", required=False, help_text="In US dollars. Nothing is reserved until a launch."
    )
    notes = forms.CharField(required=False, max_length=100_000, strip=False, widget=forms.Textarea({"rows": 4}))

    def __init__(self, draft: Draft, data: Any = None) -> None:
        super().__init__(data, initial=choices_of(draft))
        self._draft = draft
        environments = [("", "Not in the catalog"), *environment_choices()]
        listed = [recipe.id for recipe in recipes_of(draft.team)]
        recipes = [("", "Your own command"), *((each, f"The recipe {each}") for each in listed)]
        # An imported draft may name what this console lacks, and opening it must not erase that.
        if draft.environment and not find_entry(draft.environment):
            environments.append((draft.environment, f"{draft.environment} (unknown here)"))
        if draft.recipe and draft.recipe not in listed:
            known = recipe_of(draft.team, draft.recipe)
            recipes.append((draft.recipe, f"The recipe {draft.recipe}" if known else f"{draft.recipe} (unknown here)"))
        self.fields["environment"] = forms.ChoiceField(required=False, choices=environments)
        self.fields["recipe"] = forms.ChoiceField(label="Run with", required=False, choices=recipes)

    def clean_spending_limit(self) -> Any:
        limit = self.cleaned_data["spending_limit"]
        if limit == 0:
            raise forms.ValidationError("Enter more than $0, or leave it empty.")
        return limit

    def clean_notes(self) -> str:
        return self.cleaned_data["notes"].replace("\r\n", "\n")

    def readable(self) -> dict[str, Any]:
        """The fields without errors, so that one half-typed value does not keep the others from being saved."""
        self.is_valid()
        return self.cleaned_data

    def differences(self) -> list[tuple[Any, Any, Any]]:
        """Label, saved value and this form's value, wherever the two differ."""
        differing = [name for name, value in self.readable().items() if (value or None) != self._saved(name)]
        return [(self[name].label, self.initial[name], self[name].data) for name in differing]

    def _saved(self, name: str) -> Any:
        return getattr(self._draft, name) or None
