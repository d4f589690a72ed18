"""Turns a team's choice of tasks into a recipe's environment. No environment's library runs here."""

from dataclasses import dataclass
from typing import Any

from environments.adapters.hosts import AddressRefused, check_settings
from environments.adapters.reasoning_gym_families import families
from environments.adapters.registry import ADAPTERS, adapter_class, adapter_names
from environments.adapters.sources import source_problem
from environments.catalog import Entry, find_entry
from environments.episodes import EnvironmentFailure
from environments.harbor.suite import generator as suite
from environments.models import TaskSet
from environments.queries.task_sets import find_task_set, source_of
from recipes.building.choices import EnvironmentChoice
from recipes.definition import Recipe, TaskSource, all_recipes
from teams.models import Team
from teams.refusals import Refused, refuse_all
from teams.validation import validated

SERVERS = {"openenv": "OpenEnv", "open_reward_standard": "Open Reward Standard"}


@dataclass(frozen=True)
class ChosenTasks:
    adapter: str
    name: str
    task_set: TaskSet | None = None

    @property
    def entry(self) -> Entry | None:
        return find_entry(f"{self.adapter.replace('_', '-')}.{self.name}")

    @property
    def shipped(self) -> Recipe | None:
        """The shipped recipe that comes closest, from which defaults are taken."""
        alike = [recipe for recipe in all_recipes() if recipe.environment.adapter == self.adapter]
        same = [recipe for recipe in alike if recipe.environment.name == self.name and not self.task_set]
        # Reasoning Gym's families and a server's environments have too little in common.
        return next(iter(same if self.adapter in ("reasoning_gym", *SERVERS) else [*same, *alike]), None)

    @property
    def settings(self) -> dict[str, Any]:
        """Unless others are given. A server's address is never guessed."""
        shipped = self.shipped
        if shipped is None or shipped.environment.name != self.name or self.adapter in SERVERS:
            return {}
        return shipped.environment.settings

    @property
    def levels(self) -> dict[str, dict[str, Any]]:
        if self.adapter == "reasoning_gym" and self.name in families():
            return families()[self.name].levels
        is_suite = self.adapter == "harbor" and not self.task_set
        return {level: {"difficulty": level} for level in suite.LEVELS} if is_suite else {}


def adapter_of(entry: Entry) -> str | None:
    """None for an entry that is only a reference."""
    adapter = entry.project.id.replace("-", "_")
    return adapter if adapter in ADAPTERS else None


def chosen_tasks(team: Team, choice: EnvironmentChoice) -> ChosenTasks:
    if choice.task_set:
        task_set = find_task_set(team, choice.task_set)
        if task_set is None:
            raise Refused(f"The team has no task set {choice.task_set!r}. Upload it first.", "environment.task_set")
        return ChosenTasks(task_set.adapter, task_set.name, task_set)
    adapter, name = choice.adapter, choice.name
    if choice.catalog:
        entry = find_entry(choice.catalog)
        if entry is None:
            raise Refused(f"The catalog has no environment {choice.catalog!r}.", "environment.catalog")
        adapter, name = adapter_of(entry), entry.family or name
        if adapter is None:
            raise Refused(
                f"Heldout has no adapter for {entry.name}. Run it as a custom command.", "environment.catalog"
            )
    if adapter == "task_set":
        raise Refused("A task set is chosen by its own name, with no adapter.", "environment.adapter")
    return ChosenTasks(str(adapter), name or (suite.SUITE if adapter == "harbor" else ""))


def task_source(tasks: ChosenTasks, choice: EnvironmentChoice) -> TaskSource:
    if tasks.task_set:
        return TaskSource(**source_of(tasks.task_set))
    if not tasks.name and tasks.adapter in adapter_names():
        raise Refused(f"Name the environment that {tasks.adapter} is to open.", "environment.name")
    settings = _settings(tasks, choice)
    _check(tasks, settings)
    for source in (recipe.environment for recipe in all_recipes()):
        # Its tasks have been counted.
        if (source.adapter, source.name, source.settings) == (tasks.adapter, tasks.name, settings):
            return source
    if tasks.adapter == "harbor":
        return TaskSource(**suite.source(settings))
    entry = tasks.entry
    label = f"{entry.project.name if entry else SERVERS.get(tasks.adapter, tasks.adapter)}: {tasks.name}"
    only = bool(entry and entry.evaluation_only)
    return TaskSource(adapter=tasks.adapter, name=tasks.name, label=label, settings=settings, evaluation_only=only)


def _settings(tasks: ChosenTasks, choice: EnvironmentChoice) -> dict[str, Any]:
    if choice.level is None:
        return tasks.settings if choice.settings is None else choice.settings
    if choice.level not in tasks.levels:
        known = ", ".join(tasks.levels) or "none"
        raise Refused(f"{tasks.name} has no level {choice.level!r}. Its levels: {known}.", "environment.level")
    return tasks.levels[choice.level] | (choice.settings or {})


def _check(tasks: ChosenTasks, settings: dict[str, Any]) -> None:
    """What only the environment's library can judge is left to the qualification."""
    if problem := source_problem(tasks.adapter, tasks.name, settings):
        raise Refused(problem, "environment.settings")
    try:
        check_settings(settings)
        if tasks.adapter in SERVERS:
            adapter_class(tasks.adapter).declare(tasks.name, settings)
        elif tasks.adapter == "harbor":
            validated(suite.SuiteSettings, settings)
    except AddressRefused as refusal:
        raise Refused(str(refusal), "environment.settings.url") from None
    except EnvironmentFailure as failure:
        raise Refused(str(failure), "environment.settings") from None
    except Refused as refusal:
        refuse_all([Refused(problem.message, "environment.settings") for problem in refusal.problems])
