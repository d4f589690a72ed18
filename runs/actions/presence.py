"""A worker's arrival, heartbeat and departure."""

from typing import Any
from uuid import NAMESPACE_URL, uuid5

from django.db.models.functions import Now

from runs.models import Worker


def register_worker(name: str, **offer: Any) -> Worker:
    """A worker that returns under its name gets back its runs, and stays draining if it was."""
    identity = uuid5(NAMESPACE_URL, f"heldout:worker:{name}")
    return Worker.objects.update_or_create(id=identity, defaults={"name": name, **offer})[0]


def heartbeat(worker: Worker) -> None:
    Worker.objects.filter(pk=worker.pk).update(heartbeat_at=Now())


def change_offer(worker: Worker, **offer: Any) -> None:
    if any(getattr(worker, name) != value for name, value in offer.items()):
        Worker.objects.filter(pk=worker.pk).update(**offer)
        worker.refresh_from_db(fields=list(offer))


def go_offline(worker: Worker) -> None:
    Worker.objects.filter(pk=worker.pk).update(heartbeat_at=None)
