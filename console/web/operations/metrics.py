from django.conf import settings
from django.http import HttpRequest, HttpResponse
from django.utils.crypto import constant_time_compare
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_safe
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from console.operations.metrics import exposition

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
