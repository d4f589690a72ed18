import uuid

from django.db import models

from runs.models import Worker
from teams.models import Membership


class PlayStatus(models.TextChoices):
    # The worker has a move to answer.
    WORKING = "working"
    READY = "ready"
    CLOSED = "closed"


class Play(models.Model):
    """A person at an environment's tasks. Its episodes live on a worker, and nothing of it counts as evidence."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    member = models.OneToOneField(Membership, models.CASCADE, related_name="play")
    worker = models.ForeignKey(Worker, models.CASCADE, related_name="plays")
    # One of these two was asked for.
    environment = models.CharField(max_length=200, null=True)
    recipe = models.CharField(max_length=200, null=True)
    # A `recipes.play_format.Table`.
    table = models.JSONField()
    status = models.CharField(max_length=10, choices=PlayStatus, default=PlayStatus.WORKING)
    # Why it is closed.
    reason = models.TextField(null=True)
    # A `recipes.play_format.Move` that the worker has yet to answer.
    move = models.JSONField(null=True)
    # Which of its tasks is open, from 1.
    task_number = models.PositiveIntegerField(default=0)
    messages = models.JSONField(default=list)
    tools = models.JSONField(default=list)
    # What the worker says of the last move, where it could not be made.
    note = models.TextField(null=True)
    judgement = models.JSONField(null=True)
    created_at = models.DateTimeField(auto_now_add=True)
