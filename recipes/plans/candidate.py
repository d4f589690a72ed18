"""Plans the evaluation of a checkpoint against its base. It trains nothing, so it waits for no qualification."""

from environments.queries.task_sets import input_of
from recipes.building.defaults import prompt_for
from recipes.building.environment import ChosenTasks
from recipes.building.prompt import for_another_model
from recipes.candidate import CANDIDATE_INPUT
from recipes.compile import JobRequest, Settings
from recipes.definition import Model, Prompt, Recipe
from recipes.model_facts import ModelFacts, facts_of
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
    facts = facts_of(base, member.team.id, [file for item in inputs for file in item.files])
    recipe = _for_evaluation(named, base, _prompt(named, tasks, facts, launch.settings))
    if tasks and tasks.task_set:
        inputs = [input_of(tasks.task_set), *inputs]
    candidate, files = pinned_weights(member, launch.candidate, CANDIDATE_INPUT, "candidate")
    settings = Settings(tasks=launch.settings.tasks or recipe.defaults.tasks, steps=1, traces=launch.settings.traces)
    job = JobRequest(recipe=recipe, mode="evaluate", settings=settings, candidate=candidate)
    run = described_run(RunKind.MANAGED, launch, f"{candidate.id} against its base")
    run.spending_limit, run.time_limit = spending_limit_of(member, launch), launch.time_limit
    availability = availability_of(recipe)
    # Without the recipe's qualification, whose speeds may be another model's.
    managed = manage(run, job, Availability(workers=availability.workers), [*inputs, *files])
    run.config |= {"candidate": candidate.id, "max_new_tokens": recipe.prompt.max_new_tokens}
    notes = [WARNINGS["training_data_unchecked"]]
    return Plan(
        runs=[run], managed=[managed], problems=_problems(job, availability), notes=notes, compared_tasks=settings.tasks
    )


def _prompt(recipe: Recipe, tasks: ChosenTasks | None, base: ModelFacts, settings: EvaluationSettings) -> Prompt:
    given = settings.model_dump(include={"system", "max_new_tokens"}, exclude_none=True)
    if tasks:
        return prompt_for(tasks, recipe.environment, recipe.grader, base, given)
    prompt = recipe.prompt if base.name == recipe.model.id else for_another_model(recipe.prompt, base)
    return prompt.with_limit(settings.max_new_tokens).model_copy(update=given)


def _for_evaluation(recipe: Recipe, base: Model, prompt: Prompt) -> Recipe:
    """The baseline is the bare model, whatever the recipe's own training would start from."""
    model = base.model_copy(update={"adapter": None})
    inputs = {name: digest for name, digest in recipe.inputs.items() if name not in ("adapter", WARM_START_FOLDER)}
    return recipe.model_copy(update={"model": model, "prompt": prompt, "warm_start": None, "inputs": inputs})


def _problems(job: JobRequest, availability: Availability) -> list[Refused]:
    problems = size_problems(job)
    if not availability.workers:
        problems.append(Conflict(f"This evaluation cannot run. {availability.reason}", "environment"))
    return problems
