"""The catalog as one member sees it. An entry's status follows from adapters, graders, workers and qualifications."""

from dataclasses import dataclass
from enum import StrEnum

from django.http import Http404

from environments.adapters.registry import BUILT_IN, adapter_named
from environments.catalog import Entry, adapter_of, all_entries, family_of, find_entry
from environments.check.findings import NAMES, Family, Finding
from environments.graders.spec import GraderSpec
from environments.packages.queries import adapters_served, how_to_install
from recipes.compile import QualificationCheck
from recipes.definition import Recipe, TaskSource
from recipes.models import SavedEnvironment
from recipes.queries.availability import Availability, availability_of, sandbox_obstacle
from recipes.queries.recipes import recipes_of
from recipes.runtime import TRAINING_LABEL, unmet_need
from runs.models import Worker
from runs.queries.workers import online_workers
from teams.models import Membership

ENVIRONMENT_GRADER = GraderSpec(kind="environment")

_KEYS = {name: key for key, name in NAMES.items()}


class CatalogStatus(StrEnum):
    RECIPE = "recipe"
    RUNNABLE = "runnable"
    UNTRIED = "untried"
    REFERENCE = "reference"


CATALOG_STATUS_LABELS = {
    CatalogStatus.RECIPE: "Recipe available",
    CatalogStatus.RUNNABLE: "Runnable here",
    CatalogStatus.UNTRIED: "Not yet run",
    CatalogStatus.REFERENCE: "Research reference",
}


@dataclass(frozen=True)
class Listing:
    entry: Entry
    # What this console lacks to run the environment itself.
    missing: list[str]
    recipes: list[tuple[Recipe, Availability]]
    saved: bool

    @property
    def available_recipe(self) -> Recipe | None:
        return next((recipe for recipe, availability in self.recipes if availability.available), None)

    @property
    def status(self) -> CatalogStatus:
        if self.available_recipe:
            return CatalogStatus.RECIPE
        if self.missing:
            return CatalogStatus.REFERENCE
        return CatalogStatus.RUNNABLE if self.entry.has_run else CatalogStatus.UNTRIED

    @property
    def family(self) -> Family | None:
        return family_of(self.entry)

    @property
    def unsound(self) -> str | None:
        """Why the environment check keeps it out."""
        return self.family.unsound if self.family else None

    @property
    def has_adapter(self) -> bool:
        return adapter_of(self.entry) is not None

    @property
    def playable(self) -> bool:
        """An entry for a whole project names no tasks. A server is played through a recipe, which has its address."""
        return not self.missing and bool(self.entry.family)

    @property
    def members(self) -> list[Entry]:
        """If the entry is a whole project, the entries of its environments."""
        members = (entry for entry in all_entries() if entry.id.startswith(f"{self.entry.id}."))
        return sorted(members, key=lambda entry: entry.name.lower())

    @property
    def status_label(self) -> str:
        return CATALOG_STATUS_LABELS[self.status]


def listings(member: Membership) -> list[Listing]:
    saved = SavedEnvironment.objects.filter(user=member.user, team=member.team).values_list("environment", flat=True)
    online = list(online_workers())
    workers = [worker for worker in online if TRAINING_LABEL in worker.labels]
    entries = [(entry_of(recipe), recipe) for recipe in recipes_of(member.team)]
    recipes = [(entry, recipe, availability_of(recipe, online)) for entry, recipe in entries if entry]
    rows, served = [], adapters_served(member.team)
    for entry in all_entries():
        own = [(recipe, availability) for used, recipe, availability in recipes if used is entry]
        rows.append(Listing(entry, _missing(entry, workers, served), own, entry.id in saved))
    return rows


def get_listing(member: Membership, entry_id: str) -> Listing:
    for listing in listings(member):
        if listing.entry.id == entry_id:
            return listing
    raise Http404


def entry_of(recipe: Recipe) -> Entry | None:
    source = recipe.environment
    project = adapter_named(source.adapter).project
    # A server's environments, Harbor's suites and MiniWoB's pages are not all listed one by one.
    unlisted = "url" in source.settings or source.adapter in BUILT_IN
    return find_entry(f"{project}.{source.name}") or (find_entry(project) if unlisted else None)


def _missing(entry: Entry, workers: list[Worker], served: set[str]) -> list[str]:
    missing, adapter, family = [*entry.project.missing, *entry.missing], adapter_of(entry), family_of(entry)
    if adapter is None:
        return missing or [f"An adapter for {entry.project.name}."]
    if adapter.package and adapter.name not in served:
        missing.append(f"A package with {adapter.package}. Run {how_to_install(adapter)} to make one.")
    if family and family.unsound:
        missing.append("Tasks and a scorer that pass the environment check.")
    source = TaskSource(adapter=adapter.name, name=entry.family, label=entry.name)
    unmet = [unmet_need(source, ENVIRONMENT_GRADER, worker.labels, worker.folders) for worker in workers]
    if not workers:
        missing.append(f"An online worker that has {entry.project.name} and the train extra.")
    elif all(unmet):
        missing.append(str(unmet[0]))
    if entry.needs_docker and (obstacle := sandbox_obstacle("docker", workers)):
        missing.append(obstacle)
    return missing


@dataclass(frozen=True)
class EnvironmentCheck:
    # The recipe whose qualification made the check. None for the one that ships with Heldout, at default settings.
    recipe: str | None
    findings: list[Finding]


def checks_of(listing: Listing) -> list[EnvironmentCheck]:
    """What the environment check found. Only a qualification has a model, so only it can test learnability."""
    shipped = listing.family and listing.family.check
    checks = [EnvironmentCheck(None, shipped.findings)] if shipped else []
    for recipe, availability in listing.recipes:
        stored = availability.qualification.checks if availability.qualification else []
        if findings := [_finding(QualificationCheck(**check)) for check in stored if check["name"] in _KEYS]:
            checks.append(EnvironmentCheck(recipe.id, findings))
    return checks


def _finding(check: QualificationCheck) -> Finding:
    result = "passed" if check.passed else "failed" if check.blocks else "warning"
    return Finding(key=_KEYS[check.name], name=check.name, result=result, detail=check.detail)
