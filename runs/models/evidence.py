"""A run's sealed evidence, and the records on which later verdicts depend."""

from typing import Any

from django.db import models
from django.db.models.fields.json import KT

from runs.models.run import Run


class Evidence(models.Model):
    """Made once, when a run's ingestion ends. Each later check replaces only what it found."""

    run = models.OneToOneField(Run, models.CASCADE, primary_key=True, related_name="evidence")
    # A managed job's `JobManifest`.
    manifest = models.JSONField(null=True)
    # The fingerprint of the key that signed it.
    signer = models.CharField(max_length=64)
    # Sealed files that are absent for a good reason: path in the bundle to "pruned" or "left_out".
    omitted = models.JSONField(default=dict)
    # Part of the read-only link to the report. Null while there is no link.
    share_id = models.UUIDField(null=True, unique=True)

    # As of the latest check: the comparison in the shape that the API returns, and each file that was not as sealed.
    comparison = models.JSONField()
    # Lists count and filter by it, and would otherwise unpack the comparison of every run.
    verdict = models.GeneratedField(
        expression=KT("comparison__verdict"), output_field=models.TextField(), db_persist=True
    )
    damage = models.JSONField(default=dict)
    checked_at = models.DateTimeField(db_index=True)

    class Meta:
        # The runs list counts the verdicts of all a team's runs, and reads this in place of the wide rows.
        indexes = [models.Index(fields=["run"], include=["verdict"], name="verdicts")]

    @property
    def checks(self) -> list[dict[str, Any]]:
        return self.comparison["checks"]


class Document(models.Model):
    """A small file of a run's bundle, byte for byte. The large ones are written from their rows for each export."""

    # Under this prefix is what follows from the latest check, and is no part of the bundle.
    CURRENT = "current/"
    # The report as of the latest check. It differs from the sealed one after damage or an import.
    CURRENT_REPORT = f"{CURRENT}report.html"

    run = models.ForeignKey(Run, models.CASCADE, related_name="documents", db_index=False)
    path = models.CharField(max_length=100)
    content = models.BinaryField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["run", "path"], name="one_document_per_path")]


# The verdicts of later runs rest on the next three, which hold no text and outlast the deletion of their run.


class Look(models.Model):
    """A run that was scored on held-out tasks."""

    run = models.OneToOneField(Run, models.CASCADE, primary_key=True, related_name="look")
    # Its chances of an `improved`: 0 if it scored a baseline only.
    count = models.PositiveIntegerField()
    # The run's `events_accepted` when they were counted.
    events = models.BigIntegerField()
    # Whether it reported the tasks' texts, and not only their ids.
    has_text = models.BooleanField()
    # The digest of a recipe's environment, by which a launch finds the tasks that it will be scored on.
    environment = models.CharField(max_length=64, null=True)


class LookKey(models.Model):
    """A hash of a task's id or text, by which runs on the same tasks find each other."""

    look = models.ForeignKey(Look, models.CASCADE, related_name="keys")
    key = models.BigIntegerField(db_index=True)
    is_id = models.BooleanField()


class TrainingRecord(models.Model):
    """What a run's weights have been trained on."""

    run = models.OneToOneField(Run, models.CASCADE, primary_key=True, related_name="training_record")
    # Hashes of the tasks' ids and texts: sorted, little-endian 64-bit integers.
    tasks = models.BinaryField()
    # The SHA-256 of each file of weights that it made.
    weights = models.JSONField()
    # The ids of the runs whose weights it started from.
    sources = models.JSONField()
