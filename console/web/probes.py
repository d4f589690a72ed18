"""Health checks and Prometheus metrics."""

from django.conf import settings
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.urls import path, resolve
from django.utils.crypto import constant_time_compare
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_safe
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from console.operations.monitoring import View, exposition, readiness

_TEXT = "text/plain; charset=utf-8"


@require_safe
@never_cache
def scrape(request: HttpRequest) -> HttpResponse:
    """Its token is not a user's: it opens nothing else, and is checked without the database."""
    if not settings.METRICS_TOKEN:
        return HttpResponse("Metrics are off until HELDOUT_METRICS_TOKEN is set.\n", _TEXT, 404)
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not constant_time_compare(token.strip(), settings.METRICS_TOKEN):
        advice = "Send HELDOUT_METRICS_TOKEN as a bearer token.\n"
        return HttpResponse(advice, _TEXT, 401, headers={"WWW-Authenticate": "Bearer"})
    return HttpResponse(exposition(), CONTENT_TYPE_PLAIN_0_0_4)


@require_safe
@never_cache
def alive(request: HttpRequest) -> JsonResponse:
    return JsonResponse({"alive": True})


@require_safe
@never_cache
def ready(request: HttpRequest) -> JsonResponse:
    """Anyone may ask, so the cause of a failure goes to the log and not into the response."""
    parts = readiness()
    is_ready = all(parts.values())
    return JsonResponse({"ready": is_ready, **parts}, status=200 if is_ready else 503)


urlpatterns = [
    path("healthz", alive, name="alive"),
    path("readyz", ready, name="ready"),
    path("metrics", scrape, name="prometheus"),
]


_PATHS = {f"/{each.pattern}" for each in urlpatterns}


def answer_at_any_host(get_response: View) -> View:
    """Load balancers and Prometheus ask by an address that no setting can foresee. These answers hold no link."""

    def answer(request: HttpRequest) -> HttpResponse:
        if request.path_info not in _PATHS:
            return get_response(request)
        request.resolver_match = resolve(request.path_info)
        return request.resolver_match.func(request)

    return answer
