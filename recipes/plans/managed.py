"""Plans a launch from a recipe: the run, its controls, and a qualification where one is due."""

from collections.abc import Iterator, Sequence
from decimal import ROUND_DOWN, ROUND_UP, Decimal
from math import ceil
from uuid import UUID, uuid4

from environments.hub import TOKEN_SECRET
from recipes.compile import (
    MAX_SEED,
    JobRequest,
    Settings,
    compile_job,
    default_mode,
    largest_task_count,
    planned_attempts,
)
from recipes.definition import Recipe
from recipes.models import Arm, ManagedRun
from recipes.plans.plan import Plan, described_run, estimate_of, phase_seconds, speeds_of, spending_limit_of
from recipes.queries.availability import Availability, availability_on, harness_blockers
from recipes.queries.endpoints import judge_endpoints, teacher_endpoints
from recipes.queries.recipes import inputs_of, recipe_of, recipes_of
from recipes.queries.trained import why_not_continued
from recipes.requests import RecipeLaunch
from recipes.runtime import TRAINING_LABEL
from runs.models import Run
from runs.protocol.endpoints import endpoint_name
from runs.protocol.manifest import ValidationPlan
from runs.protocol.spec import PRECISION, Input, cost_of, money_text
from runs.protocol.vocabulary import RunKind
from teams.models import Membership, Team
from teams.refusals import Conflict, Refused

# A qualification gets an hour for every this many tokens that a reply may have.
TOKENS_PER_QUALIFICATION_HOUR = 512
MAX_QUALIFICATION_HOURS = 4
CENT = Decimal("0.01")
# What a qualification may spend on the tokens of a judge or a teacher, unless it is given a limit.
TOKEN_DOLLARS = 2
LISTED_RECIPES = 20
ONE_NODE = "Only training is spread over nodes, so an evaluation takes one."
# Each is kept as an output, for a run that resumes this one.
MAX_VALIDATIONS = 2000


def plan_recipe(member: Membership, launch: RecipeLaunch) -> Plan:
    asked = asked_job(member.team, launch)
    availability = availability_on(asked.recipe, launch.cluster, launch.nodes)
    jobs = _with_controls(asked, launch)
    plan = Plan(problems=launch_problems(launch, asked, availability))
    plan.compared = asked if asked.trains else None
    _add_runs(plan, launch, jobs, availability, spending_limit_of(member, launch))
    plan.estimate = estimate_of(jobs, availability)
    if (share := plan.runs[0].spending_limit) and len(jobs) > 1:
        plan.notes.append(f"This starts {len(jobs)} runs, each with ${money_text(share)} of the spending limit.")
    if (gpus := asked.recipe.runtime.gpus) > 1 and availability.workers and not availability.gpus_for(asked.recipe):
        plan.notes.append(f"It gets no GPUs here, and runs as {gpus} processes that share a worker's CPU.")
    note_estimate(plan)
    if availability.launchable and not availability.available:
        wait_for_qualification(plan, asked.recipe, availability)
    return plan


def plan_qualification(recipe: Recipe, availability: Availability, spending_limit: Decimal | None) -> ManagedRun:
    tasks, steps = recipe.qualification.tasks, recipe.qualification.steps
    # Once, so that it is the last step's weights whose change is checked.
    validation = recipe.validation and ValidationPlan(every=steps, tasks=min(tasks, recipe.validation.tasks))
    size = Settings(tasks=tasks, steps=steps, validation=validation)
    job = JobRequest(recipe=recipe, mode=default_mode(recipe), settings=size, qualification=True)
    price = availability.price_for(recipe)
    seconds = 3600 * min(ceil(recipe.longest_reply / TOKENS_PER_QUALIFICATION_HOUR), MAX_QUALIFICATION_HOURS)
    enough = max(cost_of(seconds, price).quantize(CENT, ROUND_UP), CENT)
    enough += TOKEN_DOLLARS * any(endpoint_name(model) for grader in recipe.graders for model in grader.judge_models)
    enough += TOKEN_DOLLARS * any(table.served for table in recipe.teachers.values())
    run = Run(kind=RunKind.MANAGED, name=f"Qualify {recipe.id}", request={"recipe": recipe.id})
    run.spending_limit, run.time_limit = spending_limit or enough, seconds
    return managed_run(run, job, availability)


def recipe_named(team: Team, name: str) -> Recipe:
    if recipe := recipe_of(team, name):
        return recipe
    known = [recipe.id for recipe in recipes_of(team)]
    listed = ", ".join(known[:LISTED_RECIPES]) + (" and others" if len(known) > LISTED_RECIPES else "")
    raise Refused(f"There is no recipe {name!r}. The recipes are {listed}.", "recipe")


def asked_job(team: Team, launch: RecipeLaunch) -> JobRequest:
    """With the first value of each override."""
    recipe, given = recipe_named(team, launch.recipe), launch.settings
    chosen = given.model_dump(exclude_none=True, exclude={"overrides", "validation_tasks"})
    overrides = {name: values[0] for name, values in given.values.items()}
    settings = Settings(**recipe.defaults.model_dump() | chosen, overrides=overrides)
    return JobRequest(recipe=recipe, mode=launch.mode, settings=settings)


def _with_controls(job: JobRequest, launch: RecipeLaunch) -> list[JobRequest]:
    arms = [{"seed": (job.settings.seed + offset) % (MAX_SEED + 1)} for offset in range(launch.controls.seeds)]
    if launch.controls.random_rewards:
        arms.append({"random_rewards": True})
    return [job.with_settings(**arm) for arm in arms]


def launch_problems(launch: RecipeLaunch, job: JobRequest, availability: Availability) -> list[Refused]:
    problems, recipe = [*size_problems(job), *_continuation_problems(launch, job.recipe)], job.recipe
    if job.trains and not recipe.trainable:
        problems.append(Refused(f"{recipe.id} is for evaluation only, so the mode must be evaluate.", "mode"))
    if not job.trains and launch.nodes > 1:
        problems.append(Refused(ONE_NODE, "nodes"))
    if not job.trains and launch.controls.any:
        problems.append(Refused("Controls vary the training, so they need the mode train_and_compare.", "controls"))
    if not job.trains and (launch.settings.values or launch.settings.sweeps):
        sentence = "Overrides and sweeps vary the training, so they need the mode train_and_compare."
        problems.append(Refused(sentence, "settings.overrides"))
    if recipe.distillation and launch.controls.random_rewards:
        sentence = "Distillation learns from no rewards, so random ones would control for nothing."
        problems.append(Refused(sentence, "controls.random_rewards"))
    if job.validation and job.settings.steps > MAX_VALIDATIONS * job.validation.every:
        sentence = f"A run validates at most {MAX_VALIDATIONS:,} times. Take fewer steps, or validate less often."
        problems.append(Refused(sentence, "settings.steps"))
    opened = ", ".join(recipe.trainer.open) or "none"
    for name in (name for name in job.settings.overrides if name not in recipe.trainer.open):
        sentence = f"{recipe.id} fixes {name}. Its open settings: {opened}."
        problems.append(Refused(sentence, f"settings.overrides.{name}"))
    problems += [Refused(sentence, "recipe") for sentence in harness_blockers(job.tuned_recipe)]
    if not availability.launchable:
        problems.append(Conflict(f"{recipe.id} is not available. {availability.reason}", "recipe"))
    return problems


def size_problems(job: JobRequest) -> list[Refused]:
    asked, most = job.settings.tasks, largest_task_count(job.recipe)
    sentence = f"{job.recipe.tasks_label} has {most:,} held-out tasks, fewer than {asked:,}."
    return [Refused(sentence, "settings.tasks")] if asked > most else []


def _continuation_problems(launch: RecipeLaunch, recipe: Recipe) -> Iterator[Refused]:
    values, adapter = launch.settings.values, recipe.model.adapter
    if not (values and adapter):
        return
    earlier = ManagedRun.objects.get(run=UUID(adapter.run)).job.tuned_recipe.trainer
    for sentence in {why_not_continued(earlier.method, str(method)) for method in values.get("method", ())} - {None}:
        yield Refused(str(sentence), "settings.overrides.method")
    if earlier.method != "full" and any(int(rank) < earlier.lora_rank for rank in values.get("lora_rank", ())):
        sentence = f"The adapter to continue has rank {earlier.lora_rank}, so the rank cannot be lower."
        yield Refused(sentence, "settings.overrides.lora_rank")


def _add_runs(
    plan: Plan, launch: RecipeLaunch, jobs: list[JobRequest], availability: Availability, limit: Decimal | None
) -> None:
    group = uuid4() if len(jobs) > 1 else None
    for job in jobs:
        run = described_run(RunKind.MANAGED, launch, job.recipe.id if job.trains else f"{job.recipe.id}, base model")
        run.spending_limit = limit and (limit / len(jobs)).quantize(PRECISION, ROUND_DOWN)
        run.time_limit = launch.time_limit
        managed = managed_run(run, job, availability)
        if group:
            managed.group = group
            arm = "random rewards" if job.settings.random_rewards else f"seed {job.settings.seed}"
            run.name = f"{run.name[:180]}, {arm}"
        plan.runs.append(run)
        plan.managed.append(managed)


def managed_run(
    run: Run, job: JobRequest, availability: Availability, extra_inputs: Sequence[Input] = ()
) -> ManagedRun:
    recipe, digest, speeds = job.recipe, availability.runtime_digest or "", speeds_of(availability)
    if speeds and availability.available and recipe.model.folder and not job.qualification:
        job = job.model_copy(update={"model_digest": speeds.model_digest})
    run.spec = pinned_spec(job, availability, extra_inputs)
    run.plan = planned_attempts(job)
    run.estimate = phase_seconds(job, availability)
    run.model_label, run.environment_label = recipe.model.id[:200], recipe.tasks_label[:200]
    run.config = job.settings.model_dump(include={"tasks", "steps", "seed"} if job.trains else {"tasks"})
    run.config.update(job.settings.overrides.items())
    run.config |= job.settings.model_dump(include={"max_new_tokens"})
    if job.trains:
        run.algorithm_label = ("SFT, then " if recipe.warm_start else "") + recipe.trainer.algorithm
        run.final_step = job.settings.steps
    return ManagedRun(
        run=run,
        recipe_id=recipe.id,
        recipe_digest=recipe.digest,
        runtime_digest=digest,
        mode=job.mode,
        is_qualification=job.qualification,
        arm=Arm.RANDOM_REWARDS if job.settings.random_rewards else Arm.REAL,
        seed=job.settings.seed,
    )


def pinned_spec(job: JobRequest, availability: Availability, extra_inputs: Sequence[Input] = ()) -> dict[str, object]:
    """The job's specification, tied to the runtime on which the recipe qualifies."""
    inputs = {item.name: item for item in (*inputs_of(job.recipe), *extra_inputs)}
    graders = job.recipe.graders
    gated = job.recipe.model.gated or (job.candidate and job.candidate.gated)
    gated = gated or any(part.gated for grader in graders for part in grader.judges)
    team, teachers = Team(pk=job.recipe.team), list(job.recipe.teachers.values()) if job.trains else []
    gated = gated or any(table.gated for table in teachers)
    endpoints = [*judge_endpoints(team, graders), *teacher_endpoints(team, teachers), *job.endpoints.values()]
    endpoints = list(dict.fromkeys(endpoints))
    spec = compile_job(job, list(inputs.values()), [TOKEN_SECRET] if gated else [])
    requires = spec.requires | {TRAINING_LABEL: availability.runtime_digest or ""}
    # Only updates are spread over nodes, and a sweep's winner takes over an adapter that is already trained.
    nodes = availability.nodes if job.trains and job.settings.sweep != "winner" else 1
    place = {"gpus": availability.gpus_for(job.recipe), "cluster": availability.cluster, "nodes": nodes}
    return spec.model_copy(update={"requires": requires, "endpoints": endpoints, **place}).model_dump(mode="json")


def note_estimate(plan: Plan) -> None:
    limit, job = sum(run.spending_limit or 0 for run in plan.runs), plan.managed[0].job
    if plan.estimate and not plan.estimate.finished_runs and job.tuned_recipe.prompt != job.recipe.prompt:
        own = job.recipe.prompt.max_new_tokens
        plan.notes.append(f"The estimate is for the recipe's own {own:,} tokens: no run with this limit has finished.")
    if plan.runs[0].specification.endpoints:
        plan.notes.append("An endpoint's tokens count against the spending limit, and are in no estimate.")
    if (warm := job.recipe.warm_start) and warm.teacher and plan.compared:
        most = f"{warm.examples * warm.teacher_attempts:,}"
        plan.notes.append(
            f"The teacher makes up to {most} attempts for each run that trains. Estimates fall short of that."
        )
    if limit and plan.estimate and plan.estimate.cost > limit:
        plan.notes.append("The estimate is above the spending limit, so expect a stop before there is a comparison.")


def wait_for_qualification(plan: Plan, recipe: Recipe, availability: Availability) -> None:
    waits_for = availability.qualifying
    if waits_for is None:
        managed = plan_qualification(recipe, availability, None)
        waits_for = managed.run
        # A sweep's first run trains nothing, so its share could be too small for a qualification.
        largest = max(run.spending_limit or Decimal(0) for run in plan.runs)
        waits_for.spending_limit = min(filter(None, (waits_for.spending_limit, largest)))
        cap = money_text(waits_for.spending_limit)
        plan.notes.append(f"The recipe qualifies again first, in a small run of its own that may cost up to ${cap}.")
        plan.runs.append(waits_for)
        plan.managed.append(managed)
    else:
        plan.notes.append("The run waits until the recipe's qualification has passed.")
    for run in plan.runs:
        run.waits_for_id = None if run is waits_for else waits_for.id
