from django.db import models

from recipes.compile import JobRequest
from recipes.models.sweep import Sweep
from runs.models import Run


class Arm(models.TextChoices):
    REAL = "real"
    RANDOM_REWARDS = "random_rewards"


class ManagedRun(models.Model):
    """What makes a run a recipe's run. Only a launch from a recipe creates one, so no command can claim it."""

    run = models.OneToOneField(Run, models.CASCADE, primary_key=True, related_name="managed")
    recipe_id = models.CharField(max_length=200, db_index=True)
    recipe_digest = models.CharField(max_length=64)
    runtime_digest = models.CharField(max_length=64)
    mode = models.CharField(max_length=20)
    is_qualification = models.BooleanField(default=False)
    # Shared by the runs of one launch with controls, and by those that resume them.
    group = models.UUIDField(null=True, db_index=True)
    arm = models.CharField(max_length=20, choices=Arm, default=Arm.REAL)
    seed = models.BigIntegerField()
    sweep = models.ForeignKey(Sweep, models.PROTECT, null=True, related_name="parts")

    @property
    def job(self) -> JobRequest:
        return JobRequest.model_validate(self.run.specification.job)
