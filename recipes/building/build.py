"""Builds a recipe from a team's choices, and refuses one that could never qualify.

The model and the warm start's dataset are pinned now, so that nothing which happens later can change the recipe.
"""

import tempfile
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from django.db.models import QuerySet

from environments.adapters.registry import adapter_named
from environments.models import GraderFile, TaskSet
from environments.queries import files_used_by, sandbox_problems
from recipes.building.choices import ModelChoice, RecipeChoices
from recipes.building.defaults import TABLES, learning_rate_for, quickstart
from recipes.building.mix import built_members, chosen_members, evaluation_of, scoring_inputs
from recipes.building.teachers import folder_model, pinned_distillation, pinned_teacher, teaching_problems
from recipes.definition import (
    DATASET_NAME,
    GRPO_ONLY,
    LABELS,
    MAX_EXAMPLES,
    WARM_START_FOLDER,
    Example,
    Model,
    Recipe,
    StartingAdapter,
    WarmStart,
)
from recipes.hub import facts_of, pinned_model
from recipes.queries.availability import harness_blockers
from recipes.queries.datasets import examples_of
from recipes.queries.trained import ended_run, trained_by, why_not_continued
from runs.actions.storage import store_upload
from runs.models import Run
from runs.protocol.manifest import MANIFEST_PATH, ValidationPlan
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


def _pin_warm_start(member: Membership, warm_start: WarmStart, method: str) -> tuple[WarmStart, Input | None]:
    warm_start = pinned_teacher(member.team, warm_start, "warm_start.teacher")
    if "learning_rate" not in warm_start.model_fields_set:
        rate = quickstart().trainer.rate_for(method, warm_start.learning_rate)
        warm_start = warm_start.model_copy(update={"learning_rate": rate})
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
    # That trained it.
    method: str | None = None


def trained_runs(team: Team) -> QuerySet[Run]:
    """Those whose adapter a recipe can start from, newest first."""
    sound = team.runs.filter(status=Status.SUCCEEDED, evidence__comparison__trust="verified")
    return sound.filter(managed__mode="train_and_compare", managed__is_qualification=False).order_by("-created_at")


def chosen_model(team: Team, choice: ModelChoice) -> ChosenModel:
    if choice.id:
        return ChosenModel(pinned_model(team, choice.id, choice.revision))
    if choice.folder:
        return ChosenModel(folder_model(choice.folder, "model.folder"))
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
        1 if trained.is_whole else trained.recipe.trainer.lora_rank,
        trained.recipe.trainer.method,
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
    chosen = chosen_members(team, choices)
    tasks, defaults = chosen[0].tasks, chosen[0].defaults
    for table in ("defaults", "qualification"):
        defaults[table]["tasks"] = max(
            each.defaults[table]["tasks"] for each in chosen if each.place[:1] != ("guards",)
        )
    model = chosen_model(team, choices.model or ModelChoice(**defaults["model"]))
    facts = facts_of(model.model, team.id)
    method = defaults["trainer"]["method"] = choices.trainer.method or model.method or defaults["trainer"]["method"]
    defaults["trainer"]["learning_rate"] = learning_rate_for(tasks, facts, method)
    members = built_members(team, choices, chosen, facts)
    warm_start, dataset = _pin_warm_start(member, choices.warm_start, method) if choices.warm_start else (None, None)
    inputs = [item for item in (*scoring_inputs(team, members), model.adapter, dataset) if item]
    recipe = Recipe(
        id=choices.id,
        title=choices.title or choices.id,
        summary=choices.summary,
        outputs=quickstart().outputs,
        model=model.model,
        environment=members[0].environment,
        grader=members[0].grader,
        prompt=members[0].prompt,
        validation=choices.validation and ValidationPlan(**choices.validation.model_dump(exclude_none=True)),
        evaluation=evaluation_of(choices.evaluation.attempts, choices.evaluation.temperature, "evaluation"),
        warm_start=warm_start,
        distillation=choices.distillation and pinned_distillation(team, choices.distillation, model.model),
        harnesses=_with_secrets(choices.harnesses or defaults.get("harnesses"), tasks.task_set),
        team=str(team.id),
        inputs={item.name: digest_of({file.path: file.sha256 for file in item.files}) for item in inputs},
        **_tables(choices, defaults, model),
    ).with_members(members)
    refuse_all(
        [
            *_size_problems(recipe),
            *(Refused(sentence, "model.id") for sentence in [facts.why_not_for(recipe.media)] if sentence),
            *_harness_problems(recipe),
            *_training_problems(recipe, model),
            *teaching_problems(recipe),
        ]
    )
    refuse_all(sandbox_problems(tasks.task_set, recipe.harnesses))
    files = {file.pk: file for each in members for file in files_used_by(team, each.grader)}
    return Built(recipe, inputs, tasks.task_set, list(files.values()))


def _tables(choices: RecipeChoices, defaults: dict[str, Any], model: ChosenModel) -> dict[str, Any]:
    defaults["trainer"]["lora_rank"] = max(defaults["trainer"]["lora_rank"], model.least_rank)
    tables = {name: defaults[name] | getattr(choices, name).model_dump(exclude_none=True) for name in TABLES}
    algorithm, unused = ("Distillation", GRPO_ONLY) if choices.distillation else ("GRPO", ())
    opened = [name for name in LABELS if name in tables["trainer"]["open"] and name not in unused]
    tables["trainer"] |= {"algorithm": algorithm, "open": opened}
    device, gpus = tables["runtime"]["device"], tables["runtime"]["gpus"]
    place = (DEVICE_TEXT if gpus == 1 else MULTI_GPU_TEXT)[device].format(gpus)
    method = METHOD_TEXT[tables["trainer"]["method"]]
    tables["runtime"]["description"] = f"TRL's {algorithm}Trainer with {method}, {place}."
    return tables


def _size_problems(recipe: Recipe) -> Iterator[Refused]:
    """In a mix, an environment with fewer tasks gives all that it has."""
    sources = [each.environment for each in recipe.by_environment().values()]
    for table, most, purpose in (
        ("defaults", attrgetter("most_held_out"), "held out"),
        ("qualification", attrgetter("most_to_qualify_on"), "to qualify on"),
    ):
        if (asked := getattr(recipe, table).tasks) > most(source := max(sources, key=most)):
            yield Refused(
                f"{source.label} has {most(source):,} tasks {purpose}, fewer than {asked:,}.", f"{table}.tasks"
            )
    if recipe.validation and not recipe.trainable:
        yield Refused("This recipe is for evaluation only, so it has no checkpoints to validate.", "validation")
    elif recipe.validation:
        for source in (each.environment for each in recipe.by_environment(guards=False).values()):
            if not source.most_for_validation:
                yield Refused(f"{source.label} has too few tasks to set any apart for validation.", "validation.tasks")


def _with_secrets(plan: Any, task_set: TaskSet | None) -> Any:
    """Tasks get the secrets that they were checked with."""
    secrets = task_set and task_set.report.get("secrets")
    return (
        dict(plan) | {"secrets": secrets}
        if plan and secrets and dict(plan).get("sandbox") not in (None, "bubblewrap")
        else plan
    )


def _harness_problems(recipe: Recipe) -> Iterator[Refused]:
    plan, needs_harness = recipe.harnesses, adapter_named(recipe.environment.adapter).needs_harness
    if needs_harness and plan is None:
        yield Refused("Harbor tasks are played by a harness, so choose at least one.", "harnesses.evaluation")
    if plan and not needs_harness:
        yield Refused("Harnesses play Harbor tasks, and this environment has none.", "harnesses")
    if plan and plan.sandbox != "bubblewrap" and not (plan.image or "sha256" in recipe.environment.settings):
        yield Refused("Generated tasks name no image, so give one.", "harnesses.image")
    yield from (Refused(sentence, "harnesses") for sentence in harness_blockers(recipe))


def _training_problems(recipe: Recipe, model: ChosenModel) -> Iterator[Refused]:
    if model.method and (sentence := why_not_continued(model.method, recipe.trainer.method)):
        yield Refused(sentence, "trainer.method")
    if recipe.trainer.lora_rank < model.least_rank:
        sentence = f"The adapter to continue has rank {model.least_rank}, so the rank cannot be lower."
        yield Refused(sentence, "trainer.lora_rank")
    if (recipe.runtime.sampling_gpus or 0) >= recipe.runtime.gpus:
        yield Refused(f"That leaves none of the recipe's {recipe.runtime.gpus} for training.", "runtime.sampling_gpus")
    if recipe.warm_start and not recipe.trainable:
        yield Refused("This recipe is for evaluation only, so it takes no warm start.", "warm_start.source")
    if recipe.warm_start and model.adapter:
        yield Refused(
            "A warm start begins at the base model, so it cannot follow a run's adapter.", "warm_start.source"
        )
