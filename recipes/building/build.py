"""Builds a recipe from a team's choices, and refuses one that could never qualify.

The model and the warm start's dataset are pinned now, so that nothing which happens later can change the recipe.
"""

import tempfile
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from django.db.models import QuerySet

from environments.adapters.registry import adapter_named
from environments.graders.spec import GraderSpec, describe, is_generated
from environments.models import GraderFile, TaskSet
from environments.queries import files_used_by, grader_inputs, input_of, sandbox_problems
from recipes.building.choices import ModelChoice, RecipeChoices
from recipes.building.defaults import TABLES, default_choices, learning_rate_for, prompt_for, quickstart
from recipes.building.environment import chosen_tasks, task_source
from recipes.definition import (
    DATASET_NAME,
    LABELS,
    MAX_EXAMPLES,
    WARM_START_FOLDER,
    Example,
    Model,
    Recipe,
    StartingAdapter,
    WarmStart,
    all_recipes,
)
from recipes.hub import facts_of, pinned_model
from recipes.queries.availability import harness_blockers
from recipes.queries.datasets import examples_of
from recipes.queries.endpoints import pinned_judges
from recipes.queries.trained import ended_run, trained_by
from runs.actions.storage import store_upload
from runs.models import Run, Worker
from runs.protocol.manifest import MANIFEST_PATH
from runs.protocol.spec import Input
from runs.protocol.text import digest_of
from runs.protocol.vocabulary import Status
from teams.models import Membership, Team
from teams.refusals import Conflict, Refused, refuse_all

WARM_START_FIELD = "warm_start.run"
# The job leaves out the tasks that its own environment holds back, so it is given more than it needs.
EXAMPLE_SURPLUS = 2

ADAPTER_INPUT = "adapter"

METHOD_TEXT = {"lora": "LoRA on all linear layers", "qlora": "LoRA on 4-bit weights", "full": "every weight trained"}
DEVICE_TEXT = {"any": "on CUDA when there is one, else on the CPU", "cuda": "on a CUDA GPU"}
MULTI_GPU_TEXT = {"any": "on {0} CUDA GPUs, or else in {0} processes on the CPU", "cuda": "on {0} CUDA GPUs"}


def _pin_warm_start(member: Membership, warm_start: WarmStart) -> tuple[WarmStart, Input | None]:
    if warm_start.run is None:
        return warm_start.model_copy(update={"sha256": None}), None
    run = ended_run(member, warm_start.run, WARM_START_FIELD, "attempts")
    try:
        examples = examples_of(run)
    except Conflict as refusal:
        raise Conflict(refusal.message, WARM_START_FIELD) from None
    system = _recipes_system_prompt(run)
    # The latest, because they come from the best model.
    lines = deque(
        (_portable(each, system).line() for each in examples), min(EXAMPLE_SURPLUS * warm_start.examples, MAX_EXAMPLES)
    )
    if not lines:
        sentence = "Its passed attempts are at held-out tasks, or their traces hold no prompt and reply."
        raise Conflict(f"{run.name} has nothing to learn from. {sentence}", WARM_START_FIELD)
    with tempfile.TemporaryFile() as file:
        file.writelines(lines)
        file.seek(0)
        stored = store_upload(member, DATASET_NAME, file).as_stored_file()
    pinned = warm_start.model_copy(update={"run": str(run.id), "sha256": stored.sha256})
    return pinned, Input(name=WARM_START_FOLDER, files=[stored], origin=f"run {run.id}")


def _recipes_system_prompt(run: Run) -> str | None:
    manifest = run.evidence.manifest if hasattr(run, "evidence") else None
    prompt = (manifest or {}).get("recipe", {}).get("prompt")
    return str(prompt.get("system", "")) if isinstance(prompt, dict) else None


def _portable(example: Example, system: str | None) -> Example:
    """Without the source's system prompt: the job puts its own recipe's there, as in a rollout. A harness's stays."""
    first, *rest = example.messages
    if example.harness or first["role"] != "system":
        return example
    own = "" if system is None else str(first.get("content")).removeprefix(system).lstrip("\n")
    return example.model_copy(update={"messages": [*([first | {"content": own}] if own else []), *rest]})


@dataclass(frozen=True)
class ChosenModel:
    model: Model
    # The files and the rank of the adapter that it starts from.
    adapter: Input | None = None
    least_rank: int = 1


def offered_folders() -> list[str]:
    return sorted({folder for folders in Worker.objects.values_list("folders", flat=True) for folder in folders})


def trained_runs(team: Team) -> QuerySet[Run]:
    """Those whose adapter a recipe can start from, newest first."""
    sound = team.runs.filter(status=Status.SUCCEEDED, evidence__comparison__trust="verified")
    return sound.filter(managed__mode="train_and_compare", managed__is_qualification=False).order_by("-created_at")


def chosen_model(team: Team, choice: ModelChoice) -> ChosenModel:
    if choice.id:
        return ChosenModel(pinned_model(team, choice.id, choice.revision))
    if choice.folder:
        if choice.folder not in (offered := offered_folders()):
            known = f"They offer: {', '.join(offered)}." if offered else "The operator sets HELDOUT_INPUT_FOLDERS."
            raise Refused(f"No worker offers a folder named {choice.folder!r}. {known}", "model.folder")
        return ChosenModel(Model(id=choice.folder, folder=choice.folder))
    if not team.runs.filter(pk=str(choice.run)).exists():
        raise Refused(f"The team has no run {choice.run}.", "model.run")
    run = trained_runs(team).filter(pk=str(choice.run)).first()
    trained = trained_by(run) if run else None
    if run is None or trained is None:
        raise Conflict("Only a recipe's run that trained to its end, and was verified, can be continued.", "model.run")
    outputs = run.outputs.filter(path__startswith=f"{trained.folder}/") | run.outputs.filter(path=MANIFEST_PATH)
    files = [output.as_stored_file() for output in outputs.order_by("path")]
    return ChosenModel(
        trained.recipe.model.model_copy(update={"adapter": StartingAdapter(run=str(run.id), sha256=trained.sha256)}),
        Input(name=ADAPTER_INPUT, files=files, origin=f"run {run.id}"),
        trained.recipe.trainer.lora_rank,
    )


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
    grader = pinned_judges(team, _grader(choices, defaults, tasks.declared.judge == "environment"))
    model = chosen_model(team, choices.model or ModelChoice(**defaults["model"]))
    facts = facts_of(model.model, team.id)
    method = choices.trainer.method or defaults["trainer"]["method"]
    defaults["trainer"]["learning_rate"] = learning_rate_for(tasks, facts, method)
    warm_start, dataset = _pin_warm_start(member, choices.warm_start) if choices.warm_start else (None, None)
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


def _grader(choices: RecipeChoices, defaults: dict[str, Any], own_judgement: bool) -> GraderSpec:
    if choices.grader is None and defaults["grader"] is None:
        raise Refused(
            "These tasks have no expected answers, so choose a grader that needs none, such as a judge.", "grader"
        )
    grader = choices.grader or GraderSpec.model_validate(defaults["grader"])
    if grader.judges == grader.parts != [] and not (grader.answer or grader.example) and own_judgement:
        # A file that lists only judges leaves out its kind.
        grader = grader.model_copy(update={"kind": "environment"})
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
    place = (DEVICE_TEXT if gpus == 1 else MULTI_GPU_TEXT)[device].format(gpus)
    tables["runtime"]["description"] = f"TRL's GRPOTrainer with {METHOD_TEXT[tables['trainer']['method']]}, {place}."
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
