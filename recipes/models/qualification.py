from django.db import models

from recipes.models.managed_run import ManagedRun


class Qualification(models.Model):
    """The result of one qualification run. It speaks only of that run's recipe and runtime digests."""

    managed = models.OneToOneField(ManagedRun, models.CASCADE, primary_key=True, related_name="qualification")
    passed = models.BooleanField()
    # One {"name", "passed", "detail", "blocking"} for each check.
    checks = models.JSONField()
    # The job's `QualificationReport`, which holds its speeds. Null if the job wrote none.
    report = models.JSONField(null=True)
    created_at = models.DateTimeField(auto_now_add=True)

    @property
    def failure(self) -> str | None:
        failed = (check for check in self.checks if not check["passed"] and check["blocking"])
        return next((check["detail"] for check in failed), None)
