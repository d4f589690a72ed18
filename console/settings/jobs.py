import os

from django.core.exceptions import ImproperlyConfigured


def _positive(name: str, default: int) -> float:
    text = os.environ.get(name) or str(default)
    if not (text.replace(".", "", 1).isdecimal() and float(text) >= 1):
        raise ImproperlyConfigured(f"{name} must be a number of at least 1; got {text!r}.")
    return float(text)


def _list(name: str) -> list[str]:
    return [item.strip() for item in os.environ.get(name, "").split(",") if item.strip()]


LEASE_SECONDS = _positive("HELDOUT_LEASE_SECONDS", 30)
SILENT_SECONDS = _positive("HELDOUT_SILENT_SECONDS", 600)
# Who may run a plain process besides the owners of the operator's team: its members ("operator"), or everyone ("1").
ALLOW_PROCESS_RUNTIME = os.environ.get("HELDOUT_ALLOW_PROCESS_RUNTIME", "")

# The rest is read on each worker's own host.
LOG_LIMIT_MB = int(_positive("HELDOUT_LOG_LIMIT_MB", 256))
DISK_MB = int(_positive("HELDOUT_DISK_MB", 200 * 1024))
# How long the files that a job made are kept, if they were not stored.
UNSTORED_DAYS = _positive("HELDOUT_UNSTORED_DAYS", 7)
DOCKER_NETWORK = os.environ.get("HELDOUT_DOCKER_NETWORK") or "none"
SANDBOX_HOSTS = [host.lower() for host in _list("HELDOUT_SANDBOX_HOSTS")]
INPUT_FOLDERS = dict(item.partition("=")[::2] for item in _list("HELDOUT_INPUT_FOLDERS"))
