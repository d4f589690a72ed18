import os
import re
from typing import Any
from urllib.parse import urlsplit

import dj_database_url
from django.core.exceptions import ImproperlyConfigured

from console.services.addresses import FILESYSTEM_BROKER, Addresses
from console.services.folder import DataFolder

_folder = DataFolder.locate()
_addresses = Addresses.of(_folder)

DATA_DIR = _folder.path
MEDIA_ROOT = DATA_DIR / "storage"
SECRET_KEY = _folder.secret_key()

PUBLIC_URL = _addresses.public_url
if not re.fullmatch(r"https?://(\[[^\]]+\]|[^\s/:@\[\]]+)(:\d{1,5})?(/\S*)?", PUBLIC_URL, re.IGNORECASE):
    raise ImproperlyConfigured(f"HELDOUT_PUBLIC_URL must look like https://NAME; got {PUBLIC_URL!r}.")
ALLOWED_HOSTS = [
    "127.0.0.1",
    "localhost",
    "[::1]",
    urlsplit(PUBLIC_URL).netloc.removesuffix(f":{urlsplit(PUBLIC_URL).port}"),
    *os.environ.get("HELDOUT_ALLOWED_HOSTS", "").replace(",", " ").split(),
]

try:
    _database = dj_database_url.parse(_addresses.database(_folder), conn_max_age=600, conn_health_checks=True)
except ValueError:
    _database = {}
if _database.get("ENGINE") != "django.db.backends.postgresql" or not _database.get("NAME"):
    raise ImproperlyConfigured("DATABASE_URL must look like postgres://USER:PASSWORD@HOST:PORT/NAME.")
# A database that has gone must be noticed in seconds, by a new connection and by an open one.
_database["OPTIONS"] = {
    "connect_timeout": 3,
    "keepalives_idle": 10,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 15_000,
    **_database.get("OPTIONS", {}),
}
DATABASES = {"default": _database}

CELERY_BROKER_URL = _addresses.broker(_folder)
CELERY_BROKER_TRANSPORT_OPTIONS: dict[str, Any] = (
    {
        "data_folder_in": str(_folder.messages),
        "data_folder_out": str(_folder.messages),
        "control_folder": str(_folder.messages / "control"),
        "polling_interval": 0.2,
    }
    if CELERY_BROKER_URL == FILESYSTEM_BROKER
    else {"socket_connect_timeout": 2, "socket_timeout": 5}
)
CELERY_BROKER_CONNECTION_TIMEOUT = 2
CELERY_BROKER_CONNECTION_RETRY_ON_STARTUP = True
CELERY_BROKER_CONNECTION_MAX_RETRIES = None
CELERY_TASK_IGNORE_RESULT = True
