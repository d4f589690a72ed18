import uuid

from django.db import models

from runs.models import Worker
from teams.models import Membership


class GraderCheck(models.Model):
    """A grader tried on many replies. A member has one at a time, and nothing of it counts as evidence."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    member = models.OneToOneField(Membership, models.CASCADE, related_name="grader_check")
    # Only for a grader that executes code: the worker, and until it is done a `recipes.actions.grader_checks.Job`.
    worker = models.ForeignKey(Worker, models.CASCADE, null=True, related_name="grader_checks")
    job = models.JSONField(null=True)
    results = models.JSONField(null=True)
    # Why there will be no results.
    problem = models.TextField(null=True)
    created_at = models.DateTimeField(auto_now_add=True)

    @property
    def status(self) -> str:
        return "done" if self.results is not None else "failed" if self.problem else "working"
