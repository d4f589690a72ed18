"""The catalog as one member sees it. A status is worked out from adapters, graders, workers and qualifications."""

from dataclasses import dataclass
from enum import StrEnum

from django.http import Http404

from environments.adapters.registry import ADAPTERS
from environments.catalog import Entry, all_entries, find_entry
from recipes.definition import Recipe
from recipes.models import SavedEnvironment
from recipes.queries.availability import Availability, availability_of
from recipes.queries.recipes import recipes_of
from recipes.runtime import TRAINING_LABEL
from runs.queries.workers import online_workers
from teams.models import Membership


class Standing(StrEnum):
    RECIPE = "recipe"
    RUNNABLE = "runnable"
    REFERENCE = "reference"


STANDING_LABELS = {
    Standing.RECIPE: "Recipe available",
    Standing.RUNNABLE: "Runnable here",
    Standing.REFERENCE: "Research reference",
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
    def status(self) -> Standing:
        if self.available_recipe:
            return Standing.RECIPE
        return Standing.REFERENCE if self.missing else Standing.RUNNABLE

    @property
    def status_label(self) -> str:
        return STANDING_LABELS[self.status]


def listings(member: Membership) -> list[Listing]:
    saved = SavedEnvironment.objects.filter(user=member.user, team=member.team).values_list("environment", flat=True)
    # A worker has this label only if it has every library that an adapter imports.
    installed = any(TRAINING_LABEL in worker.labels for worker in online_workers())
    recipes = [(entry_of(recipe), recipe, availability_of(recipe)) for recipe in recipes_of(member.team)]
    rows = []
    for entry in all_entries():
        own = [(recipe, availability) for used, recipe, availability in recipes if used is entry]
        rows.append(Listing(entry, _missing(entry, installed), own, entry.id in saved))
    return rows


def get_listing(member: Membership, entry_id: str) -> Listing:
    for listing in listings(member):
        if listing.entry.id == entry_id:
            return listing
    raise Http404


def entry_of(recipe: Recipe) -> Entry | None:
    source = recipe.environment
    project = source.adapter.replace("_", "-")
    # A server's environments are not listed one by one.
    return find_entry(f"{project}.{source.name}") or ("url" in source.settings and find_entry(project)) or None


def _missing(entry: Entry, installed: bool) -> list[str]:
    missing = [*entry.project.missing, *entry.missing]
    if entry.project.id.replace("-", "_") not in ADAPTERS:
        return missing or [f"An adapter for {entry.project.name}."]
    if not (missing or entry.graders):
        missing.append("A grader for this kind of answer. None of Heldout's own can read it.")
    if not installed:
        missing.append(f"An online worker that has {entry.project.name}, which comes with the train extra.")
    return missing
