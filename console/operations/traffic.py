"""Observes requests. One is known by its route's name, never by its path, which may hold a key or a user's words."""

import logging
import os
import time
from collections.abc import Callable
from http import HTTPMethod

from django.conf import settings
from django.core.exceptions import MiddlewareNotUsed
from django.http import HttpRequest, HttpResponse
from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.multiprocess import MultiProcessCollector

View = Callable[[HttpRequest], HttpResponse]
logger = logging.getLogger(__name__)

_OWN = CollectorRegistry()
_REQUESTS = Counter("heldout_http_requests", "Requests answered.", ["route", "method", "status"], registry=_OWN)
_SECONDS = Histogram(
    "heldout_http_request_seconds",
    "Time until the answer began.",
    ["route"],
    buckets=(0.01, 0.05, 0.25, 1, 5, 30),
    registry=_OWN,
)


def count_requests(get_response: View) -> View:
    if not settings.METRICS_TOKEN:
        raise MiddlewareNotUsed
    return _observed(get_response, _count)


def log_requests(get_response: View) -> View:
    if not settings.LOG_REQUESTS:
        raise MiddlewareNotUsed
    return _observed(get_response, _log)


def counted_requests() -> CollectorRegistry:
    """Those of every web process, where they share a folder for it."""
    if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
        return _OWN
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
