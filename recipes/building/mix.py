"""Builds each of a recipe's environments and guards, with its own grader and prompt. Most recipes have only one."""

from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any

from environments.adapters.registry import adapter_named
from environments.graders.spec import GraderSpec, describe, is_generated
from environments.packages.queries import package_inputs
from environments.queries import files_used_by, find_task_set, grader_inputs, input_of
from environments.task_sets.stored import TASKS_INPUT, further_input
from recipes.building.choices import GuardChoice, MixChoice, RecipeChoices
from recipes.building.defaults import default_choices, prompt_for
from recipes.building.environment import ChosenTasks, chosen_tasks, task_source
from recipes.definition import SAMPLED_TEMPERATURE, Evaluation, MixMember, all_recipes
from recipes.hub import ModelFacts
from recipes.queries.endpoints import pinned_judges
from runs.protocol.spec import Input
from teams.models import Team
from teams.refusals import Refused, refuse_all
from teams.validation import label_of

ONLY_FIRST = "Harbor tasks are played by the recipe's harnesses, so they can only be its first environment."


@dataclass(frozen=True)
class ChosenMember:
    choice: GuardChoice
    tasks: ChosenTasks
    # Its place among the choices, such as ("guards", 0). Empty for a lone `environment`.
    place: tuple[Any, ...]

    @cached_property
    def defaults(self) -> dict[str, Any]:
        return default_choices(self.tasks)


@contextmanager
def _refusing_at(place: tuple[Any, ...]) -> Iterator[None]:
    """Says which of several environments a refusal is about."""
    try:
        yield
    except Refused as refusal:
        if not place:
            raise
        problems = []
        for each in refusal.problems:
            path = [*map(str, place), *(key for key in (each.field or "").split(".") if key not in ("", "environment"))]
            problems.append(type(each)(f"{label_of(place)}: {each.message}", ".".join(path)))
        refuse_all(problems)


def chosen_members(team: Team, choices: RecipeChoices) -> list[ChosenMember]:
    if bool(choices.environment) == bool(choices.environments):
        raise Refused("Give either one environment, or several as environments.", "environment")
    listed: list[tuple[tuple[Any, ...], GuardChoice]] = [
        ((table, index), each)
        for table in ("environments", "guards")
        for index, each in enumerate(getattr(choices, table))
    ]
    if choices.environment:
        listed.insert(0, ((), MixChoice(**dict(choices.environment))))
    members = []
    for place, choice in listed:
        with _refusing_at(place):
            members.append(ChosenMember(choice, chosen_tasks(team, choice), place))
    return members


def built_members(team: Team, choices: RecipeChoices, chosen: list[ChosenMember], model: ModelFacts) -> list[MixMember]:
    members: list[MixMember] = []
    labels = {each.choice.label for each in chosen}
    for each in chosen:
        with _refusing_at(each.place):
            taken = {member.name for member in members}
            if each.choice.label in taken:
                raise Refused("Another environment has this label.", "label")
            if members and each.tasks.declared.needs_harness:
                raise Refused(ONLY_FIRST, "task_set")
            name = each.choice.label or unused_name(each.tasks.name, taken | labels)
            members.append(_member(team, choices, each, name, model))
            _require_trainable(members)
    return members


def unused_name(name: str, taken: Container[str | None]) -> str:
    stem = " ".join(name.split()).encode()[:60].decode(errors="ignore")
    return next(each for number in count(1) if (each := f"{stem}-{number}" if number > 1 else stem) not in taken)


def _member(team: Team, choices: RecipeChoices, chosen: ChosenMember, name: str, model: ModelFacts) -> MixMember:
    choice, tasks = chosen.choice, chosen.tasks
    source, weight = task_source(tasks, choice), choice.weight if isinstance(choice, MixChoice) else None
    # A guard's tasks are of another kind, so it takes only what belongs to the model.
    of_the_model = {"template_options", "processor_options"}
    shared = choices.prompt.model_dump(exclude_none=True, include=None if weight else of_the_model)
    grader = pinned_judges(team, _grader(choice.grader or (choices.grader if weight else None), chosen))
    files_used_by(team, grader)
    prompt = prompt_for(tasks, source, grader, model, shared | choice.prompt.model_dump(exclude_none=True))
    judge, own_judgement = tasks.declared.judge, grader.kind == "environment"
    if judge == "environment" and not own_judgement:
        raise Refused(f"{source.label} judges its own episodes, so the grader must be environment.", "grader.kind")
    if judge == "grader" and own_judgement:
        raise Refused("A task set has no judgement of its own, so choose a grader.", "grader.kind")
    return MixMember(name=name, environment=source, grader=grader, prompt=prompt, weight=weight)


def _grader(given: GraderSpec | None, chosen: ChosenMember) -> GraderSpec:
    if given is None and chosen.defaults["grader"] is None:
        sentence = "These tasks have no expected answers, so choose a grader that needs none, such as a judge."
        raise Refused(sentence, "grader")
    grader = given or GraderSpec.model_validate(chosen.defaults["grader"])
    only_judges = grader.judges == grader.parts != [] and not (grader.answer or grader.example)
    if only_judges and chosen.tasks.declared.judge == "environment":
        # A file that lists only judges leaves out its kind.
        grader = grader.model_copy(update={"kind": "environment"})
    # An exported file carries Heldout's description, which is of the grader as it was before the file was edited.
    shipped = [recipe.grader for recipe in all_recipes() if recipe.grader.description == grader.description]
    if grader not in shipped and (shipped or is_generated(grader.description)):
        return grader.model_copy(update={"description": describe(grader)})
    return grader


def _require_trainable(members: list[MixMember]) -> None:
    first, last = members[0].environment, members[-1].environment
    if members[-1].weight and first.evaluation_only != last.evaluation_only:
        label = (first if first.evaluation_only else last).label
        raise Refused(f"{label} is for evaluation only, so it cannot be trained on. Make it a guard.", "task_set")


def evaluation_of(attempts: int | None, temperature: float | None, field: str) -> Evaluation:
    several = (attempts or 1) > 1
    if several and temperature == 0:
        sentence = "At temperature 0 every attempt would be the same. Raise it, or make one attempt at each task."
        raise Refused(sentence, f"{field}.temperature")
    return Evaluation(attempts=attempts or 1, temperature=temperature or SAMPLED_TEMPERATURE * several)


def scoring_inputs(team: Team, members: Sequence[MixMember]) -> list[Input]:
    """The task sets, packages and Python graders of a recipe's environments."""
    inputs: dict[str, Input] = {}
    for index, member in enumerate(members):
        source = member.environment
        sha256 = source.settings.get("sha256") if adapter_named(source.adapter).reads_task_sets else None
        if sha256 and (task_set := find_task_set(team, sha256)):
            name = further_input(sha256) if index else TASKS_INPUT
            inputs[name] = input_of(task_set).model_copy(update={"name": name})
        for item in grader_inputs(team, member.grader):
            files = {file.path: file for file in (*inputs.get(item.name, item).files, *item.files)}
            inputs[item.name] = item.model_copy(update={"files": list(files.values())})
    return [*inputs.values(), *package_inputs(team, [member.environment.settings for member in members])]
