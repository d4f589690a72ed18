import uuid

from django.db import models

from runs.models import Run
from teams.models import Team


class Sweep(models.Model):
    """One launch with several values: a baseline, an arm for each combination, and the winner's held-out run."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    team = models.ForeignKey(Team, models.PROTECT, related_name="sweeps")
    name = models.CharField(max_length=200)
    created_at = models.DateTimeField(auto_now_add=True)
    # Set once: when the winner is chosen, or when it is clear that there will be none.
    decided_at = models.DateTimeField(null=True)
    # The arm that won.
    chosen = models.ForeignKey(Run, models.PROTECT, null=True, related_name="+")
    # Why it won, or why none did.
    decision = models.TextField(null=True)
