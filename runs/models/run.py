"""Runs, the workers that execute them, and their charges."""

import math
import uuid
from decimal import Decimal

from django.conf import settings
from django.db import models
from pydantic import TypeAdapter

from runs.evidence.bundle.layout import LOG
from runs.protocol.spec import RunSpec
from runs.protocol.vocabulary import UNFINISHED, RunKind, Status
from runs.runtimes.clusters.definition import Cluster
from teams.models import Team

_DEFINITION: TypeAdapter[Cluster] = TypeAdapter(Cluster)


class Worker(models.Model):
    """A machine's or a cluster's offer to execute runs. Workers are the operator's, and serve every team."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    name = models.CharField(max_length=200)
    # For each slot.
    price_per_hour = models.DecimalField(max_digits=15, decimal_places=6)
    slots = models.PositiveIntegerField(default=1)
    # One {"id", "name", "memory_mb"} for each GPU.
    gpus = models.JSONField(default=list)
    runtimes = models.JSONField(default=list)
    # The names of the read-only folders that runs may take as inputs.
    folders = models.JSONField(default=list)
    # Text to text; matched against `RunSpec.requires`.
    labels = models.JSONField(default=dict)
    # One `environments.harnesses.offer.Offer` for each installed harness.
    harnesses = models.JSONField(default=list)
    # A cluster's definition. Its `gpus` are those of one node, its `slots` count jobs, and its price is for a GPU.
    cluster = models.JSONField(null=True)
    # Why a cluster's scheduler last gave no answer, until it gives one.
    problem = models.TextField(null=True)
    draining = models.BooleanField(default=False)
    # On the database's clock. Null once the worker has shut down.
    heartbeat_at = models.DateTimeField(null=True)
    created_at = models.DateTimeField(auto_now_add=True)

    def slots_for(self, gpus: int) -> int:
        """How many slots' worth of the machine that many GPUs are. No GPU is more than one slot."""
        return min(gpus, math.ceil(gpus * self.slots / len(self.gpus))) if gpus and self.gpus else 1

    def price_for(self, gpus: int, nodes: int = 1) -> Decimal:
        return self.price_per_hour * (nodes * max(gpus, 1) if self.cluster else self.slots_for(gpus))

    @property
    def definition(self) -> Cluster:
        """Only for a cluster."""
        return _DEFINITION.validate_python(self.cluster)


class RunManager(models.Manager["Run"]):
    def get_queryset(self) -> "models.QuerySet[Run]":
        return super().get_queryset().filter(deleted_at=None)


class Run(models.Model):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    team = models.ForeignKey(Team, models.PROTECT, related_name="runs")
    created_by = models.ForeignKey(settings.AUTH_USER_MODEL, models.SET_NULL, null=True, related_name="+")
    created_at = models.DateTimeField(auto_now_add=True)
    kind = models.CharField(max_length=10)

    # What was asked for. `request` is the launch body, which clone and resume start from.
    request = models.JSONField(default=dict)
    spec = models.JSONField(null=True)
    idempotency_key = models.CharField(max_length=255, null=True)
    request_digest = models.CharField(max_length=64, null=True)
    parent = models.ForeignKey("self", models.PROTECT, null=True, related_name="resumed_by")
    # This run stays queued until that one has passed.
    waits_for = models.ForeignKey("self", models.PROTECT, null=True, related_name="awaited_by")
    # While this is set, no worker claims the run. It says what must happen first.
    held_for = models.TextField(null=True)
    # Phase to the number of attempts expected, where that is known.
    plan = models.JSONField(default=dict)
    # Phase to the seconds that it was estimated to take.
    estimate = models.JSONField(default=dict)
    final_step = models.BigIntegerField(null=True)

    # Descriptions. They change nothing about how the run executes.
    name = models.CharField(max_length=200)
    model_label = models.CharField(max_length=200, null=True)
    environment_label = models.CharField(max_length=200, null=True)
    algorithm_label = models.CharField(max_length=200, null=True)
    task_target = models.BigIntegerField(null=True)
    config = models.JSONField(default=dict)
    tags = models.JSONField(default=list)
    notes = models.TextField(default="")
    archived_at = models.DateTimeField(null=True)

    # Only `runs.actions.status.change_status` writes these two.
    status = models.CharField(max_length=10, default=Status.QUEUED.value)
    # A `StopReason` for a stopped run; a sentence for one that failed or was lost.
    reason = models.TextField(null=True)
    exit_code = models.IntegerField(null=True)
    # A stop request is kept apart from the status, so that a change of status cannot erase it.
    stop_requested = models.CharField(max_length=20, null=True)

    worker = models.ForeignKey(Worker, models.PROTECT, null=True, related_name="runs")
    gpu_ids = models.JSONField(default=list)
    lease_expires_at = models.DateTimeField(null=True)
    # What the worker found: the code's hash or commit, the inputs, the image digest.
    provenance = models.JSONField(default=dict)
    started_at = models.DateTimeField(null=True)
    finished_at = models.DateTimeField(null=True)
    # The last process is known to be gone, so the slot and the reserved money are free.
    released_at = models.DateTimeField(null=True)
    # No more events, logs or outputs will come, so evidence can be sealed.
    ingested_at = models.DateTimeField(null=True)
    # Evidence is sealed, and whatever waited for the result has it.
    concluded_at = models.DateTimeField(null=True)
    # A deleted run's row stays, emptied, for its charges and its look at the held-out tasks.
    deleted_at = models.DateTimeField(null=True)

    spending_limit = models.DecimalField(max_digits=15, decimal_places=6, null=True)
    time_limit = models.PositiveIntegerField(null=True)
    # A copy from `spec`, which lists do not load.
    grace_seconds = models.PositiveIntegerField(null=True)
    idle_timeout = models.PositiveIntegerField(null=True)
    price_per_hour = models.DecimalField(max_digits=15, decimal_places=6, null=True)
    cost = models.DecimalField(max_digits=15, decimal_places=6, null=True)
    # The part of `cost` that is for endpoints' tokens, with the most that each request in flight can cost.
    token_cost = models.DecimalField(max_digits=15, decimal_places=6, default=0, db_default=0)

    events_accepted = models.BigIntegerField(default=0)
    events_duplicate = models.BigIntegerField(default=0)
    events_rejected = models.BigIntegerField(default=0)
    # Task events that repeated an identity, whether or not they agreed.
    events_repeated = models.BigIntegerField(default=0)
    # Events that may have been held-out results, and were rejected, lost on the way or sent after the end.
    results_lost = models.BigIntegerField(default=0, db_default=0)
    # A whole batch was refused, and no held-out result has come since to show that it was sent again.
    batch_refused = models.BooleanField(default=False, db_default=False)
    # The highest `seq` given to an attempt.
    last_seq = models.BigIntegerField(default=0)
    # The value of `last_seq` at the latest training event.
    trained_after = models.BigIntegerField(default=0, db_default=0)
    # The name of the first metric or reward that was not finite.
    not_finite = models.TextField(null=True)
    # How long the idlest of its GPUs had done nothing, when last measured.
    gpu_idle_seconds = models.FloatField(null=True)
    last_heard_at = models.DateTimeField(null=True)
    log_size = models.BigIntegerField(default=0)
    # How far each of the run's spools has been stored, so that a batch sent twice counts once.
    delivered = models.JSONField(default=dict)

    objects = RunManager()
    with_deleted = models.Manager["Run"]()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["team", "idempotency_key"], name="one_run_per_key")]
        indexes = [
            models.Index(fields=["team", "-created_at"], name="runs_by_team"),
            models.Index(fields=["created_at"], condition=models.Q(concluded_at=None), name="runs_not_concluded"),
            models.Index(fields=["worker"], condition=models.Q(released_at=None), name="runs_not_released"),
        ]

    @property
    def is_wrapped(self) -> bool:
        """Whether `heldout run --here` reports it, and so sends whatever its job prints."""
        return self.spool_positions.filter(name__endswith="/log").exists()

    @property
    def is_finished(self) -> bool:
        return self.status not in UNFINISHED

    @property
    def checks_tasks(self) -> bool:
        """Heldout's own check of Harbor tasks. No launch body can ask for a `rollout_runtime`."""
        return self.kind == RunKind.CUSTOM and "rollout_runtime" in (self.spec or {})

    @property
    def installs_package(self) -> bool:
        """No launch body can give a command a `job`."""
        return self.kind == RunKind.CUSTOM and "install" in (self.spec or {}).get("job", {})

    @property
    def is_users_command(self) -> bool:
        """And not Heldout's own check, install or chat. No launch body can ask for `chat_with` either."""
        is_own = self.checks_tasks or self.installs_package or "chat_with" in (self.spec or {})
        return self.kind == RunKind.CUSTOM and not is_own

    @property
    def pruned(self) -> list[str]:
        """Which of "log" and "traces" retention has removed, here or before the run was imported."""
        omitted = self.evidence.omitted if hasattr(self, "evidence") else {}
        return sorted({"log" if path == LOG else "traces" for path, why in omitted.items() if why == "pruned"})

    @property
    def specification(self) -> RunSpec:
        """Only for runs that a worker executes."""
        return RunSpec.model_validate(self.spec)


class PendingDeletion(models.Model):
    """What is still to be removed: a file in the storage, or a deleted run's rows and files.

    It is saved in the transaction that hides the thing, and removed once the thing is gone, so a crash strands nothing.
    """

    key = models.TextField(null=True)
    run = models.OneToOneField(Run, models.CASCADE, null=True, related_name="+")


# With a provider's name, in place of an endpoint's, which cannot hold a colon.
SANDBOX_CHARGE = "sandboxes:"


class Charge(models.Model):
    """What one run cost in one calendar month (UTC), in its worker's time, an endpoint's tokens or cloud sandboxes."""

    run = models.ForeignKey(Run, models.CASCADE, null=True, related_name="charges", db_index=False)
    # In place of a run, for the tokens of Try it and grader checks.
    team = models.ForeignKey(Team, models.PROTECT, null=True, related_name="+")
    # Its name. Empty for a worker's time.
    endpoint = models.CharField(max_length=64, default="", db_default="")
    # As far as the endpoint reported them.
    prompt_tokens = models.BigIntegerField(null=True)
    completion_tokens = models.BigIntegerField(null=True)
    worker = models.ForeignKey(Worker, models.PROTECT, related_name="charges")
    month = models.DateField()
    seconds = models.DecimalField(max_digits=15, decimal_places=3)
    price_per_hour = models.DecimalField(max_digits=15, decimal_places=6)
    amount = models.DecimalField(max_digits=15, decimal_places=6)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["run", "month", "endpoint"], name="one_charge_per_item")]


class RankExit(models.Model):
    """How one rank of an external run ended. The run finishes when every rank of one restart has a row."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="rank_exits", db_index=False)
    restart = models.PositiveIntegerField()
    rank = models.PositiveIntegerField()
    # As the rank reported it.
    status = models.CharField(max_length=12)
    exit_code = models.IntegerField(null=True)
    reason = models.TextField(null=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["run", "restart", "rank"], name="one_exit_per_rank")]


class SpoolPosition(models.Model):
    """How much of one sender's events or log text is stored, so that whatever is sent twice counts once."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="spool_positions", db_index=False)
    name = models.CharField(max_length=200)
    position = models.BigIntegerField(default=0)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["run", "name"], name="one_position_per_spool")]
