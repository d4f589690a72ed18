"""Counters that move in the ingest transaction, so that no page counts attempts."""

from django.db import models

from runs.models.run import Run


class Tally(models.Model):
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

    @property
    def graded(self) -> int:
        return self.passed + self.failed

    @property
    def pass_rate(self) -> float | None:
        return self.passed / self.graded if self.graded else None

    @property
    def mean_reward(self) -> float | None:
        return self.reward_sum / self.rewarded if self.rewarded else None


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
