"""The recipe builder's initial values. Its URL names the tasks, a recipe to copy, or both."""

from dataclasses import dataclass
from itertools import count
from typing import Any

from django.http import Http404
from django.utils.text import slugify

from console.web.access import MemberRequest
from console.web.launching import Body
from environments.adapters.registry import BUILT_IN, adapter_names, built_in_adapters
from environments.catalog import adapter_of, all_entries, family_of, find_entry
from environments.packages.queries import adapters_served, environment_id, listed_environment, listed_ids
from environments.queries import find_task_set, task_sets_of
from recipes.actions.team_recipes import RESERVED
from recipes.building.choices import EnvironmentChoice, choices_of
from recipes.building.defaults import default_choices
from recipes.building.environment import ChosenTasks, chosen_tasks
from recipes.definition import Recipe, find_recipe
from recipes.models import TeamRecipe
from recipes.queries.recipes import get_recipe
from teams.models import Team
from teams.validation import validated

# What a copy keeps when it is given other tasks. The rest depends on the tasks.
_PORTABLE = ("id", "model", "trainer", "runtime", "environments", "guards", "validation", "evaluation")


@dataclass(frozen=True)
class Start:
    tasks: ChosenTasks
    # The fields of `EnvironmentChoice` that the form has no field for.
    environment: Body
    choices: Body
    copied: Recipe | None

    @property
    def chosen(self) -> str:
        return chosen_value(self.tasks)


def chosen_value(tasks: ChosenTasks) -> str:
    """Its value among `task_choices`."""
    if tasks.task_set:
        return str(tasks.task_set.id)
    if tasks.package and not tasks.entry and tasks.name in tasks.package.environments[tasks.adapter]:
        return environment_id(tasks.adapter, tasks.name)
    return tasks.entry.id if tasks.entry else tasks.adapter


def _first_apart(choices: Body) -> Body:
    """The form's main fields are those of a mix's first environment."""
    if "environments" not in choices:
        return choices
    first, *others = choices["environments"]
    own = {name: first.pop(name) for name in ("grader", "prompt", "weight", "label")}
    return choices | own | {"environment": first, "environments": others}


def builder_start(request: MemberRequest) -> Start | None:
    """None until the address names some tasks."""
    team, asked = request.member.team, {name: str(text).replace("\0", "") for name, text in request.GET.items()}
    copied = get_recipe(request.member, asked["from"]) if asked.get("from") else None
    own = _first_apart(choices_of(copied)) if copied else {}
    named = asked.get("task_set") or asked.get("environment")
    if not (named or copied):
        return None
    choice = environment_named(team, named) if named else own["environment"]
    tasks = chosen_tasks(team, validated(EnvironmentChoice, choice))
    if named:
        environment = {"name": tasks.name, "settings": tasks.settings}
        kept = {name: own[name] for name in _PORTABLE if name in own}
        own = default_choices(tasks)
        # Saving pins it again, so the form need not show a commit that would be wrong for any other model.
        own |= {"model": {"id": own["model"]["id"]}, "environment": environment} | kept
    if not (copied and copied.team):
        name = tasks.name or tasks.adapter
        own |= {"id": _unused_id(team, name), "title": tasks.entry.name if tasks.entry else name, "summary": ""}
    own["grader"] = own["grader"] or {"kind": "composed", "parts": [{"kind": "judge"}]}
    fixed = (
        {"task_set": str(tasks.task_set.id)}
        if tasks.task_set
        else {"adapter": tasks.adapter, "name": tasks.name or None}
    )
    return Start(tasks, fixed, own, copied)


def task_choices(team: Team) -> list[tuple[str, list[tuple[str, str]]]]:
    groups = {"Your task sets": [(str(each.id), each.label) for each in task_sets_of(team).defer("report")]}
    groups["Your packages"] = [(each, each.replace(".", ": ", 1)) for each in listed_ids(team)]
    for adapter in built_in_adapters():
        if adapter.offer:
            group, label = adapter.offer
            groups.setdefault(group, []).append((adapter.name, label))
    groups["Installed adapters"] = [(name, name) for name in adapter_names() if name not in BUILT_IN]
    for entry in sorted(all_entries(), key=lambda entry: entry.name.lower()):
        family = family_of(entry)
        if entry.family and adapter_of(entry) and not (family and family.unsound):
            groups.setdefault(entry.project.name, []).append((entry.id, entry.name))
    return [(title, options) for title, options in groups.items() if options]


def environment_named(team: Team, named: str) -> dict[str, Any]:
    if find_entry(named) or listed_environment(team, named):
        return {"catalog": named}
    if named in adapter_names() or named in adapters_served(team):
        return {"adapter": named}
    if task_set := find_task_set(team, named):
        return {"task_set": str(task_set.id)}
    raise Http404


def _unused_id(team: Team, name: str) -> str:
    """So that accepting the default never makes a version of another recipe."""
    stem = slugify(name.replace("_", "-"))[:56].strip("-") or "recipe"
    taken = {RESERVED, *TeamRecipe.objects.filter(team=team, name__startswith=stem).values_list("name", flat=True)}
    names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
    return next(each for each in names if each not in taken and not find_recipe(each))
