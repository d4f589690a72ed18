"""Request logs, Prometheus metrics and the readiness probe.

A request is known by its route's name and never by its path, which may hold a key or a user's words. The other metrics
are totals that are read from the database at each scrape, and no label names a team, user or run.
"""

import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from http import HTTPMethod

from django.conf import settings
from django.core.exceptions import MiddlewareNotUsed
from django.db import Error, connection
from django.db.models import Count, Min, Sum
from django.http import HttpRequest, HttpResponse
from django.utils import timezone
from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from console.services.database import is_migrated
from console.services.storage import require_own_storage
from runs.models import Charge, Delivery, DeliveryStatus, Evidence, Run, Worker
from runs.protocol.vocabulary import Status
from runs.queries.workers import online_workers

View = Callable[[HttpRequest], HttpResponse]
logger = logging.getLogger(__name__)

_REGISTRY = CollectorRegistry()
_REQUESTS = Counter("heldout_http_requests", "Requests answered.", ["route", "method", "status"], registry=_REGISTRY)
_SECONDS = Histogram(
    "heldout_http_request_seconds",
    "Time until the answer began.",
    ["route"],
    buckets=(0.01, 0.05, 0.25, 1, 5, 30),
    registry=_REGISTRY,
)


def count_requests(get_response: View) -> View:
    if not settings.METRICS_TOKEN:
        raise MiddlewareNotUsed
    return _observed(get_response, _count)


def log_requests(get_response: View) -> View:
    if not settings.LOG_REQUESTS:
        raise MiddlewareNotUsed
    return _observed(get_response, _log)


def _request_metrics() -> CollectorRegistry:
    """Those of every web process, where they share a folder for it."""
    if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
        return _REGISTRY
    registry = CollectorRegistry()
    MultiProcessCollector(registry)
    return registry


def _observed(get_response: View, observe: Callable[[HttpRequest, int, float], None]) -> View:
    def observed(request: HttpRequest) -> HttpResponse:
        began = time.monotonic()
        response = get_response(request)
        observe(request, response.status_code, time.monotonic() - began)
        return response

    return observed


def _count(request: HttpRequest, status: int, seconds: float) -> None:
    _REQUESTS.labels(_route(request), _method(request), status).inc()
    _SECONDS.labels(_route(request)).observe(seconds)


def _log(request: HttpRequest, status: int, seconds: float) -> None:
    fields = {"method": _method(request), "route": _route(request), "status": status, "ms": round(1000 * seconds, 1)}
    run_id = request.resolver_match and request.resolver_match.kwargs.get("run_id")
    about = f" for run {run_id}" if run_id else ""
    logger.info("%s %s answered %s in %s ms%s.", *fields.values(), about, extra={"fields": fields})


def _route(request: HttpRequest) -> str:
    return request.resolver_match.view_name if request.resolver_match else "none"


def _method(request: HttpRequest) -> str:
    """A client can make up methods, and each would be a series for good."""
    return str(request.method) if request.method in HTTPMethod.__members__ else "other"


def exposition() -> bytes:
    return generate_latest(_DatabaseCollector()) + generate_latest(_request_metrics())


class _DatabaseCollector(Collector):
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


def readiness() -> dict[str, bool]:
    """The broker is left out: without one, runs only wait to start."""
    return {"database": _passes("database", _query), "storage": _passes("storage", require_own_storage)}


def _query() -> None:
    with connection.cursor() as cursor:
        cursor.execute("SELECT 1")
    _require_migrations()


@cache
def _require_migrations() -> None:
    """Reading the migrations is slow, and only a success is remembered."""
    if not is_migrated():
        raise LookupError("it lacks migrations that this version needs")


def _passes(name: str, check: Callable[[], object]) -> bool:
    try:
        check()
    except Exception as error:  # Each kind of storage has errors of its own.
        logger.warning("The %s is not ready: %s", name, str(error).partition("\n")[0])
        return False
    return True
