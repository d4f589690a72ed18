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

# Django's default shows no error at all unless DEBUG is on.
LOGGING: dict[str, Any] = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"chosen": _FORMATS[_format]},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "chosen"}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
    "loggers": {"workers": {"level": "INFO"}, "console.operations.traffic": {"level": "INFO"}},
}
if _format == "json":
    LOGGING["loggers"]["gunicorn.error"] = {"handlers": [], "propagate": True}
