"""The console's state, read from the database at each scrape. All are totals: no label names a team, user or run."""

import logging
from collections.abc import Iterator, Mapping

from django.db import Error
from django.db.models import Count, Min, Sum
from django.utils import timezone
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from console.operations.traffic import counted_requests
from runs.models import Charge, Delivery, DeliveryStatus, Evidence, Run, Worker
from runs.protocol.vocabulary import Status
from runs.queries.workers import online_workers

logger = logging.getLogger(__name__)


def exposition() -> bytes:
    return generate_latest(_State()) + generate_latest(counted_requests())


class _State(Collector):
    def collect(self) -> list[Metric]:
        try:
            found = [*_runs(), *_workers(), *_totals()]
        except Error as error:
            logger.warning("The metrics could not be read: %s", str(error).partition("\n")[0])
            found = []
        return [_gauge("database_up", "Whether the database answered this scrape.", bool(found)), *found]


def _runs() -> Iterator[Metric]:
    counts = dict(Run.objects.values_list("status").annotate(Count("id")))
    yield _gauges("runs", "Runs.", "status", {status.value: counts.get(status, 0) for status in Status})
    oldest = Run.objects.filter(status=Status.QUEUED).aggregate(at=Min("created_at"))["at"]
    waited = (timezone.now() - oldest).total_seconds() if oldest else 0
    yield _gauge("oldest_queued_seconds", "How long the oldest queued run has waited.", waited)
    held = Run.objects.filter(status=Status.LOST, released_at=None).count()
    yield _gauge("unreleased_lost_runs", "Lost runs that have not been released.", held)
    damaged = Evidence.objects.exclude(damage={}).count()
    yield _gauge("damaged_evidence_runs", "Runs whose evidence was not as sealed at its last check.", damaged)


def _workers() -> Iterator[Metric]:
    online = list(online_workers())
    draining = sum(worker.draining for worker in online)
    states = {"online": len(online) - draining, "draining": draining, "offline": Worker.objects.count() - len(online)}
    yield _gauges("workers", "Workers.", "state", states)
    yield _gauge("slots", "Slots of the workers that are not offline.", sum(worker.slots for worker in online))
    yield _gauge("busy_slots", "Those in use.", Run.objects.filter(worker__in=online, released_at=None).count())


def _totals() -> Iterator[Metric]:
    events = CounterMetricFamily("heldout_events", "Events received.", labels=["result"])
    sums = {result: Sum(f"events_{result}", default=0) for result in ("accepted", "duplicate", "rejected")}
    for result, total in Run.objects.aggregate(**sums).items():
        events.add_metric([result], total)
    yield events
    charged = Charge.objects.aggregate(total=Sum("amount"))["total"]
    yield CounterMetricFamily("heldout_charged_dollars", "What all runs have cost.", float(charged or 0))
    pending = Delivery.objects.filter(status=DeliveryStatus.PENDING).count()
    yield _gauge("pending_webhook_deliveries", "Webhook messages that are still to be delivered.", pending)


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"heldout_{name}", meaning, value)


def _gauges(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"heldout_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
