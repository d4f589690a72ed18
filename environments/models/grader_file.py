import uuid

from django.db import models

from runs.models.files import Stored
from teams.models import Team


class GraderFile(Stored):
    """Uploaded Python reward functions. It never changes, and a recipe names it by its hash."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    team = models.ForeignKey(Team, models.PROTECT, related_name="grader_files")
    name = models.CharField(max_length=200)
    # The names of its reward functions.
    functions = models.JSONField()
    created_by = models.CharField(max_length=150)
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["team", "sha256"], name="one_grader_file_per_content")]
