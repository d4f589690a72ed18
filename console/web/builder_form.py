"""The recipe builder's form. It builds the same body that a script would send."""

import re
from collections.abc import Mapping
from types import UnionType
from typing import Annotated, Any, Literal, Union, cast, get_args, get_origin

import tomlkit
from django import forms
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from console.web.builder_mix import member_forms
from console.web.builder_start import Start
from console.web.fields import (
    ConfigField,
    CountField,
    ListField,
    NumberField,
    ProseField,
    checkboxes_field,
    choice_field,
    code_box,
    text_field,
)
from console.web.launching import Body, without_blanks
from environments.graders.spec import MAX_PARTS, AnswerPlace, Part
from environments.harnesses.definition import CLOUD_TITLES, HarnessPlan, SandboxLimits
from environments.queries import grader_files_of
from recipes.building.build import trained_runs
from recipes.building.teachers import offered_folders
from recipes.definition import Distillation, Evaluation, Prompt, RecipeRuntime, Size, Trainer, WarmStart, settings_of
from recipes.queries.availability import harness_choices
from recipes.queries.endpoints import endpoints_of
from runs.models import Run
from runs.protocol.manifest import ValidationPlan
from teams.models import Team
from teams.refusals import Refused

MODELS_BY_PREFIX: dict[str, type[BaseModel]] = {
    "grader__answer__": AnswerPlace,
    "prompt__": Prompt,
    "trainer__": Trainer,
    "warm_start__": WarmStart,
    "distillation__": Distillation,
    "harnesses__": HarnessPlan,
    "harnesses__limits__": SandboxLimits,
    "runtime__": RecipeRuntime,
    "validation__": ValidationPlan,
    "evaluation__": Evaluation,
}
WARM_STARTS = [
    ("", "None"),
    ("solutions", "The reference solutions"),
    ("run", "A run's passed attempts"),
    ("teacher", "A teacher's passed attempts"),
]
PART_MODELS = {model.model_fields["kind"].default: model for model in get_args(get_args(Part)[0])}
PART_KINDS = {kind: model.model_fields["kind"].title for kind, model in PART_MODELS.items()}
PART_FIELDS = {kind: set(model.model_fields) for kind, model in PART_MODELS.items()}
SPARE_PARTS = 4
# A field is named by its path in a recipe's choices, as in `trainer__lora_rank`.
PATH_SEPARATOR = "__"
LISTED_RUNS = 100
GRADER_KINDS = {
    "environment": "The environment's own",
    "composed": "Checks of my choice",
    "last_number": "The last number",
}
# For these, an empty value means empty and not the default.
_NOT_CHOICES = ("model_source", "no_system", "validates", "distils", "weight", "label")
_KEPT_EMPTY = ("trainer__open", "environment__settings")
_CRITERION = re.compile(r"(?:([-−+]?[0-9]*\.?[0-9]+):\s+)?(.+)")


def _fields_of(model: type[BaseModel], prefix: str = "") -> dict[str, forms.Field]:
    return {prefix + name: _form_field(field) for name, field in settings_of(model).items()}


def _form_field(field: FieldInfo) -> forms.Field:
    """It only parses, and is never required: the model knows the range and the default."""
    label, help_text, kind = str(field.title), field.description or "", _plain_type(field.annotation)
    options: dict[str, Any] = {"label": label, "help_text": help_text, "required": False}
    choices = cast(dict[str, Any], field.json_schema_extra or {}).get("x-labels", {}).items()
    example = field.examples[0] if field.examples else field.default
    if kind is Literal:
        return choice_field(label, choices or [(each, each) for each in get_args(field.annotation)], help_text)
    if kind is list:
        return checkboxes_field(label, choices, help_text) if choices else ListField(**options)
    if kind is dict:
        return ConfigField(widget=code_box(tomlkit.dumps(example).strip(), 2), **options)
    if kind is str:
        return text_field(label, example if isinstance(example, str) else "", help_text, max_length=2000)
    if kind is bool:
        return forms.BooleanField(initial=field.default, **options)
    return CountField(**options) if kind is int else NumberField(**options)


def _plain_type(annotation: Any) -> Any:
    """The type without its constraints, its item type or None."""
    origin = get_origin(annotation)
    return _plain_type(get_args(annotation)[0]) if origin in (Annotated, Union, UnionType) else origin or annotation


class RecipeFields(forms.Form):
    """The fields that do not depend on the team or the environment."""

    use_required_attribute = False

    id = text_field("Id", help_text="For commands and the API. An id in use gets a new version.", max_length=64)
    title = text_field("Title")
    summary = text_field("Summary", max_length=2000)

    environment__name = text_field("Name", help_text="Of the environment to open.")
    environment__url = text_field("Server's address", "http://host:8000", "The operator must allow its host.", 2000)
    environment__settings = ConfigField(label="Settings", required=False, widget=code_box("name = value"))

    model_source = choice_field(
        "Where it comes from",
        [("id", "The Hugging Face Hub"), ("folder", "An operator's folder"), ("run", "An earlier run's adapter")],
        widget=forms.RadioSelect,
    )
    model__id = text_field("Model", "Qwen/Qwen3-0.6B", "With safetensors weights. A base model will do.")
    model__revision = text_field("Revision", "main", "A branch, tag or commit. It is saved as a commit.")

    grader__example = ProseField("A reply that passes", "With {answer} for the answer, if a format hides how.")
    no_system = forms.BooleanField(label="Use no system prompt", required=False)
    weight = NumberField(label="Weight of the first tasks", required=False)
    label = text_field("Their name in the results", max_length=64)
    validates = forms.BooleanField(label="Validate during training, on tasks that are set apart for it", required=False)
    distils = forms.BooleanField(label="Distil a local teacher, in place of GRPO", required=False)
    warm_start__source = choice_field("Learn first from", WARM_STARTS, widget=forms.RadioSelect)
    harnesses__sandbox = choice_field(
        "Sandbox", [("bubblewrap", "bubblewrap"), ("docker", "Docker"), *CLOUD_TITLES.items()]
    )
    harnesses__image = text_field("Image", help_text="For tasks that name none.", max_length=256)

    def __init__(self, data: Any) -> None:
        super().__init__(data)
        for prefix, model in MODELS_BY_PREFIX.items():
            self.fields |= _fields_of(model, prefix)
        for prefix, owner in (("defaults__", "a launch"), ("qualification__", "the qualification")):
            for name, field in _fields_of(Size, prefix).items():
                field.label, self.fields[name] = f"{field.label} of {owner}", field
        self.fields["defaults__tasks"].label = "Held-out tasks of a launch"
        system = self.fields["prompt__system"]
        self.fields["prompt__system"] = ProseField(str(system.label), str(system.help_text))


class CriteriaField(ProseField):
    def clean(self, value: Any) -> list[Body]:
        lines = (_CRITERION.fullmatch(line.strip()) for line in super().clean(value).split("\n"))
        return [{"text": line[2], "weight": float((line[1] or "1").replace("−", "-"))} for line in lines if line]

    def prepare_value(self, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        return "\n".join(f"{each['weight']:g}: {' '.join(each['text'].split())}" for each in value)


class PartForm(forms.Form):
    """One part of a composed grader. The page shows only the fields of the chosen kind."""

    use_required_attribute = False

    def __init__(self, *args: Any, functions: list[tuple[str, str]], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for model in PART_MODELS.values():
            for name, field in _fields_of(model).items():
                if type(default := model.model_fields[name].default) in (int, float):
                    field.widget.attrs["placeholder"] = f"{default:g}"
                # A field that kinds share goes after those of their own.
                self.fields[name] = self.fields.pop(name, field)
        self.order_fields(sorted(self.fields, key=lambda name: isinstance(self.fields[name], forms.BooleanField)))
        self.fields["kind"] = choice_field("Check", [("", "No further check"), *PART_KINDS.items()])
        self.fields["function"] = choice_field("Function", functions or [("", "None has been uploaded")])
        self.fields["rubric"] = ProseField("Rubric", "What a good reply is like.", rows=4)
        self.fields["criteria"] = CriteriaField(
            "Criteria", "One on each line. “3: Cites the policy” weighs 3, and a fault weighs less than 0.", rows=4
        )
        self.initial = {"role": "required", "weight": 1, "with_system_prompt": True} | dict(self.initial)

    @property
    def options(self) -> list[tuple[forms.BoundField, str]]:
        """The fields that only some kinds have, each with those kinds."""
        own = [field for field in self if field.name not in ("kind", "role", "weight")]
        return [(field, " ".join(kind for kind in PART_KINDS if field.name in PART_FIELDS[kind])) for field in own]

    def clean(self) -> None:
        """Ignore the fields that the page hides."""
        shown = PART_FIELDS.get(self.cleaned_data.get("kind"), {"kind"})
        for name in self.errors.keys() - shown:
            del self.errors[name]

    def body(self) -> Body:
        """Empty for a row with no kind."""
        names = PART_FIELDS.get(self.cleaned_data.get("kind"), set())
        part = without_blanks({name: value for name, value in self.cleaned_data.items() if name in names})
        if "function" in part:
            part["sha256"], part["function"] = part["function"].split(":")
        return part


PartForms = forms.formset_factory(PartForm, extra=SPARE_PARTS, max_num=MAX_PARTS, absolute_max=MAX_PARTS)


def _as_initial(part: Body) -> Body:
    if "sha256" not in part:
        return part
    return {"with_system_prompt": False} | part | {"function": f"{part['sha256']}:{part['function']}"}


def _value_at(body: Body, name: str) -> Any:
    found: Any = body
    for key in name.split(PATH_SEPARATOR):
        found = found.get(key) if isinstance(found, dict) else None
    return found


def _nested(values: Body) -> Body:
    body: Body = {}
    for name, value in values.items():
        *tables, key = name.split(PATH_SEPARATOR)
        place = body
        for table in tables:
            place = place.setdefault(table, {})
        place[key] = value
    return body


def _field_of(path: str, names: set[str]) -> str | None:
    """The form field for an error's dotted path, or else the one for its nearest parent."""
    keys = path.split(".")
    candidates = (PATH_SEPARATOR.join(keys[:length]) for length in range(len(keys), 0, -1))
    return next((name for name in candidates if name in names), None)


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
            "harnesses__": not tasks.declared.needs_harness,
        }
        for name in self._under(unused):
            del self.fields[name]
        self.initial = _initial(start.choices, list(self.fields))
        self.members = member_forms(team, start.choices, data)
        functions = [
            (f"{file.sha256}:{name}", f"{name} in {file.name} ({file.created_at:%d %b %Y}, {file.sha256[:12]})")
            for file in grader_files_of(team)
            for name in file.functions
        ]
        parts = [_as_initial(part) for part in _value_at(start.choices, "grader__parts") or []]
        self.parts = PartForms(data, prefix="parts", initial=parts, form_kwargs={"functions": functions})
        known = ", ".join(f"endpoint:{each.name}" for each in endpoints_of(team))
        self.fields["warm_start__teacher"].help_text += f" The team has {known}." if known else ""
        for part in self.parts:
            part.fields["model"].help_text += f" The team has {known}." if known else " The team has no endpoint yet."
            if tasks.declared.judge == "environment":
                part.fields["kind"] = choice_field("Check", [("", "No further check"), ("judge", PART_KINDS["judge"])])

    def _under(self, prefixes: Mapping[str, object]) -> list[str]:
        """The fields whose names start with a prefix that is marked as true."""
        marked = tuple(prefix for prefix, is_marked in prefixes.items() if is_marked)
        return [name for name in self.fields if name.startswith(marked)]

    def _add_choices(self, team: Team) -> None:
        tasks, harnesses = self.start.tasks, harness_choices()
        unfit = {"grader": ["environment"], "environment": ["composed", "last_number"]}.get(tasks.declared.judge, [])
        kinds = [each for each in GRADER_KINDS.items() if each[0] not in unfit]
        ended = team.runs.filter(phase_tallies__phase="training", phase_tallies__passed__gt=0).exclude(ingested_at=None)
        self.fields |= {
            "environment__level": choice_field(
                "Difficulty", [("", "As the settings say"), *((each, each) for each in tasks.levels)]
            ),
            "grader__kind": choice_field("Grader", kinds, widget=forms.RadioSelect),
            "model__folder": choice_field(
                "Folder", [(name, name) for name in offered_folders()] or [("", "None is offered")]
            ),
            "model__run": choice_field("Run", self._runs(trained_runs(team), "model__run")),
            "warm_start__run": choice_field(
                "Run to learn from", self._runs(ended.order_by("-created_at"), "warm_start__run")
            ),
            "harnesses__training": checkboxes_field("Train in", harnesses, "With none, the recipe only evaluates."),
            "harnesses__evaluation": checkboxes_field(
                "Evaluate in", harnesses, "Add one that is not trained in, to see transfer."
            ),
        }

    def _runs(self, runs: Any, name: str) -> list[tuple[str, str]]:
        """The newest, and the one that the form starts from however old it is."""
        listed: list[Run] = list(runs.only("id", "name")[:LISTED_RUNS])
        labels = {str(run.id): f"{run.name} ({str(run.id)[:8]})" for run in listed}
        if own := _value_at(self.start.choices, name):
            labels.setdefault(own, own)
        return list(labels.items()) or [("", "The team has no such run yet")]

    def clean(self) -> None:
        """Ignore the fields that the page hides."""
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
            "validation__": not values.get("validates"),
            "warm_start__": not values.get("warm_start__source"),
            "warm_start__run": values.get("warm_start__source") != "run",
            "warm_start__teacher": values.get("warm_start__source") != "teacher",
            "distillation__": not values.get("distils"),
            "harnesses__image": values.get("harnesses__sandbox") == "bubblewrap",
        }
        for name in self._under(hidden):
            self.errors.pop(name, None)
            values.pop(name, None)
        if not (values.get(f"model__{source}") or f"model__{source}" in self.errors):
            self.add_error(f"model__{source}", "Choose the model.")
        for name in ("warm_start__teacher", "distillation__teacher"):
            if name in values and not values[name]:
                self.add_error(name, "Name the teacher.")

    def is_valid(self) -> bool:
        rows_are_valid = not self.members.is_bound or self.members.is_valid()
        return super().is_valid() and rows_are_valid and (not self._composes or self.parts.is_valid())

    @property
    def _composes(self) -> bool:
        """An environment's own grader takes parts too, if they are judges."""
        kind = self.cleaned_data.get("grader__kind")
        return kind == "composed" or (kind == "environment" and self.parts.management_form.is_valid())

    def body(self) -> Body:
        values = {name: value for name, value in self.cleaned_data.items() if name not in _NOT_CHOICES}
        for name in self._under({"harnesses__training": True, "harnesses__evaluation": True}):
            # Training takes them in turn, so a copy keeps its order, which boxes cannot show.
            kept = [each for each in self.initial[name] or [] if each in values[name]]
            values[name] = list(dict.fromkeys([*kept, *values[name]]))
        body = _nested(without_blanks(values) | {name: values[name] for name in _KEPT_EMPTY if name in values})
        prompt, is_copy = body["prompt"], "prompt" in self.start.choices
        if self.cleaned_data["no_system"]:
            prompt["system"] = ""
        if not (is_copy or prompt["brevity"]):
            del prompt["brevity"]
        if is_copy and not any(name.startswith("model") for name in self.changed_data):
            # A copy with the same model keeps its thinking mode.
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
        return self._mixed(({"validation": {}} if self.cleaned_data["validates"] else {}) | body)

    def _rows(self, table: str) -> list[Any]:
        return [row for row in self.members if row.is_bound and row.table == table]

    def _mixed(self, body: Body) -> Body:
        others, guards = ([row.body() for row in self._rows(table)] for table in ("environments", "guards"))
        if not (others or guards):
            return body
        first = body.pop("environment") | {name: body.pop(name) for name in ("grader", "prompt") if name in body}
        first |= without_blanks({name: self.cleaned_data[name] for name in ("weight", "label")})
        return body | {"environments": [first, *others], "guards": guards}

    def show_refusal(self, refusal: Refused) -> None:
        used = [form for form in self.parts if form.body()] if self._composes else []
        for problem in refusal.problems:
            path = (problem.field or "").replace("environment.settings.url", "environment.url").split(".")
            if path[:2] == ["environments", "0"]:
                path = (
                    path[2:]
                    if path[2:3] in (["grader"], ["prompt"], ["weight"], ["label"])
                    else ["environment", *path[2:]]
                )
            if path[0] in ("environments", "guards") and path[1:]:
                row = self._rows(path[0])[int(path[1]) - (path[0] == "environments")]
                own = next((key for key in path[2:] if key in row.fields), "tasks")
                row.add_error(own, problem.message)
            elif path[:2] == ["grader", "parts"] and path[2:] and used:
                part = used[int(path[2])]
                part.add_error(next((key for key in path[3:] if key in part.fields), "kind"), problem.message)
            else:
                self.add_error(_field_of(".".join(path), set(self.fields)), problem.message)

    def with_prefix(self, *prefixes: str) -> list[forms.BoundField]:
        return [field for field in self if field.name.startswith(prefixes)]

    @property
    def sections(self) -> dict[str, list[forms.BoundField]]:
        return {
            "trainer": [field for field in self.with_prefix("trainer__") if field.name != "trainer__open"],
            "warm_start": [self[f"warm_start__{name}"] for name in settings_of(WarmStart) if "teacher" not in name],
            "teacher": self.with_prefix("warm_start__teacher"),
            "distillation": self.with_prefix("distillation__"),
            "limits": self.with_prefix("harnesses__limits__"),
            "sizes": self.with_prefix("defaults__", "qualification__", "runtime__"),
        }


def _initial(choices: Body, names: list[str]) -> Body:
    with_defaults = choices | {
        "warm_start": dict(WarmStart()) | {"source": None, "learning_rate": None} | choices.get("warm_start", {}),
        "distillation": choices.get("distillation") or {"beta": Distillation.model_fields["beta"].default},
    }
    with_defaults |= {
        "validation": choices.get("validation") or dict(ValidationPlan()),
        "weight": choices.get("weight", 1),
    }
    initial = {name: _value_at(with_defaults, name) for name in names}
    initial["validates"], initial["distils"] = "validation" in choices, "distillation" in choices
    settings = dict(initial.get("environment__settings") or {})
    initial["environment__url"] = settings.pop("url", None) if "environment__url" in names else None
    source = next(key for key in ("run", "folder", "id") if key in choices["model"])
    warm_start = initial["warm_start__source"] or ""
    initial["no_system"] = initial["prompt__system"] == ""
    return initial | {"environment__settings": settings, "model_source": source, "warm_start__source": warm_start}
