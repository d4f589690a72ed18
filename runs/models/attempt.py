"""Attempts, their traces and tallies, and rejected events."""

from typing import Any

from django.db import models
from django.db.models.fields.json import KT
from django.db.models.functions import Cast

from runs.models.run import Run
from runs.protocol.events import Grading


def usage_count(name: str) -> Cast:
    return Cast(KT(f"usage__{name}"), models.BigIntegerField())


class Attempt(models.Model):
    """One attempt at one task. Its start and its completion share the row, whichever arrives first."""

    # A hash of the run and the event's identity.
    id = models.UUIDField(primary_key=True)
    # Postgres would check this key and the trace's row by row. Whatever adds attempts has their run locked.
    run = models.ForeignKey(Run, models.CASCADE, related_name="attempts", db_index=False, db_constraint=False)
    # Order of arrival within the run; lists page by it.
    seq = models.BigIntegerField()
    phase = models.CharField(max_length=10)
    task_id = models.CharField(max_length=256)
    attempt = models.IntegerField()
    step = models.BigIntegerField(null=True)
    harness = models.CharField(max_length=256, null=True)
    environment = models.CharField(max_length=256, null=True)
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
    # Each part of the grader by name, with its score before weighting.
    reward_parts = models.JSONField(null=True)
    has_trace = models.BooleanField(default=False)
    start_fingerprint = models.BinaryField(null=True)
    completion_fingerprint = models.BinaryField(null=True)
    received_at = models.DateTimeField()

    # Not columns: `runs.queries.texts.with_texts` puts them here for a list.
    task: str | None = None
    reply: str | None = None
    distinct_task: str | None = None

    class Meta:
        # Each ends in `seq`, so that a page of a filtered list is read in order and no further than it shows.
        indexes = [
            models.Index(fields=["run", "seq"], name="attempts_in_order"),
            models.Index(fields=["run", "phase", "seq"], name="attempts_of_a_phase"),
            models.Index(fields=["run", "outcome", "seq"], name="attempts_with_an_outcome"),
            models.Index(fields=["run", "task_id", "seq"], name="attempts_at_a_task"),
            models.Index(fields=["run", "step", "seq"], condition=~models.Q(step=None), name="attempts_of_a_step"),
            models.Index(fields=["run", "group", "seq"], condition=~models.Q(group=None), name="attempts_of_a_group"),
            models.Index(fields=["run", "reward", "seq"], name="attempts_by_reward"),
            models.Index(
                "run",
                usage_count("completion_tokens"),
                "seq",
                condition=models.Q(usage__isnull=False),
                name="attempts_by_length",
            ),
            models.Index(fields=["run", "seq"], condition=models.Q(grading__truncated=True), name="attempts_cut_off"),
        ]

    @property
    def is_graded(self) -> bool:
        """Whether there are answers to show. Tests and games judge by a rule, and expect none."""
        grading = Grading.model_construct(**(self.grading or {}) | {"truncated": None})
        return not (grading.is_only_a_hash or (grading.expected == "" and grading.answer is None))


class Trace(models.Model):
    """The bulky part of an attempt, kept apart so that lists stay fast."""

    attempt = models.OneToOneField(Attempt, models.CASCADE, primary_key=True, related_name="trace", db_constraint=False)
    # Whichever of input, output, verifier and messages were reported.
    content = models.JSONField()


class SearchBlock(models.Model):
    """A filter of the text of a block of attempts, which `runs.queries.search` explains. It can always be rebuilt."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="search_blocks", db_index=False)
    number = models.BigIntegerField()
    # The number of slots, and 0 until they are filled.
    size = models.IntegerField(default=0)
    slots = models.BinaryField(default=b"")

    class Meta:
        constraints = [models.UniqueConstraint(fields=["run", "number"], name="one_filter_per_block")]


class Rates:
    """What follows from counts of attempts. With nothing to divide by, a rate is None and not 0."""

    passed: Any
    failed: Any
    rewarded: Any
    reward_sum: Any

    @property
    def graded(self) -> int:
        return self.passed + self.failed

    @property
    def pass_rate(self) -> float | None:
        return self.passed / self.graded if self.graded else None

    @property
    def mean_reward(self) -> float | None:
        return self.reward_sum / self.rewarded if self.rewarded else None


class Tally(Rates, models.Model):
    """Counters that are updated in the ingest transaction, so that no page counts attempts."""

    phase = models.CharField(max_length=10)
    passed = models.BigIntegerField(default=0)
    failed = models.BigIntegerField(default=0)
    scored = models.BigIntegerField(default=0)
    errors = models.BigIntegerField(default=0)
    in_progress = models.BigIntegerField(default=0)
    # Over the attempts that have a reward and are not errors.
    rewarded = models.BigIntegerField(default=0)
    reward_sum = models.FloatField(default=0)

    class Meta:
        abstract = True

    @property
    def attempts(self) -> int:
        return self.graded + self.scored + self.errors


class PhaseTally(Tally):
    """Of a whole phase. In `CHECKPOINT_PHASES`, only of its last step; attempts with no step come after all steps."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="phase_tallies", db_index=False)
    # That last step, and the completions at the steps before it.
    step = models.BigIntegerField(null=True)
    earlier_attempts = models.BigIntegerField(default=0, db_default=0)
    # Where training came between evaluations with no step, the figures are of the attempts after this `seq`.
    after_seq = models.BigIntegerField(default=0, db_default=0)
    # The counts may be of an earlier checkpoint, or of several, so they give no score.
    mixed = models.BooleanField(default=False, db_default=False)
    first_at = models.DateTimeField(null=True)
    last_at = models.DateTimeField(null=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["run", "phase"], name="one_tally_per_phase")]

    @property
    def pass_rate(self) -> float | None:
        return None if self.mixed else super().pass_rate

    @property
    def mean_reward(self) -> float | None:
        return None if self.mixed else super().mean_reward


class StepTally(Tally):
    run = models.ForeignKey(Run, models.CASCADE, related_name="step_tallies", db_index=False)
    step = models.BigIntegerField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["run", "phase", "step"], name="one_tally_per_step")]


class PartTally(models.Model):
    """The scores that one part of the reward gave at one step."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="part_tallies", db_index=False)
    phase = models.CharField(max_length=10)
    step = models.BigIntegerField()
    name = models.CharField(max_length=256)
    count = models.BigIntegerField()
    total = models.FloatField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["run", "step", "phase", "name"], name="one_tally_per_part")]


class SpanTally(models.Model):
    """Neighbouring steps of a long phase, added up, so that its curve has a bounded number of points to read."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="span_tallies", db_index=False)
    phase = models.CharField(max_length=10)
    # It covers `width` steps from `number * width`. The width is the same throughout a phase, and doubles as it grows.
    width = models.BigIntegerField()
    number = models.BigIntegerField()
    # How many of those steps were reported, and the last of them.
    steps = models.BigIntegerField()
    step = models.BigIntegerField()
    passed = models.BigIntegerField()
    failed = models.BigIntegerField()
    rewarded = models.BigIntegerField()
    reward_sum = models.FloatField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["run", "phase", "number"], name="one_tally_per_span")]


class Rejection(models.Model):
    """An event that was not accepted. The run counts them all and keeps the first ones."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="rejections")
    error = models.TextField()
    excerpt = models.TextField()
    received_at = models.DateTimeField(auto_now_add=True)
