from django.conf import settings
from django.db import models

from environments.models import GraderFile, TaskSet
from recipes.definition import Recipe
from teams.models import Team


class TeamRecipe(models.Model):
    """One version of a recipe that a team built. It never changes, so its runs can always be resumed and repeated."""

    team = models.ForeignKey(Team, models.PROTECT, related_name="recipes", db_index=False)
    name = models.CharField(max_length=100)
    version = models.PositiveIntegerField()
    definition = models.JSONField()
    # The `Input` of each name in the recipe's `inputs`.
    inputs = models.JSONField(default=list)
    # Keeps the set from being deleted.
    task_set = models.ForeignKey(TaskSet, models.PROTECT, null=True, related_name="+")
    created_by = models.ForeignKey(settings.AUTH_USER_MODEL, models.SET_NULL, null=True, related_name="+")
    created_at = models.DateTimeField(auto_now_add=True)
    # Left out of lists.
    archived = models.BooleanField(default=False)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["team", "name", "version"], name="one_recipe_per_version")]

    @property
    def recipe(self) -> Recipe:
        return Recipe.model_validate(self.definition)


class GraderUse(models.Model):
    """Keeps an uploaded grader from being deleted while a recipe runs it."""

    recipe = models.ForeignKey(TeamRecipe, models.CASCADE, related_name="+")
    file = models.ForeignKey(GraderFile, models.PROTECT, related_name="+")
