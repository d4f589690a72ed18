"""The list of recipes, and the page that launches one."""

from typing import get_args

from django import forms
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_GET, require_http_methods, require_POST

from console.web.access import MemberRequest, member_required
from console.web.fields import CountField, NumbersField, WordsField
from console.web.launching import MODES, Body, PlacedForm, form_key, form_preview, initial_body, submit_launch
from recipes.actions.launch import qualify
from recipes.compile import MAX_SEED, default_mode, largest_task_count
from recipes.definition import LABELS, MAX_STEPS, Recipe, SettingValue, Trainer, setting_text
from recipes.plans.plan import default_estimate
from recipes.queries.availability import availability_on_clusters, default_availability
from recipes.queries.catalog import entry_of
from recipes.queries.preview import CHANGED_SHARE
from recipes.queries.recipes import get_recipe, recipes_of, task_set_of, versions_of
from recipes.requests import MAX_SEEDS
from teams.access import require_role
from teams.models import Membership, Role

SUGGESTED_LIMIT = "1.00"
# A page hides these while only the base model is evaluated, so what they hold then must not count.
_TRAINING_ONLY = ("steps", "seeds", "random_rewards", "changed_share", "validation_tasks", *LABELS)
LISTED_VERSIONS = 20


class RecipeForm(PlacedForm):
    mode = forms.ChoiceField(choices=MODES, widget=forms.RadioSelect)
    tasks = CountField(label="Held-out tasks", required=False, min_value=1)
    steps = CountField(label="Training steps", required=False, min_value=1, max_value=MAX_STEPS)
    seed = CountField(required=False, min_value=0, max_value=MAX_SEED)
    max_new_tokens = CountField(
        label="Tokens in a reply", required=False, min_value=1, help_text="On both sides, and in training."
    )
    traces = forms.BooleanField(
        label="Keep traces", required=False, help_text="Each prompt and reply. The comparison works without them."
    )
    random_rewards = forms.BooleanField(
        label="Add a random-reward arm",
        required=False,
        help_text="A second run trains on coin flips. If it gains as much, the reward was not what helped.",
    )
    seeds = CountField(
        label="Training seeds",
        required=False,
        min_value=1,
        max_value=MAX_SEEDS,
        help_text="One run for each, summarised with their spread. A single run's interval covers one checkpoint.",
    )
    validation_tasks = CountField(
        label="Validation tasks",
        required=False,
        min_value=1,
        help_text="For a sweep. By default as many as are held out, if there are that many.",
    )
    changed_share = forms.TypedChoiceField(
        label="Tasks that you expect to change outcome",
        required=False,
        coerce=float,
        choices=[(share, f"{share:.0%}") for share in (0.05, 0.1, 0.2, 0.3, 0.5, 0.75)],
        help_text="Used only to work out the smallest detectable gain.",
    )

    def __init__(self, member: Membership, recipe: Recipe, data: object = None, start: Body | None = None) -> None:
        """`start` is a launch body to fill the form from."""
        super().__init__(member, data, initial=_initial(member, recipe, start or {}))
        self.recipe = recipe
        self.fields["tasks"].help_text = f"Never trained on. At most {largest_task_count(recipe):,}."
        self.fields["steps"].help_text = f"{recipe.trainer.attempts_per_step} attempts each."
        self.fields["max_new_tokens"].widget.attrs["placeholder"] = recipe.prompt.max_new_tokens
        if not recipe.trainable:
            self.fields["mode"].choices = MODES[1:]  # type: ignore[attr-defined]
        for name in recipe.trainer.open:
            self.fields[name] = _override_field(name, getattr(recipe.trainer, name))

    @property
    def open_fields(self) -> list[forms.BoundField]:
        return [self[name] for name in self.recipe.trainer.open]

    def clean(self) -> None:
        if self.cleaned_data.get("mode") == "evaluate":
            for name in _TRAINING_ONLY:
                self.errors.pop(name, None)
                self.cleaned_data[name] = None

    def body(self) -> Body:
        body = {"recipe": self.recipe.id, **self.values("mode"), **super().body()}
        body["settings"] = self.values("tasks", "steps", "seed", "traces", "max_new_tokens", "validation_tasks")
        if overrides := self.values(*self.recipe.trainer.open):
            body["settings"]["overrides"] = {name: each if each[1:] else each[0] for name, each in overrides.items()}
        if self.cleaned_data["random_rewards"] or (self.cleaned_data["seeds"] or 1) > 1:
            body["controls"] = self.values("random_rewards", "seeds")
        return body


def _override_field(name: str, own: SettingValue | None) -> forms.Field:
    widget = forms.TextInput({"placeholder": "" if own is None else setting_text(own)})
    options: Body = {"label": LABELS[name], "required": False, "widget": widget}
    if isinstance(own, bool | str):
        values = get_args(Trainer.model_fields[name].annotation) or (True, False)
        return WordsField({setting_text(value): value for value in values}, **options)
    return NumbersField(whole=isinstance(own, int), **options)


def _initial(member: Membership, recipe: Recipe, start: Body) -> Body:
    defaults: Body = {
        "mode": default_mode(recipe),
        "seed": 0,
        "traces": True,
        "seeds": 1,
        "changed_share": CHANGED_SHARE,
    }
    defaults["spending_limit"] = member.team.default_spending_limit or SUGGESTED_LIMIT
    chosen = {**start, **start.get("settings", {}), **start.get("controls", {})}
    chosen |= chosen.get("overrides") or {}
    return defaults | recipe.defaults.model_dump() | {key: value for key, value in chosen.items() if value is not None}


@member_required()
@require_GET
def recipes(request: MemberRequest) -> HttpResponse:
    states = [(recipe, default_availability(recipe)) for recipe in recipes_of(request.member.team)]
    rows = [(recipe, state, default_estimate(recipe, state)) for recipe, state in states]
    context = {"rows": rows, "qualifying": any(state.qualifying for _, state in states)}
    return render(request, "plans/recipes.html", context)


@member_required()
@require_http_methods(["GET", "POST"])
def recipe(request: MemberRequest, recipe_id: str) -> HttpResponse:
    chosen = get_recipe(request.member, recipe_id)
    availability = default_availability(chosen)
    if request.method == "POST":
        require_role(request.member, Role.MEMBER)
        form = previewed = RecipeForm(request.member, chosen, request.POST)
        answer = submit_launch(request, form)
    else:
        form = RecipeForm(request.member, chosen, start={"cluster": availability.cluster} | initial_body(request))
        previewed, answer = RecipeForm(request.member, chosen, {field.name: field.value() for field in form}), 200
    if not isinstance(answer, int):
        return answer
    context = {"recipe": chosen, "availability": availability, "entry": entry_of(chosen), "form": form}
    context["versions"] = versions_of(request.member.team, chosen.id)[:LISTED_VERSIONS] if chosen.team else []
    context["elsewhere"] = [each for each in availability_on_clusters(chosen) if each.cluster != availability.cluster]
    context["task_set"] = task_set_of(request.member.team, chosen)
    context |= {"form_key": form_key(request), **form_preview(request, previewed)}
    return render(request, "plans/recipe.html", context, status=answer)


@member_required()
@require_POST
def recipe_preview(request: MemberRequest, recipe_id: str) -> HttpResponse:
    form = RecipeForm(request.member, get_recipe(request.member, recipe_id), request.POST)
    return render(request, "plans/preview.html", form_preview(request, form))


@member_required(Role.MEMBER)
@require_POST
def recipe_qualify(request: MemberRequest, recipe_id: str) -> HttpResponse:
    placement = {"cluster": request.POST.get("cluster") or None}
    return redirect("run", run_id=qualify(request.member, get_recipe(request.member, recipe_id), placement).id)
