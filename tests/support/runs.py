"""Builders for tests that need workers and runs in a given state, with no process behind them."""

from copy import deepcopy
from datetime import timedelta
from decimal import Decimal

from django.db.models.functions import Now
from django.utils import timezone

from recipes.actions.conclude import conclude
from recipes.actions.launch import launch, qualify
from recipes.models import Qualification
from recipes.queries.recipes import recipe_of
from runs.actions.status import change_status
from runs.models import Run, Worker
from runs.protocol.vocabulary import UNFINISHED, Status

QUICKSTART = "arithmetic-135m"
COMMAND = {"command": ["true"], "spending_limit": "1.00"}
SPEEDS = {"checks": [], "setup_seconds": 10, "seconds_per_task": 0.1, "seconds_per_step": 2, "hardware": "A test CPU"}


def make_worker(**changes):
    """Online for the rest of the test, and able to train."""
    columns = {
        "name": "bench",
        "price_per_hour": Decimal("3.60"),
        "runtimes": ["process", "bubblewrap"],
        "labels": {"device": "cpu", "training": "runtime-1"},
        "heartbeat_at": timezone.now() + timedelta(hours=1),
    }
    return Worker.objects.create(**columns | changes)


def queued_run(member, **body):
    return launch(member, COMMAND | body)


def external_run(member, **body):
    return launch(member, {"external": True} | body)


def start(run, worker=None):
    worker = worker or Worker.objects.first() or make_worker()
    claim = {"worker": worker, "started_at": Now(), "price_per_hour": worker.price_per_hour}
    assert change_status(run.id, expect=[Status.QUEUED], to=Status.RUNNING, **claim)
    run.refresh_from_db()
    return run


def finish(run, status=Status.SUCCEEDED, reason=None, **columns):
    """End the run as a supervisor would, and seal its evidence."""
    ended = {"released_at": Now(), "ingested_at": Now(), **columns}
    assert change_status(run.id, expect=UNFINISHED, to=status, reason=reason, **ended)
    conclude(run.id)
    run.refresh_from_db()
    return run


def completion(phase, task_id, outcome="passed", **fields):
    return {"kind": "task_completed", "phase": phase, "task_id": task_id, "outcome": outcome, **fields}


def mark_qualified(member, recipe_id=QUICKSTART):
    """Stands in for a real qualification. It needs a worker."""
    run = qualify(member, recipe_of(member.team, recipe_id))
    ended = dict.fromkeys(("finished_at", "released_at", "ingested_at", "concluded_at"), Now())
    Run.objects.filter(pk=run.pk).update(status=Status.SUCCEEDED, **ended)
    return Qualification.objects.create(managed=run.managed, passed=True, checks=[], report=deepcopy(SPEEDS))
