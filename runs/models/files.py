"""Rows that name something in Django's default storage, by key."""

import uuid
from typing import Any

from django.db import models
from django.db.models.functions import Now

from runs.models.run import Run
from runs.protocol.spec import StoredFile
from teams.models import Team


class Stored(models.Model):
    path = models.TextField()
    key = models.TextField()
    size = models.BigIntegerField()
    sha256 = models.CharField(max_length=64)

    class Meta:
        abstract = True

    def as_stored_file(self) -> StoredFile:
        return StoredFile(path=self.path, key=self.key, size=self.size, sha256=self.sha256)


class OutputVersion(Stored):
    # Null for a file that was stored before outputs were searched. It is searched when that first matters.
    holds_secret = models.BooleanField(null=True)
    # The file's own time of change, on the job's clock.
    written_at = models.DateTimeField(db_default=Now())
    # The job had it open for writing.
    writing = models.BooleanField(db_default=False)
    # Whether it ends as its format says that it must. Null if the format does not tell.
    complete = models.BooleanField(null=True)

    class Meta:
        abstract = True

    def version_fields(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in OutputVersion._meta.fields}


class Output(OutputVersion):
    run = models.ForeignKey(Run, models.CASCADE, related_name="outputs", db_index=False)
    stored_at = models.DateTimeField(auto_now=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["run", "path"], name="one_output_per_path")]


class EarlierOutput(OutputVersion):
    """What a live run has overwritten or deleted. It comes back if the run ends in the middle of the next save."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="earlier_outputs", db_index=False)
    # Set while no output has its path.
    removed_at = models.DateTimeField(null=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["run", "path"], name="one_earlier_output_per_path")]
        indexes = [models.Index(fields=["run", "removed_at"], name="earlier_outputs_by_removal")]


class UnstoredFiles(models.Model):
    """Files that a job made and that are not among its outputs. Its worker keeps them while this row says so."""

    run = models.OneToOneField(Run, models.CASCADE, primary_key=True, related_name="unstored")
    count = models.BigIntegerField()
    size = models.BigIntegerField()
    # One {"path", "size", "reason"} for each of the largest.
    files = models.JSONField()
    kept_until = models.DateTimeField()
    # The patterns that someone has asked the worker to store.
    requested = models.JSONField(default=list)
    # Why the last request left files behind.
    problem = models.TextField(null=True)


class Upload(Stored):
    """A code archive or an input, sent before the launch that names it."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    team = models.ForeignKey(Team, models.PROTECT, related_name="uploads")
    created_at = models.DateTimeField(auto_now_add=True)


class LogChunk(models.Model):
    run = models.ForeignKey(Run, models.CASCADE, related_name="log_chunks", db_index=False)
    offset = models.BigIntegerField()
    size = models.BigIntegerField()
    key = models.TextField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["run", "offset"], name="one_chunk_per_offset")]
