"""The builder's form. It builds the same body that a script would send."""

from collections.abc import Mapping
from typing import Any

from django import forms

from console.web.building.fields import RecipeFields
from console.web.building.grader_form import PartForms, as_initial
from console.web.building.nested import field_of, nested, value_at
from console.web.building.start import Start
from console.web.building.widgets import one_of, several_of
from console.web.plans.launch_form import Body, given
from environments.queries.grader_files import grader_files_of
from recipes.building.model import offered_folders, trained_runs
from recipes.definition import settings_of
from recipes.queries.harnesses import harness_choices
from recipes.warm_start import WarmStart
from runs.models import Run
from teams.models import Team
from teams.refusals import Refused

LISTED_RUNS = 100
GRADER_KINDS = {
    "environment": "The environment's own",
    "composed": "Checks of my choice",
    "last_number": "The last number",
}
# An empty one of these is a choice, and not a wish for the default.
_KEPT_EMPTY = ("trainer__open", "environment__settings")


class BuilderForm(RecipeFields):
    def __init__(self, team: Team, start: Start, data: Any = None) -> None:
        super().__init__(data)
        self.start, tasks = start, start.tasks
        self._add_choices(team)
        unused = {
            "environment__": tasks.task_set,
            "environment__name": tasks.entry or tasks.declared.default_name,
            "environment__url": not tasks.declared.protocol,
            "environment__level": not tasks.levels,
            "grader__": tasks.declared.judge == "environment",
            "harnesses__": not tasks.declared.needs_harness,
        }
        for name in self._under(unused):
            del self.fields[name]
        self.initial = _initial(start.choices, list(self.fields))
        functions = [
            (f"{file.sha256}:{name}", f"{name} in {file.name} ({file.created_at:%d %b %Y}, {file.sha256[:12]})")
            for file in grader_files_of(team)
            for name in file.functions
        ]
        parts = [as_initial(part) for part in value_at(start.choices, "grader__parts") or []]
        self.parts = PartForms(data, prefix="parts", initial=parts, form_kwargs={"functions": functions})

    def _under(self, prefixes: Mapping[str, object]) -> list[str]:
        """The fields whose names start with a prefix that is marked as true."""
        marked = tuple(prefix for prefix, is_marked in prefixes.items() if is_marked)
        return [name for name in self.fields if name.startswith(marked)]

    def _add_choices(self, team: Team) -> None:
        tasks, harnesses = self.start.tasks, harness_choices()
        kinds = [each for each in GRADER_KINDS.items() if each[0] != "environment" or tasks.declared.judge != "grader"]
        ended = team.runs.filter(phase_tallies__phase="training", phase_tallies__passed__gt=0).exclude(ingested_at=None)
        self.fields |= {
            "environment__level": one_of(
                "Difficulty", [("", "As the settings say"), *((each, each) for each in tasks.levels)]
            ),
            "grader__kind": one_of("Grader", kinds, widget=forms.RadioSelect),
            "model__folder": one_of(
                "Folder", [(name, name) for name in offered_folders()] or [("", "None is offered")]
            ),
            "model__run": one_of("Run", self._runs(trained_runs(team), "model__run")),
            "warm_start__run": one_of(
                "Run to learn from", self._runs(ended.order_by("-created_at"), "warm_start__run")
            ),
            "harnesses__training": several_of("Train in", harnesses, "With none, the recipe only evaluates."),
            "harnesses__evaluation": several_of(
                "Evaluate in", harnesses, "Add one that is not trained in, to see transfer."
            ),
        }

    def _runs(self, runs: Any, name: str) -> list[tuple[str, str]]:
        """The newest, and the one that the form starts from however old it is."""
        listed: list[Run] = list(runs.only("id", "name")[:LISTED_RUNS])
        labels = {str(run.id): f"{run.name} ({str(run.id)[:8]})" for run in listed}
        if own := value_at(self.start.choices, name):
            labels.setdefault(own, own)
        return list(labels.items()) or [("", "The team has no such run yet")]

    def clean(self) -> None:
        """What a hidden field holds must not count."""
        values = self.cleaned_data
        source, changed = values.get("model_source") or "id", self.changed_data
        hidden = {
            "model__id": source != "id",
            # The commit of the model that the form began with is no commit of another.
            "model__revision": source != "id" or ("model__id" in changed and "model__revision" not in changed),
            "model__folder": source != "folder",
            "model__run": source != "run",
            "prompt__system": values.get("no_system"),
            "grader__answer": values.get("grader__kind") != "composed",
            "grader__answer__text": values.get("grader__answer__place") not in ("tag", "after", "pattern"),
            "grader__example": values.get("grader__kind") != "composed",
            "warm_start__": not values.get("warm_start__source"),
            "warm_start__run": values.get("warm_start__source") != "run",
            "harnesses__image": values.get("harnesses__sandbox") != "docker",
        }
        for name in self._under(hidden):
            self.errors.pop(name, None)
            values.pop(name, None)
        if not (values.get(f"model__{source}") or f"model__{source}" in self.errors):
            self.add_error(f"model__{source}", "Choose the model.")

    def is_valid(self) -> bool:
        return super().is_valid() and (not self._composes or self.parts.is_valid())

    @property
    def _composes(self) -> bool:
        return self.cleaned_data.get("grader__kind") == "composed"

    def body(self) -> Body:
        values = {name: value for name, value in self.cleaned_data.items() if name not in ("model_source", "no_system")}
        for name in self._under({"harnesses__training": True, "harnesses__evaluation": True}):
            # Training takes them in turn, so a copy keeps its order, which boxes cannot show.
            kept = [each for each in self.initial[name] or [] if each in values[name]]
            values[name] = list(dict.fromkeys([*kept, *values[name]]))
        body = nested(given(values) | {name: values[name] for name in _KEPT_EMPTY if name in values})
        prompt, is_copy = body["prompt"], "prompt" in self.start.choices
        if self.cleaned_data["no_system"]:
            prompt["system"] = ""
        if not (is_copy or prompt["brevity"]):
            del prompt["brevity"]
        if is_copy and not any(name.startswith("model") for name in self.changed_data):
            # Its model goes on thinking, or not, as it did.
            prompt.setdefault("template_options", {})
        environment = body["environment"] = self.start.environment | body.get("environment", {})
        if url := environment.pop("url", None):
            environment["settings"] |= {"url": url}
        if "level" in environment:
            # The box still holds what the form began with, and a level that is chosen now replaces that.
            began = self.initial["environment__settings"].items()
            environment["settings"] = dict(item for item in environment["settings"].items() if item not in began)
        if self._composes:
            body["grader"]["parts"] = [part for form in self.parts if (part := form.body())]
            if body["grader"].get("answer") == {"place": "reply"}:
                del body["grader"]["answer"]
        return body

    def refuse(self, refusal: Refused) -> None:
        used = [form for form in self.parts if form.body()] if self._composes else []
        for problem in refusal.problems:
            path = (problem.field or "").replace("environment.settings.url", "environment.url").split(".")
            if path[:2] == ["grader", "parts"] and path[2:] and used:
                part = used[int(path[2])]
                part.add_error(next((key for key in path[3:] if key in part.fields), "kind"), problem.message)
            else:
                self.add_error(field_of(".".join(path), set(self.fields)), problem.message)

    def with_prefix(self, *prefixes: str) -> list[forms.BoundField]:
        return [field for field in self if field.name.startswith(prefixes)]

    @property
    def sections(self) -> dict[str, list[forms.BoundField]]:
        return {
            "trainer": [field for field in self.with_prefix("trainer__") if field.name != "trainer__open"],
            "warm_start": [self[f"warm_start__{name}"] for name in settings_of(WarmStart)],
            "limits": self.with_prefix("harnesses__limits__"),
            "sizes": self.with_prefix("defaults__", "qualification__", "runtime__"),
        }


def _initial(choices: Body, names: list[str]) -> Body:
    with_defaults = choices | {"warm_start": WarmStart().model_dump(exclude={"source"}) | choices.get("warm_start", {})}
    initial = {name: value_at(with_defaults, name) for name in names}
    settings = dict(initial.get("environment__settings") or {})
    initial["environment__url"] = settings.pop("url", None) if "environment__url" in names else None
    source = next(key for key in ("run", "folder", "id") if key in choices["model"])
    warm_start = initial["warm_start__source"] or ""
    initial["no_system"] = initial["prompt__system"] == ""
    return initial | {"environment__settings": settings, "model_source": source, "warm_start__source": warm_start}
