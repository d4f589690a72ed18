from django.db import transaction

from recipes.building.build import Built, build
from recipes.building.choices import RecipeChoices
from recipes.definition import Recipe, find_recipe
from recipes.models import GraderUse, TeamRecipe
from recipes.queries.recipes import versions_of
from runs.actions.launch import lock_team
from teams.access import require_role
from teams.actions.audit import record
from teams.models import Membership, Role
from teams.refusals import Conflict, Refused
from teams.validation import validated

MAX_VERSIONS = 10_000
# The address of the builder's page.
RESERVED = "new"


def save_recipe(member: Membership, body: object) -> tuple[Recipe, bool]:
    """The recipe, and whether it is new. Saving what the newest version already holds makes no other."""
    require_role(member, Role.MEMBER)
    choices = validated(RecipeChoices, body)
    if choices.id == RESERVED or find_recipe(choices.id):
        raise Refused(f"Heldout itself uses the id {choices.id}. Choose another, such as my-{choices.id}.", "id")
    # Building may wait for the model hub, so it holds no lock.
    return _store(member, build(member, choices))


@transaction.atomic
def _store(member: Membership, built: Built) -> tuple[Recipe, bool]:
    team, name = lock_team(member), built.recipe.id
    versions = versions_of(team, name)
    newest = versions.first()
    versions.filter(archived=True).update(archived=False)
    if newest and built.recipe.model_copy(update={"id": newest.recipe.id}).in_full() == newest.recipe.in_full():
        return newest.recipe, False
    if TeamRecipe.objects.filter(team=team).count() >= MAX_VERSIONS:
        raise Conflict(f"A team keeps at most {MAX_VERSIONS:,} versions of recipes.")
    version = newest.version + 1 if newest else 1
    row = TeamRecipe.objects.create(
        team=team,
        name=name,
        version=version,
        definition=built.recipe.in_full() | {"id": f"{name}@{version}"},
        inputs=[item.model_dump(mode="json") for item in built.inputs],
        task_set=built.task_set,
        created_by=member.user,
    )
    GraderUse.objects.bulk_create(GraderUse(recipe=row, file=file) for file in built.grader_files)
    # As Postgres gives it back, which is how every later launch will read it.
    row.refresh_from_db()
    record(member, "recipe.save", row.recipe.id, digest=row.recipe.digest)
    return row.recipe, True
