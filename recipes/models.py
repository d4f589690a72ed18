"""Team recipes, their runs, qualifications and sweeps, and what a member keeps while planning."""

import uuid

from django.conf import settings
from django.db import models

from environments.models import GraderFile, TaskSet
from recipes.compile import JobRequest
from recipes.definition import Recipe
from runs.models import Run, Worker
from teams.models import Membership, Team


class TeamRecipe(models.Model):
    """One version of a recipe that a team built. It never changes, so its runs can always be resumed and repeated."""

    team = models.ForeignKey(Team, models.PROTECT, related_name="recipes", db_index=False)
    name = models.CharField(max_length=100)
    version = models.PositiveIntegerField()
    definition = models.JSONField()
    # The `Input` of each name in the recipe's `inputs`.
    inputs = models.JSONField(default=list)
    # Keeps the set from being deleted.
    task_set = models.ForeignKey(TaskSet, models.PROTECT, null=True, related_name="+")
    created_by = models.ForeignKey(settings.AUTH_USER_MODEL, models.SET_NULL, null=True, related_name="+")
    created_at = models.DateTimeField(auto_now_add=True)
    # Left out of lists.
    archived = models.BooleanField(default=False)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["team", "name", "version"], name="one_recipe_per_version")]

    @property
    def recipe(self) -> Recipe:
        return Recipe.model_validate(self.definition)


class GraderUse(models.Model):
    """Keeps an uploaded grader from being deleted while a recipe runs it."""

    recipe = models.ForeignKey(TeamRecipe, models.CASCADE, related_name="+")
    file = models.ForeignKey(GraderFile, models.PROTECT, related_name="+")


class Sweep(models.Model):
    """One launch with several values: a baseline, an arm for each combination, and the winner's held-out run."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    team = models.ForeignKey(Team, models.PROTECT, related_name="sweeps")
    name = models.CharField(max_length=200)
    created_at = models.DateTimeField(auto_now_add=True)
    # Set once: when the winner is chosen, or when it is clear that there will be none.
    decided_at = models.DateTimeField(null=True)
    # The arm that won.
    chosen = models.ForeignKey(Run, models.PROTECT, null=True, related_name="+")
    # Why it won, or why none did.
    decision = models.TextField(null=True)


class Arm(models.TextChoices):
    REAL = "real"
    RANDOM_REWARDS = "random_rewards"


class ManagedRun(models.Model):
    """Marks a run as a recipe's. Only a launch from a recipe creates one, so no custom command can pose as one."""

    run = models.OneToOneField(Run, models.CASCADE, primary_key=True, related_name="managed")
    recipe_id = models.CharField(max_length=200, db_index=True)
    recipe_digest = models.CharField(max_length=64)
    runtime_digest = models.CharField(max_length=64)
    mode = models.CharField(max_length=20)
    is_qualification = models.BooleanField(default=False)
    # Shared by the runs of one launch with controls, and by those that resume them.
    group = models.UUIDField(null=True, db_index=True)
    arm = models.CharField(max_length=20, choices=Arm, default=Arm.REAL)
    seed = models.BigIntegerField()
    sweep = models.ForeignKey(Sweep, models.PROTECT, null=True, related_name="parts")

    @property
    def job(self) -> JobRequest:
        return JobRequest.model_validate(self.run.specification.job)


class Qualification(models.Model):
    """The result of one qualification run. It holds only for that run's recipe and runtime digests."""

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


class Private(models.Model):
    """Belongs to one account in one team."""

    # Not a key to the membership, so that someone who leaves a team and is invited back has lost nothing.
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="+")
    team = models.ForeignKey(Team, models.CASCADE, related_name="+")
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        abstract = True


class SavedEnvironment(Private):
    # The id of a catalog entry.
    environment = models.CharField(max_length=200)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["user", "team", "environment"], name="saved_once")]


class Draft(Private):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    name = models.CharField(max_length=200, null=True)
    environment = models.CharField(max_length=200, null=True)
    # Null when the plan is for the user's own command.
    recipe = models.CharField(max_length=200, null=True)
    mode = models.CharField(max_length=20)
    model_label = models.CharField(max_length=200, null=True)
    task_target = models.BigIntegerField(null=True)
    spending_limit = models.DecimalField(max_digits=15, decimal_places=6, null=True)
    notes = models.TextField(default="")
    # Rises with each change, so that an editor can tell that someone else has saved.
    version = models.PositiveIntegerField(default=1)
    updated_at = models.DateTimeField(auto_now=True)


class PlayStatus(models.TextChoices):
    # The worker has a move to answer.
    WORKING = "working"
    READY = "ready"
    CLOSED = "closed"


class Play(models.Model):
    """A member trying an environment's tasks by hand. Its episodes live on a worker, and are not evidence."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    member = models.OneToOneField(Membership, models.CASCADE, related_name="play")
    worker = models.ForeignKey(Worker, models.CASCADE, related_name="plays")
    # One of these two was asked for.
    environment = models.CharField(max_length=200, null=True)
    recipe = models.CharField(max_length=200, null=True)
    # A `recipes.requests.PlaySetup`.
    table = models.JSONField()
    status = models.CharField(max_length=10, choices=PlayStatus, default=PlayStatus.WORKING)
    # Why it is closed.
    reason = models.TextField(null=True)
    # A `recipes.requests.Move` that the worker has yet to answer.
    move = models.JSONField(null=True)
    # Which of its tasks is open, from 1.
    task_number = models.PositiveIntegerField(default=0)
    messages = models.JSONField(default=list)
    tools = models.JSONField(default=list)
    # What the worker says of the last move, where it could not be made.
    note = models.TextField(null=True)
    judgement = models.JSONField(null=True)
    created_at = models.DateTimeField(auto_now_add=True)


class GraderCheck(models.Model):
    """A grader tried on many replies. A member has one at a time, and nothing of it counts as evidence."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    member = models.OneToOneField(Membership, models.CASCADE, related_name="grader_check")
    # Only for code and judges: the worker, and until it is done a `recipes.actions.grader_checks.Job`.
    worker = models.ForeignKey(Worker, models.CASCADE, null=True, related_name="grader_checks")
    job = models.JSONField(null=True)
    results = models.JSONField(null=True)
    # Of its judges' tokens, once it has ended.
    cost = models.DecimalField(max_digits=15, decimal_places=6, default=0, db_default=0)
    # Why there will be no results.
    problem = models.TextField(null=True)
    created_at = models.DateTimeField(auto_now_add=True)

    @property
    def status(self) -> str:
        return "done" if self.results is not None else "failed" if self.problem else "working"


class Chat(models.Model):
    """Marks a run as one that holds another's base and trained model, and answers turns."""

    run = models.OneToOneField(Run, models.CASCADE, primary_key=True, related_name="chat")
    trained = models.ForeignKey(Run, models.CASCADE, related_name="chats")
    idle_timeout = models.PositiveIntegerField()
    # It was idle for that long, and takes no more turns.
    closed = models.BooleanField(default=False)


class ChatTurn(models.Model):
    """A message and the two models' replies. It is not evidence."""

    # The trained run. A conversation can go on in a later chat.
    run = models.ForeignKey(Run, models.CASCADE, related_name="chat_turns")
    chat = models.ForeignKey(Chat, models.SET_NULL, null=True, related_name="turns")
    conversation = models.UUIDField()
    environment = models.TextField()
    message = models.TextField()
    # The parts that name the images and sounds which came with it.
    media = models.JSONField(default=list)
    # Each a `recipes.side_by_side.SideReply`, stored in this order.
    base = models.JSONField(null=True)
    trained = models.JSONField(null=True)
    created_by = models.ForeignKey(settings.AUTH_USER_MODEL, models.SET_NULL, null=True, related_name="+")
    created_at = models.DateTimeField(auto_now_add=True)

    @property
    def status(self) -> str:
        if self.base and self.trained:
            return "unanswered" if self.base["error"] or self.trained["error"] else "answered"
        return "waiting" if self.chat and not self.chat.run.is_finished else "unanswered"
