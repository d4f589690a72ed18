import logging
import os
from typing import Any

from django.core.exceptions import ImproperlyConfigured

METRICS_TOKEN = os.environ.get("HELDOUT_METRICS_TOKEN", "").strip()
LOG_REQUESTS = os.environ.get("HELDOUT_LOG_REQUESTS") == "1"

_FORMATS = {
    "plain": {"format": "%(asctime)s %(levelname)s %(name)s: %(message)s"},
    "json": {"()": "console.operations.json_log.JsonFormatter"},
}
_format = os.environ.get("HELDOUT_LOG_FORMAT") or "plain"
if _format not in _FORMATS:
    raise ImproperlyConfigured(f"HELDOUT_LOG_FORMAT must be plain or json; got {_format!r}.")


def _without_keys(record: logging.LogRecord) -> bool:
    """Django names a refused or failed request by its path, which for a sign-in, invitation or shared link is a key."""
    request = getattr(record, "request", None)
    match = getattr(request, "resolver_match", None)
    # A link that was copied badly has no route, and still holds its key.
    if (path := getattr(request, "path", None)) and (match is None or "key" in match.kwargs):
        route, logged = f"/{match.route}" if match else "(no such route)", path.encode("unicode_escape").decode()
        record.args = tuple(route if each == logged else each for each in record.args or ())
    return True


# Django's default shows no error at all unless DEBUG is on.
LOGGING: dict[str, Any] = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"chosen": _FORMATS[_format]},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "chosen", "filters": [_without_keys]}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
    "loggers": {"workers": {"level": "INFO"}, "console.operations.traffic": {"level": "INFO"}},
}
if _format == "json":
    LOGGING["loggers"]["gunicorn.error"] = {"handlers": [], "propagate": True}
