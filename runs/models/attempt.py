from django.db import models

from runs.models.run import Run
from runs.protocol.events import Grading


class Attempt(models.Model):
    """One try at one task. Its start and its completion share the row, whichever arrives first."""

    # A hash of the run and the event's identity.
    id = models.UUIDField(primary_key=True)
    run = models.ForeignKey(Run, models.CASCADE, related_name="attempts", db_index=False)
    # Order of arrival within the run; lists page by it.
    seq = models.BigIntegerField()
    phase = models.CharField(max_length=10)
    task_id = models.CharField(max_length=256)
    attempt = models.IntegerField()
    step = models.BigIntegerField(null=True)
    harness = models.CharField(max_length=256, null=True)
    group = models.CharField(max_length=256, null=True)
    source = models.CharField(max_length=256, null=True)
    # Null while in progress.
    outcome = models.CharField(max_length=10, null=True)
    reward = models.FloatField(null=True)
    duration_ms = models.FloatField(null=True)
    message = models.TextField(null=True)
    # What the console changed in the event, such as a dropped trace.
    note = models.TextField(null=True)
    grading = models.JSONField(null=True)
    usage = models.JSONField(null=True)
    has_trace = models.BooleanField(default=False)
    start_fingerprint = models.BinaryField(null=True)
    completion_fingerprint = models.BinaryField(null=True)
    received_at = models.DateTimeField()

    # Not columns: `runs.queries.asked.with_texts` puts them here for a list.
    task: str | None = None
    reply: str | None = None

    class Meta:
        # Each ends in `seq`, so that a page of a filtered list is read in order and no further than it shows.
        indexes = [
            models.Index(fields=["run", "seq"], name="attempts_in_order"),
            models.Index(fields=["run", "phase", "seq"], name="attempts_of_a_phase"),
            models.Index(fields=["run", "outcome", "seq"], name="attempts_with_an_outcome"),
            models.Index(fields=["run", "task_id", "seq"], name="attempts_at_a_task"),
            models.Index(fields=["run", "step", "seq"], condition=~models.Q(step=None), name="attempts_of_a_step"),
        ]

    @property
    def is_graded(self) -> bool:
        """Whether there are answers to show. Tests and games judge by a rule, and expect none."""
        grading = Grading.model_construct(**self.grading or {})
        return not (grading.is_only_a_hash or (grading.expected == "" and grading.answer is None))


class Trace(models.Model):
    """The bulky part of an attempt, kept apart so that lists stay fast."""

    attempt = models.OneToOneField(Attempt, models.CASCADE, primary_key=True, related_name="trace")
    # Whichever of input, output, verifier and messages were reported.
    content = models.JSONField()
