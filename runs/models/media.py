"""Images and audio. A team has each file once, for as long as something uses it."""

from django.db import models

from runs.models.files import Stored
from runs.models.run import Run
from teams.models import Team


class Media(Stored):
    team = models.ForeignKey(Team, models.PROTECT, related_name="media", db_index=False)
    media_type = models.CharField(max_length=20)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["team", "sha256"], name="one_media_file_per_content")]


class MediaUse(models.Model):
    """By hash, because a trace may arrive before the file that it names."""

    team = models.ForeignKey(Team, models.PROTECT, related_name="+", db_index=False)
    sha256 = models.CharField(max_length=64)
    run = models.ForeignKey(Run, models.CASCADE, null=True, related_name="media_uses", db_index=False)
    # If no run uses it: the id of a task set or of an episode of "Try it", which are in the layers above.
    owner = models.UUIDField(null=True)

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["run", "sha256"], name="one_media_use_per_run"),
            models.UniqueConstraint(fields=["owner", "sha256"], name="one_media_use_per_owner"),
        ]
        indexes = [models.Index(fields=["team", "sha256"], name="media_uses_by_content")]


class MediaChunk(models.Model):
    """A piece of a file whose other pieces have yet to arrive."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="media_chunks", db_index=False)
    sha256 = models.CharField(max_length=64)
    offset = models.BigIntegerField()
    data = models.BinaryField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["run", "sha256", "offset"], name="one_media_chunk_per_offset")]


class MediaTally(models.Model):
    """How much a run has added to its team's media, which counts against its disk quota."""

    run = models.OneToOneField(Run, models.CASCADE, primary_key=True, related_name="media_tally")
    size = models.BigIntegerField(default=0)
