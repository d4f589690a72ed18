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


class Package(Stored):
    """The lock of a Python environment, with the team's code. It never changes, and a recipe names it by its hash."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    team = models.ForeignKey(Team, models.PROTECT, related_name="packages")
    name = models.CharField(max_length=200)
    # The requirements and the source that it was made from.
    origin = models.TextField()
    # These three are as `PackageContents` has them.
    python = models.CharField(max_length=10)
    distributions = models.JSONField()
    environments = models.JSONField()
    created_by = models.CharField(max_length=150)
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["team", "sha256"], name="one_package_per_content")]


class TaskSet(Stored):
    """A team's own tasks, as one file that never changes. A recipe names it by its hash."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    team = models.ForeignKey(Team, models.PROTECT, related_name="task_sets")
    name = models.CharField(max_length=200)
    # The adapter that reads the file.
    adapter = models.CharField(max_length=50, default="task_set")
    # The names of the files, or of the dataset, that it was made from.
    origin = models.TextField()
    tasks = models.PositiveIntegerField()
    # How many tasks each split has.
    splits = models.JSONField()
    evaluation_only = models.BooleanField(default=False)
    # What the import found.
    report = models.JSONField(default=dict)
    created_by = models.CharField(max_length=150)
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["team", "sha256"], name="one_task_set_per_content")]

    @property
    def media(self) -> list[str]:
        """Which of `image` and `audio` its tasks have."""
        return sorted(self.report.get("media", ()))

    @property
    def label(self) -> str:
        """Tells it from others of the same name."""
        return f"{self.name} ({self.tasks:,} tasks, {self.created_at:%d %b %Y}, {self.sha256[:12]})"
