"""Makes a whole recipe of a team's choices, and refuses those that could never qualify."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from environments.adapters.registry import adapter_named
from environments.graders.spec import GraderSpec, describe, is_generated
from environments.models import GraderFile, TaskSet
from environments.queries.grader_files import files_used_by, grader_inputs
from environments.queries.harbor import sandbox_problems
from environments.queries.task_sets import input_of
from recipes.actions.datasets import pin_warm_start
from recipes.building.choices import ModelChoice, RecipeChoices
from recipes.building.defaults import TABLES, default_choices, learning_rate_for, prompt_for, quickstart
from recipes.building.environment import chosen_tasks, task_source
from recipes.building.model import ChosenModel, chosen_model
from recipes.definition import LABELS, Recipe, all_recipes
from recipes.model_facts import facts_of
from recipes.queries.harnesses import harness_blockers
from runs.protocol.digests import digest_of
from runs.protocol.spec import Input
from teams.models import Membership
from teams.refusals import Refused, refuse_all

PLACES = {"any": "on CUDA when there is one, else on the CPU", "cuda": "on a CUDA GPU"}
SHARED_PLACES = {"any": "on {0} CUDA GPUs, or else in {0} processes on the CPU", "cuda": "on {0} CUDA GPUs"}


@dataclass(frozen=True)
class Built:
    # Its id has no version yet.
    recipe: Recipe
    inputs: list[Input]
    task_set: TaskSet | None
    grader_files: list[GraderFile]


def build(member: Membership, choices: RecipeChoices) -> Built:
    team = member.team
    tasks = chosen_tasks(team, choices.environment)
    source, defaults = task_source(tasks, choices.environment), default_choices(tasks)
    grader = _grader(choices, defaults)
    model = chosen_model(team, choices.model or ModelChoice(**defaults["model"]))
    facts = facts_of(model.model, team.id)
    defaults["trainer"]["learning_rate"] = learning_rate_for(tasks, facts)
    warm_start, dataset = pin_warm_start(member, choices.warm_start) if choices.warm_start else (None, None)
    task_input = input_of(tasks.task_set) if tasks.task_set else None
    inputs = [item for item in (task_input, model.adapter, dataset, *grader_inputs(team, grader)) if item]
    recipe = Recipe(
        id=choices.id,
        title=choices.title or choices.id,
        summary=choices.summary,
        outputs=quickstart().outputs,
        model=model.model,
        environment=source,
        grader=grader,
        prompt=prompt_for(tasks, source, grader, facts, choices.prompt.model_dump(exclude_none=True)),
        warm_start=warm_start,
        harnesses=choices.harnesses or defaults.get("harnesses"),
        team=str(team.id),
        inputs={item.name: digest_of({file.path: file.sha256 for file in item.files}) for item in inputs},
        **_tables(choices, defaults, model),
    )
    refuse_all([*_size_problems(recipe), *_harness_problems(recipe), *_training_problems(recipe, model)])
    refuse_all(sandbox_problems(tasks.task_set, recipe.harnesses))
    return Built(recipe, inputs, tasks.task_set, files_used_by(team, grader))


def _grader(choices: RecipeChoices, defaults: dict[str, Any]) -> GraderSpec:
    if choices.grader is None and defaults["grader"] is None:
        raise Refused("These tasks have no expected answers, so choose a grader that needs none.", "grader")
    grader = choices.grader or GraderSpec.model_validate(defaults["grader"])
    # An exported file carries Heldout's description, which is of the grader as it was before the file was edited.
    shipped = [recipe.grader for recipe in all_recipes() if recipe.grader.description == grader.description]
    if grader not in shipped and (shipped or is_generated(grader.description)):
        return grader.model_copy(update={"description": describe(grader)})
    return grader


def _tables(choices: RecipeChoices, defaults: dict[str, Any], model: ChosenModel) -> dict[str, Any]:
    defaults["trainer"]["lora_rank"] = max(defaults["trainer"]["lora_rank"], model.least_rank)
    tables = {name: defaults[name] | getattr(choices, name).model_dump(exclude_none=True) for name in TABLES}
    tables["trainer"]["open"] = [name for name in LABELS if name in tables["trainer"]["open"]]
    device, gpus = tables["runtime"]["device"], tables["runtime"]["gpus"]
    place = (PLACES if gpus == 1 else SHARED_PLACES)[device].format(gpus)
    tables["runtime"]["description"] = f"TRL's GRPOTrainer with LoRA on all linear layers, {place}."
    return tables


def _size_problems(recipe: Recipe) -> Iterator[Refused]:
    source = recipe.environment
    scored = source.held_out_tasks if source.evaluation_only else source.qualification_tasks
    for table, most, purpose in (
        ("defaults", source.held_out_tasks, "held out"),
        ("qualification", scored, "to qualify on"),
    ):
        if most is not None and (asked := getattr(recipe, table).tasks) > most:
            yield Refused(f"{source.label} has {most:,} tasks {purpose}, fewer than {asked:,}.", f"{table}.tasks")


def _harness_problems(recipe: Recipe) -> Iterator[Refused]:
    plan, needs_harness = recipe.harnesses, adapter_named(recipe.environment.adapter).needs_harness
    if needs_harness and plan is None:
        yield Refused("Harbor tasks are played by a harness, so choose at least one.", "harnesses.evaluation")
    if plan and not needs_harness:
        yield Refused("Harnesses play Harbor tasks, and this environment has none.", "harnesses")
    yield from (Refused(sentence, "harnesses") for sentence in harness_blockers(recipe))


def _training_problems(recipe: Recipe, model: ChosenModel) -> Iterator[Refused]:
    source, own_judgement = recipe.environment, recipe.grader.kind == "environment"
    judge = adapter_named(source.adapter).judge
    if judge == "environment" and not own_judgement:
        yield Refused(f"{source.label} judges its own episodes, so the grader must be environment.", "grader.kind")
    if judge == "grader" and own_judgement:
        yield Refused("A task set has no judgement of its own, so choose a grader.", "grader.kind")
    if recipe.trainer.lora_rank < model.least_rank:
        sentence = f"The adapter to continue has rank {model.least_rank}, so the rank cannot be lower."
        yield Refused(sentence, "trainer.lora_rank")
    if recipe.warm_start and not recipe.trainable:
        yield Refused("This recipe is for evaluation only, so it takes no warm start.", "warm_start.source")
    if recipe.warm_start and model.adapter:
        yield Refused(
            "A warm start begins at the base model, so it cannot follow a run's adapter.", "warm_start.source"
        )
