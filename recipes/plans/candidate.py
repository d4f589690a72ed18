"""Plans the evaluation of a checkpoint against its base. It trains nothing, so it waits for no qualification."""

from recipes.candidate import CANDIDATE_INPUT
from recipes.compile import JobRequest, Settings
from recipes.definition import Model, Recipe
from recipes.plans.managed import manage, size_problems
from recipes.plans.plan import Plan, described_run, spending_limit_of
from recipes.plans.weights import pinned_weights
from recipes.queries.availability import Availability, availability_of
from recipes.queries.recipes import MODEL_INPUT
from recipes.queries.scoring import scoring_recipe
from recipes.requests import CandidateLaunch, EvaluationSettings
from recipes.warm_start import WARM_START_FOLDER
from runs.evidence.wording import WARNINGS
from runs.protocol.vocabulary import RunKind
from teams.models import Membership
from teams.refusals import Conflict, Refused


def plan_candidate(member: Membership, launch: CandidateLaunch) -> Plan:
    named, tasks = scoring_recipe(member.team, launch.environment)
    base, inputs = pinned_weights(member, launch.base, MODEL_INPUT, "base") if launch.base else (named.model, [])
    recipe = _for_evaluation(named, base, launch.settings)
    candidate, files = pinned_weights(member, launch.candidate, CANDIDATE_INPUT, "candidate")
    settings = Settings(tasks=launch.settings.tasks or recipe.defaults.tasks, steps=1, traces=launch.settings.traces)
    job = JobRequest(recipe=recipe, mode="evaluate", settings=settings, candidate=candidate)
    run = described_run(RunKind.MANAGED, launch, f"{candidate.id} against its base")
    run.spending_limit, run.time_limit = spending_limit_of(member, launch), launch.time_limit
    availability = availability_of(recipe)
    # Without the recipe's qualification, whose speeds may be another model's.
    managed = manage(run, job, Availability(workers=availability.workers), [*tasks, *inputs, *files])
    run.config["candidate"] = candidate.id
    notes = [WARNINGS["training_data_unchecked"]]
    return Plan(
        runs=[run], managed=[managed], problems=_problems(job, availability), notes=notes, compared_tasks=settings.tasks
    )


def _for_evaluation(recipe: Recipe, base: Model, settings: EvaluationSettings) -> Recipe:
    """The baseline is the bare model, whatever the recipe's own training would start from."""
    model = base.model_copy(update={"adapter": None})
    prompt = recipe.prompt.model_copy(
        update=settings.model_dump(include={"system", "max_new_tokens"}, exclude_none=True)
    )
    inputs = {name: digest for name, digest in recipe.inputs.items() if name not in ("adapter", WARM_START_FOLDER)}
    return recipe.model_copy(update={"model": model, "prompt": prompt, "warm_start": None, "inputs": inputs})


def _problems(job: JobRequest, availability: Availability) -> list[Refused]:
    problems = size_problems(job)
    if not availability.workers:
        problems.append(Conflict(f"This evaluation cannot run. {availability.reason}", "environment"))
    return problems
