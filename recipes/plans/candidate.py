"""Plans the evaluation of a checkpoint against its base. It trains nothing, so it waits for no qualification."""

import re
from posixpath import basename

from environments.catalog import adapter_of, find_entry
from environments.graders.spec import GraderSpec
from environments.models import TaskSet
from environments.queries import find_task_set, source_of, suggested_grader
from recipes.building.defaults import for_another_model, prompt_for, quickstart
from recipes.building.environment import ChosenTasks
from recipes.building.mix import ONLY_FIRST, evaluation_of, scoring_inputs, unused_name
from recipes.compile import CANDIDATE_INPUT, JobRequest, NotACheckpoint, Settings, is_loaded, kind_of
from recipes.definition import (
    MAX_ENVIRONMENTS,
    WARM_START_FOLDER,
    MixMember,
    Model,
    Prompt,
    Recipe,
    RecipeRuntime,
    Size,
    TaskSource,
    portable_recipes,
)
from recipes.hub import ModelFacts, adapter_config, facts_of, pinned_model
from recipes.plans.managed import ONE_NODE, managed_run, size_problems
from recipes.plans.plan import Plan, described_run, spending_limit_of
from recipes.queries.availability import Availability, availability_on
from recipes.queries.catalog import entry_of
from recipes.queries.endpoints import pinned_endpoint
from recipes.queries.recipes import MODEL_INPUT, name_of, recipe_of
from recipes.queries.trained import checkpoints_of, ended_run, outputs_in, trained_by
from recipes.requests import CandidateLaunch, EvaluationSettings, WeightsSource
from runs.evidence.wording import WARNINGS, some_of
from runs.models import Run
from runs.protocol.endpoints import PREFIX
from runs.protocol.spec import Input, StoredFile
from runs.protocol.vocabulary import RunKind
from teams.models import Membership, Team
from teams.refusals import Conflict, Refused

FIELD = "environment"
DEFAULT_TASKS = 200
CHECKED_TASKS = 16
ANYWHERE = RecipeRuntime(device="any", description="On CUDA when there is one, else on the CPU.")


def plan_candidate(member: Membership, launch: CandidateLaunch) -> Plan:
    names = [launch.environment] if isinstance(launch.environment, str) else list(dict.fromkeys(launch.environment))
    named = [_scoring_recipe(member.team, name) for name in names]
    first = named[0][0]
    base, inputs = _pinned_weights(member, launch.base, MODEL_INPUT, "base") if launch.base else (first.model, [])
    candidate, files = _pinned_weights(member, launch.candidate, CANDIDATE_INPUT, "candidate")
    rival = base if base.endpoint else None
    if rival and not candidate.endpoint:
        base, inputs = _loaded_on(member, launch.candidate, candidate, files, first.model)
        files = [] if base == candidate else files
    if (rival or candidate.endpoint) and first.harnesses:
        raise Refused("An agent's harness needs a local model, so an endpoint cannot be scored on these tasks.", FIELD)
    facts = facts_of(base, member.team.id, [file for item in inputs for file in item.files])
    members = _members(named, facts, launch.settings)
    recipe = _for_evaluation(first, base, launch.settings).with_members(members)
    if unable := facts.why_not_for(recipe.media):
        raise Refused(unable, "candidate" if rival else "base")
    # An adapter has no configuration of this kind, and takes what its base takes.
    other = (
        facts_of(candidate, member.team.id, [file for item in files for file in item.files]) if recipe.media else facts
    )
    if unable := other.why_not_for(recipe.media):
        raise Refused(unable, "candidate")
    # Judges' endpoints are looked up in the recipe's team.
    recipe = recipe.model_copy(update={"team": next(filter(None, (each.team for each, _ in named)), None)})
    if base.endpoint and not any(grader.judges for grader in recipe.graders):
        recipe = recipe.model_copy(update={"runtime": ANYWHERE})
    inputs = [*scoring_inputs(member.team, members), *inputs]
    tasks = launch.settings.tasks or max(each.defaults.tasks for each, _ in named)
    settings = Settings(tasks=tasks, steps=1, traces=launch.settings.traces)
    job = JobRequest(recipe=recipe, mode="evaluate", settings=settings, candidate=candidate, rival=rival)
    run = described_run(RunKind.MANAGED, launch, f"{candidate.id} against {rival.id if rival else 'its base'}")
    run.spending_limit, run.time_limit = spending_limit_of(member, launch), launch.time_limit
    if launch.nodes > 1:
        raise Refused(ONE_NODE, "nodes")
    availability = availability_on(recipe, launch.cluster)
    # Without the recipe's qualification, whose speeds may be another model's.
    managed = managed_run(
        run, job, Availability(workers=availability.workers, cluster=launch.cluster), [*inputs, *files]
    )
    run.config |= {"candidate": candidate.id, "max_new_tokens": recipe.prompt.max_new_tokens}
    notes = [WARNINGS["training_data_unchecked"]]
    return Plan(runs=[run], managed=[managed], problems=_problems(job, availability), notes=notes, compared=job)


def _loaded_on(
    member: Membership, source: WeightsSource, candidate: Model, files: list[Input], default: Model
) -> tuple[Model, list[Input]]:
    """The model to load when the base is an endpoint: a whole candidate itself, or what an adapter was trained on."""
    stated = adapter_config(candidate, member.team.id, [file for item in files for file in item.files])
    if stated is None:
        return candidate, [item.model_copy(update={"name": MODEL_INPUT}) for item in files]
    if source.run and (trained := trained_by(ended_run(member, source.run, "candidate.run"))):
        return trained.recipe.model, []
    hub_id = str(stated.get("base_model_name_or_path"))
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", hub_id):
        return default, []
    return pinned_model(member.team, hub_id, stated.get("revision"), "candidate"), []


def _members(
    named: list[tuple[Recipe, ChosenTasks | None]], base: ModelFacts, settings: EvaluationSettings
) -> list[MixMember]:
    """A recipe brings all its environments and guards."""
    members: list[MixMember] = []
    for recipe, tasks in named:
        guards = {each.name for each in recipe.guards}
        for name, own in recipe.by_environment().items():
            if members and own.harnesses:
                raise Refused(ONLY_FIRST, FIELD)
            label = name or (own.environment.name if tasks else name_of(recipe.id))
            members.append(
                MixMember(
                    name=unused_name(label, {each.name for each in members}),
                    environment=own.environment,
                    grader=own.grader,
                    prompt=_prompt(own, tasks, base, settings),
                    weight=None if name in guards else 1,
                )
            )
    if len(members) > 2 * MAX_ENVIRONMENTS:
        raise Refused(f"An evaluation has at most {2 * MAX_ENVIRONMENTS} environments.", FIELD)
    return members


def _prompt(recipe: Recipe, tasks: ChosenTasks | None, base: ModelFacts, settings: EvaluationSettings) -> Prompt:
    given = settings.model_dump(include={"system", "max_new_tokens"}, exclude_none=True)
    if tasks:
        return prompt_for(tasks, recipe.environment, recipe.grader, base, given)
    prompt = recipe.prompt if base.name == recipe.model.id else for_another_model(recipe.prompt, base)
    return prompt.with_limit(settings.max_new_tokens).model_copy(update=given)


def _for_evaluation(recipe: Recipe, base: Model, settings: EvaluationSettings) -> Recipe:
    """The baseline is the bare model, whatever the recipe's own training would start from."""
    model = base.model_copy(update={"adapter": None})
    inputs = {name: digest for name, digest in recipe.inputs.items() if name not in ("adapter", WARM_START_FOLDER)}
    evaluation = recipe.evaluation
    if settings.attempts or settings.temperature is not None:
        temperature = (evaluation.temperature or None) if settings.temperature is None else settings.temperature
        evaluation = evaluation_of(settings.attempts or evaluation.attempts, temperature, "settings")
    # QLoRA would round the base model, and so flatter a candidate that is not rounded.
    trainer = recipe.trainer.model_copy(update={"method": "lora", "algorithm": "GRPO"})
    untrained = {"warm_start": None, "distillation": None, "validation": None, "trainer": trainer}
    return recipe.model_copy(update={"model": model, "evaluation": evaluation, "inputs": inputs, **untrained})


def _problems(job: JobRequest, availability: Availability) -> list[Refused]:
    problems = size_problems(job)
    if not availability.workers:
        problems.append(Conflict(f"This evaluation cannot run. {availability.reason}", "environment"))
    return problems


def _pinned_weights(member: Membership, source: WeightsSource, name: str, field: str) -> tuple[Model, list[Input]]:
    """A model that the job can check by its hashes. Files that are not on the hub go to `$HELDOUT_INPUTS/<name>`."""
    if source.endpoint:
        label = PREFIX + source.endpoint
        return Model(id=label, endpoint=pinned_endpoint(member.team, label, field)), []
    if source.id:
        return pinned_model(member.team, source.id, source.revision, f"{field}.id", whole=field == "base"), []
    if source.folder:
        item = Input(name=name, folder=source.folder, origin=f"folder {source.folder}")
        return Model(id=source.folder, folder=source.folder), [item]
    label, files = _of_run(member, source, field) if source.run else _uploaded(member, source, field)
    try:
        kind = kind_of(files)
    except NotACheckpoint as error:
        raise Refused(f"The {field}, {label}, {error}.", field) from None
    if field == "base" and kind == "adapter":
        raise Refused(f"The base, {label}, is an adapter. Give the model that it was trained on.", field)
    loaded = [file.model_copy(update={"path": path}) for path, file in sorted(files.items()) if is_loaded(path)]
    model = Model(id=label[:200], files={file.path: file.sha256 for file in loaded})
    return model, [Input(name=name, files=loaded, origin=label)]


def _uploaded(member: Membership, source: WeightsSource, field: str) -> tuple[str, dict[str, StoredFile]]:
    uploads = list(member.team.uploads.filter(pk__in=source.uploads))
    if unknown := set(source.uploads) - {upload.pk for upload in uploads}:
        raise Refused(f"The team has no upload {min(unknown)}.", f"{field}.uploads")
    files = {basename(upload.path): upload.as_stored_file() for upload in uploads}
    if len(files) < len(uploads):
        raise Refused("Two of the files have the same name.", f"{field}.uploads")
    return f"upload {source.path}" if source.path else "an upload", files


def _of_run(member: Membership, source: WeightsSource, field: str) -> tuple[str, dict[str, StoredFile]]:
    run = ended_run(member, source.run, f"{field}.run")
    folder = _only_checkpoint(run, field) if source.path is None else source.path
    outputs = outputs_in(run, folder)
    if not outputs:
        raise Refused(f"{run.name} has no outputs in {folder!r}. {_choices(run)}", f"{field}.path")
    label = f"run:{str(run.id)[:8]}/{folder}".rstrip("/.")
    return label, {name: output.as_stored_file() for name, output in outputs.items()}


def _only_checkpoint(run: Run, field: str) -> str:
    found = checkpoints_of(run)
    top = [each.path for each in found if each.path.count("/") == found[0].path.count("/")]
    if len(top) != 1:
        raise Refused(f"Say which of the outputs of {run.name} to use. {_choices(run)}", f"{field}.path")
    return top[0]


def _choices(run: Run) -> str:
    paths = [each.path or "." for each in checkpoints_of(run)]
    return f"Its checkpoints are {some_of(paths)}." if paths else "It has no checkpoint in safetensors."


def _scoring_recipe(team: Team, name: str) -> tuple[Recipe, ChosenTasks | None]:
    """The recipe for an `environment`. Unless it names a recipe, also its tasks, whose prompt must fit the model."""
    if recipe := recipe_of(team, name):
        return recipe, None
    if task_set := find_task_set(team, name):
        return _of_task_set(task_set), ChosenTasks(task_set.adapter, task_set.name, task_set)
    entry = find_entry(name)
    if entry is None:
        raise Refused(f"There is no recipe, task set or catalog entry {name!r}.", FIELD)
    if recipe := next((recipe for recipe in portable_recipes() if entry_of(recipe) is entry), None):
        return recipe, ChosenTasks(recipe.environment.adapter, recipe.environment.name)
    adapter, family = adapter_of(entry), entry.family
    if not (adapter and family and adapter.replies == "answer"):
        raise Refused(f"{entry.name} has no recipe here. Build one for it, and name that.", FIELD)
    if problem := adapter.problem(family, {}):
        raise Refused(problem, FIELD)
    source = TaskSource(adapter=adapter.name, name=family, label=f"{entry.project.name}: {family}")
    return _bare(source, GraderSpec(kind="environment")), ChosenTasks(source.adapter, family)


def _of_task_set(task_set: TaskSet) -> Recipe:
    if grader := suggested_grader(task_set):
        return _bare(TaskSource(**source_of(task_set)), grader)
    raise Refused(f"{task_set.name} has no answers to grade by. Build a recipe for it, and name that.", FIELD)


def _bare(source: TaskSource, grader: GraderSpec) -> Recipe:
    """On the quickstart, whose trainer an evaluation never reads."""
    tasks = min(source.held_out_tasks or DEFAULT_TASKS, DEFAULT_TASKS)
    own = {
        "id": "evaluation",
        "title": source.label,
        "summary": "Scores a checkpoint against its base model.",
        "environment": source,
        "grader": grader,
        "runtime": ANYWHERE,
        "defaults": Size(tasks=tasks, steps=1),
        "qualification": Size(tasks=CHECKED_TASKS, steps=1),
    }
    return quickstart().model_copy(update=own)
