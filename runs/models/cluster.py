"""A run's job with a cluster's scheduler."""

from django.db import models

from runs.models.run import Run


class ClusterJob(models.Model):
    """Saved before the job is submitted, so that a submission whose answer is lost is looked for and not repeated.

    It is open until its run's `ingested_at`. The run's worker is the cluster.
    """

    run = models.OneToOneField(Run, models.CASCADE, primary_key=True, related_name="cluster_job")
    # The latest try, of the run's job or of the one that collects what that left.
    submitted_at = models.DateTimeField(null=True)
    job_id = models.TextField(null=True)
    # A `runs.runtimes.clusters.scheduler.State`, with the scheduler's own words. It never changes after an end.
    state = models.CharField(max_length=20, default="waiting")
    reason = models.TextField(default="")
    nodes = models.TextField(default="")
    # How long it has held its nodes, and whether that is the scheduler's own final figure.
    seconds = models.FloatField(default=0)
    is_timed = models.BooleanField(default=False)
    # By Heldout, and not by someone at the scheduler.
    cancelled = models.BooleanField(default=False)
    # All that the job left has been delivered. Its `Ending` is null if it never began.
    delivered = models.BooleanField(default=False)
    ending = models.JSONField(null=True)
    # The run that was started by itself when this one lost its nodes, with what was left of its limits.
    successor = models.OneToOneField(Run, models.SET_NULL, null=True, related_name="+")

    @property
    def name(self) -> str:
        return f"heldout-{self.run_id}"
