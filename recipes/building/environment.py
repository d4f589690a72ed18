"""Turns a team's choice of tasks into a recipe's environment. No environment's library runs here."""

from dataclasses import dataclass, replace
from typing import Any

from environments.adapters.base import Adapter
from environments.adapters.hosts import AddressRefused, check_settings
from environments.adapters.registry import adapter_class, adapter_named, adapter_names, source_problem
from environments.catalog import Entry, adapter_of, find_entry
from environments.episodes import EnvironmentFailure
from environments.models import Package, TaskSet
from environments.packages.archive import PACKAGE_SETTING, package_in
from environments.packages.queries import find_package, how_to_install, listed_environment, package_for
from environments.queries import find_task_set, source_of
from recipes.building.choices import EnvironmentChoice
from recipes.definition import Recipe, TaskSource, all_recipes, portable_recipes
from teams.models import Team
from teams.refusals import Refused, refuse_all
from teams.validation import validated


@dataclass(frozen=True)
class ChosenTasks:
    adapter: str
    name: str
    task_set: TaskSet | None = None
    package: Package | None = None

    @property
    def declared(self) -> Adapter:
        return adapter_named(self.adapter)

    @property
    def entry(self) -> Entry | None:
        return find_entry(f"{self.declared.project}.{self.name}")

    @property
    def shipped(self) -> Recipe | None:
        """The shipped recipe that comes closest, from which defaults are taken."""
        alike = [recipe for recipe in portable_recipes() if recipe.environment.adapter == self.adapter]
        if media := self.declared.media(self.name, {}):
            # A page that is seen needs another model than one that is read.
            alike = [recipe for recipe in alike if recipe.environment.media == media]
        same = [recipe for recipe in alike if recipe.environment.name == self.name and not self.task_set]
        return next(iter([*same, *alike] if self.declared.shares_defaults else same), None)

    @property
    def settings(self) -> dict[str, Any]:
        """The default settings. A server's address is never guessed."""
        shipped = self.shipped
        if shipped is None or shipped.environment.name != self.name or self.declared.protocol:
            return {}
        return shipped.environment.settings

    @property
    def media(self) -> list[str]:
        """With the default settings."""
        return self.task_set.media if self.task_set else self.declared.media(self.name, self.settings)

    @property
    def pin(self) -> dict[str, str]:
        """The setting that names its package."""
        return {PACKAGE_SETTING: self.package.sha256} if self.package else {}

    @property
    def levels(self) -> dict[str, dict[str, Any]]:
        return {} if self.task_set else self.declared.levels(self.name)


def chosen_tasks(team: Team, choice: EnvironmentChoice) -> ChosenTasks:
    tasks = _named_tasks(team, choice)
    return replace(tasks, package=_package(team, tasks, choice))


def _package(team: Team, tasks: ChosenTasks, choice: EnvironmentChoice) -> Package | None:
    settings, library = choice.settings or {}, tasks.declared.package
    if named := choice.package or (settings.get(PACKAGE_SETTING) if library else package_in(settings)):
        package = find_package(team, str(named))
        if package is None:
            raise Refused(f"The team has no package {named!r}. Install it first.", "environment.package")
        if tasks.adapter not in package.environments:
            served = ", ".join(package.environments)
            raise Refused(f"{package.name} is for {served}, and not for {tasks.adapter}.", "environment.package")
        return package
    if not library and tasks.adapter in adapter_names():
        return None
    package = package_for(team, tasks.adapter, tasks.name)
    if library and package is None:
        sentence = f"The team has no package with {library}. Make one with {how_to_install(tasks.declared)}."
        raise Refused(sentence, "environment.package")
    return package


def _named_tasks(team: Team, choice: EnvironmentChoice) -> ChosenTasks:
    if choice.task_set:
        task_set = find_task_set(team, choice.task_set)
        if task_set is None:
            raise Refused(f"The team has no task set {choice.task_set!r}. Upload it first.", "environment.task_set")
        return ChosenTasks(task_set.adapter, task_set.name, task_set)
    adapter, name = choice.adapter, choice.name
    if choice.catalog:
        entry = find_entry(choice.catalog)
        if entry is None and (listed := listed_environment(team, choice.catalog)):
            return ChosenTasks(*listed)
        if entry is None:
            raise Refused(f"The catalog has no environment {choice.catalog!r}.", "environment.catalog")
        if (declared := adapter_of(entry)) is None:
            raise Refused(
                f"Heldout has no adapter for {entry.name}. Run it as a custom command.", "environment.catalog"
            )
        adapter, name = declared.name, entry.family or name
    if adapter == "task_set":
        raise Refused("A task set is chosen by its own name, with no adapter.", "environment.adapter")
    return ChosenTasks(str(adapter), name or adapter_named(str(adapter)).default_name)


def task_source(tasks: ChosenTasks, choice: EnvironmentChoice) -> TaskSource:
    source = _source(tasks, choice)
    media = {*source.media, *(choice.media or ()), *tasks.declared.media(source.name, source.settings)}
    return source.model_copy(update={"media": sorted(media), "settings": source.settings | tasks.pin})


def _source(tasks: ChosenTasks, choice: EnvironmentChoice) -> TaskSource:
    if tasks.task_set:
        return TaskSource(**source_of(tasks.task_set))
    if not tasks.name and (tasks.package or tasks.adapter in adapter_names()):
        raise Refused(f"Name the environment that {tasks.adapter} is to open.", "environment.name")
    settings = _settings(tasks, choice)
    if tasks.package:
        settings = {name: value for name, value in settings.items() if name != PACKAGE_SETTING}
    _check(tasks, settings)
    for source in (recipe.environment for recipe in all_recipes()):
        # Its tasks have been counted.
        if (source.adapter, source.name, source.settings) == (tasks.adapter, tasks.name, settings):
            return source
    if own := tasks.declared.source(tasks.name, settings):
        return TaskSource(**own)
    entry = tasks.entry
    label = f"{entry.project.name if entry else tasks.declared.protocol or tasks.adapter}: {tasks.name}"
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
    if problem := source_problem(tasks.adapter, tasks.name, settings | tasks.pin):
        raise Refused(problem, "environment.settings")
    try:
        check_settings(settings)
        if tasks.declared.protocol:
            adapter_class(tasks.adapter).declare(tasks.name, settings)
        if tasks.declared.settings_model:
            validated(tasks.declared.settings_model, settings)
    except AddressRefused as refusal:
        raise Refused(str(refusal), "environment.settings.url") from None
    except EnvironmentFailure as failure:
        raise Refused(str(failure), "environment.settings") from None
    except Refused as refusal:
        refuse_all([Refused(problem.message, "environment.settings") for problem in refusal.problems])
