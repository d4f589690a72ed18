"""Django's settings, from the environment and the data folder. docs/reference/settings.md is the reference."""

import logging
import os
import re
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import dj_database_url
from csp.constants import NONE, SELF
from django.contrib.messages import constants
from django.core.exceptions import ImproperlyConfigured

from console.services.folder import FILESYSTEM_BROKER, Addresses, DataFolder


def _positive(name: str, default: int) -> float:
    text = os.environ.get(name) or str(default)
    if not (text.replace(".", "", 1).isdecimal() and float(text) >= 1):
        raise ImproperlyConfigured(f"{name} must be a number of at least 1; got {text!r}.")
    return float(text)


def _list(name: str) -> list[str]:
    return [item.strip() for item in os.environ.get(name, "").split(",") if item.strip()]


# Django

INSTALLED_APPS = [
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.humanize",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "axes",
    "django_filters",
    "django_htmx",
    "drf_spectacular",
    "drf_spectacular_sidecar",
    "rest_framework",
    "teams",
    "runs",
    "environments",
    "recipes",
    "workers",
    "console",
]
AUTH_USER_MODEL = "teams.User"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
ROOT_URLCONF = "console.urls"
USE_I18N = False
TIME_ZONE = "UTC"


# Jobs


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
CLUSTERS_FILE = os.environ.get("HELDOUT_CLUSTERS")
INPUT_FOLDERS = dict(item.partition("=")[::2] for item in _list("HELDOUT_INPUT_FOLDERS"))


# Logs and metrics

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
    "loggers": {"workers": {"level": "INFO"}, "console.operations.monitoring": {"level": "INFO"}},
}
if _format == "json":
    LOGGING["loggers"]["gunicorn.error"] = {"handlers": [], "propagate": True}


# Addresses, database and broker

_folder = DataFolder.locate()
_addresses = Addresses.of(_folder)

DATA_DIR = _folder.path
MEDIA_ROOT = DATA_DIR / "storage"
SECRET_KEY = _folder.secret_key()

PUBLIC_URL = _addresses.public_url
if not re.fullmatch(r"https?://(\[[^\]]+\]|[^\s/:@\[\]]+)(:\d{1,5})?(/\S*)?", PUBLIC_URL, re.IGNORECASE):
    raise ImproperlyConfigured(f"HELDOUT_PUBLIC_URL must look like https://NAME; got {PUBLIC_URL!r}.")
_PUBLIC = urlsplit(PUBLIC_URL)
ALLOWED_HOSTS = [
    "127.0.0.1",
    "localhost",
    "[::1]",
    _PUBLIC.netloc.removesuffix(f":{_PUBLIC.port}"),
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


# Security

_HTTPS = _PUBLIC.scheme == "https"

MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "csp.middleware.CSPMiddleware",
    "whitenoise.middleware.WhiteNoiseMiddleware",
    "console.operations.monitoring.count_requests",
    "console.operations.monitoring.log_requests",
    "console.web.probes.answer_at_any_host",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django_htmx.middleware.HtmxMiddleware",
    "axes.middleware.AxesMiddleware",
]

CONTENT_SECURITY_POLICY = {
    "DIRECTIVES": {
        "default-src": [NONE],
        "script-src": [SELF],
        "style-src": [SELF],
        "font-src": [SELF],
        "img-src": [SELF, "data:"],
        "media-src": [SELF, "data:"],
        "connect-src": [SELF],
        "form-action": [SELF],
        "frame-ancestors": [NONE],
        "base-uri": [NONE],
    }
}

# Browsers share cookies between the ports of one host, where other Django sites use the default name.
SESSION_COOKIE_NAME = "heldout_session"
SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = _HTTPS
CSRF_TRUSTED_ORIGINS = [f"{_PUBLIC.scheme}://{_PUBLIC.netloc}"]
# The console speaks plain HTTP, so an https address means that a proxy stands in front of it.
SECURE_PROXY_SSL_HEADER = ("HTTP_X_FORWARDED_PROTO", "https") if _HTTPS else None
SECURE_SSL_REDIRECT = _HTTPS
SECURE_SSL_HOST = _PUBLIC.netloc
# Commands and probes reach the port directly. A redirect would not hide a token that was sent, and makes a POST a GET.
SECURE_REDIRECT_EXEMPT = [r"^api/", r"^(healthz|readyz|metrics)$"]

# Browsers go on holding other sites to a wider HSTS long after it is withdrawn, so only the operator can choose one.
_HSTS_DECLINES = {"host": ["security.W005", "security.W021"], "subdomains": ["security.W021"], "preload": []}
_hsts = os.environ.get("HELDOUT_HSTS") or "host"
if _hsts not in _HSTS_DECLINES:
    raise ImproperlyConfigured(f"HELDOUT_HSTS must be host, subdomains or preload; got {_hsts!r}.")
SECURE_HSTS_INCLUDE_SUBDOMAINS = _hsts != "host"
SECURE_HSTS_PRELOAD = _hsts == "preload"
SECURE_HSTS_SECONDS = (365 if SECURE_HSTS_PRELOAD else 180) * 24 * 3600 if _HTTPS else 0
SILENCED_SYSTEM_CHECKS = _HSTS_DECLINES[_hsts] if _HTTPS else []

LOGIN_URL = "sign-in"
AUTHENTICATION_BACKENDS = ["axes.backends.AxesStandaloneBackend", "django.contrib.auth.backends.ModelBackend"]
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": "django.contrib.auth.password_validation.MinimumLengthValidator", "OPTIONS": {"min_length": 10}},
    {"NAME": "django.contrib.auth.password_validation.CommonPasswordValidator"},
    {"NAME": "django.contrib.auth.password_validation.UserAttributeSimilarityValidator"},
]

_proxies = os.environ.get("HELDOUT_PROXY_COUNT") or ("1" if _HTTPS else "0")
if not _proxies.isdecimal():
    raise ImproperlyConfigured(f"HELDOUT_PROXY_COUNT must be a whole number; got {_proxies!r}.")
PROXY_COUNT = int(_proxies)

# By the pair: through a tunnel everyone has one address, and one person's typos must not lock out the rest.
AXES_LOCKOUT_PARAMETERS = [["username", "ip_address"]]
AXES_CLIENT_IP_CALLABLE = "console.lockout.counted_address"
AXES_FAILURE_LIMIT = "console.lockout.failure_limit"
AXES_COOLOFF_TIME = timedelta(minutes=15)
AXES_RESET_ON_SUCCESS = True
AXES_RESET_COOL_OFF_ON_FAILURE_DURING_LOCKOUT = False
AXES_ENABLE_RETRY_AFTER_HEADER = True
AXES_LOCKOUT_TEMPLATE = "teams/locked_out.html"
AXES_DISABLE_ACCESS_LOG = True
AXES_VERBOSE = False
# Axes stores the fields of a failed request, except these.
AXES_SENSITIVE_PARAMETERS = ["username", "ip_address", "current_password", "new_password", "repeat_password"]

WEBHOOK_HOSTS = os.environ.get("HELDOUT_WEBHOOK_HOSTS", "").lower().replace(",", " ").split()


# Storage

_S3_NAMES = ("BUCKET", "ENDPOINT", "REGION", "ACCESS_KEY", "SECRET_KEY", "CREDENTIALS")
_s3 = {name: value for name in _S3_NAMES if (value := os.environ.get(f"HELDOUT_S3_{name}", "").strip())}


def _s3_options() -> dict[str, Any]:
    place = re.fullmatch(r"([\w.-]{3,255})(?:/([\w/-]*))?", _s3.get("BUCKET", ""), re.ASCII)
    if not place:
        raise ImproperlyConfigured("HELDOUT_S3_BUCKET must be a bucket's name, or NAME/PREFIX.")
    if "ENDPOINT" in _s3 and not re.fullmatch(r"https?://[^\s/@]+(/\S*)?", _s3["ENDPOINT"]):
        raise ImproperlyConfigured("HELDOUT_S3_ENDPOINT must look like https://HOST:PORT.")
    access = (_s3.get("CREDENTIALS"), "ACCESS_KEY" in _s3, "SECRET_KEY" in _s3)
    # Left without keys, the library would look for some, and ask the instance metadata address.
    if access not in ((None, True, True), ("aws", False, False)):
        raise ImproperlyConfigured(
            "Set HELDOUT_S3_ACCESS_KEY and HELDOUT_S3_SECRET_KEY, or else HELDOUT_S3_CREDENTIALS=aws."
        )
    return {
        "bucket_name": place[1],
        "location": (place[2] or "").strip("/"),
        "endpoint_url": _s3.get("ENDPOINT"),
        "region_name": _s3.get("REGION", "us-east-1"),
        "access_key": _s3.get("ACCESS_KEY"),
        "secret_key": _s3.get("SECRET_KEY"),
    }


S3_BUCKET = _s3.get("BUCKET", "").strip("/")
STORAGES = {
    "default": (
        {"BACKEND": "console.s3.Bucket", "OPTIONS": _s3_options()}
        if _s3
        else {"BACKEND": "console.storage_folder.StorageFolder"}
    ),
    "staticfiles": {"BACKEND": "django.contrib.staticfiles.storage.StaticFilesStorage"},
}


# Pages

_CONSOLE = Path(__file__).resolve().parent
# Found without importing it: the package loads IPython, and only its JavaScript is wanted.
_UPLOT = Path(str(getattr(find_spec("uplot"), "origin", None))).parent

TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        # A wheel holds the templates inside the `console` app instead.
        "DIRS": [_CONSOLE.parent / "templates"],
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ],
            "builtins": ["console.templatetags.components", "console.templatetags.figures"],
        },
    }
]
STATIC_URL = "/static/"
WHITENOISE_USE_FINDERS = True
STATICFILES_DIRS = [("uplot", _UPLOT / "static")]
# A message's level is the tone of the notice that shows it.
MESSAGE_TAGS = {constants.SUCCESS: "good", constants.WARNING: "warn", constants.ERROR: "bad"}

# REST API

REST_FRAMEWORK = {
    "DEFAULT_AUTHENTICATION_CLASSES": ["console.api.requests.BearerAuthentication"],
    "DEFAULT_PERMISSION_CLASSES": ["rest_framework.permissions.IsAuthenticated"],
    "DEFAULT_PARSER_CLASSES": ["console.api.requests.JSONParser"],
    "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
    "DEFAULT_CONTENT_NEGOTIATION_CLASS": "console.api.requests.AnyAccept",
    "DEFAULT_PAGINATION_CLASS": "console.api.requests.KeysetPagination",
    "DEFAULT_FILTER_BACKENDS": ["django_filters.rest_framework.DjangoFilterBackend"],
    "DEFAULT_SCHEMA_CLASS": "console.api.schema.AutoSchema",
    # The schema describes the routes. The library's own answer to OPTIONS fails on a view that has no serializer.
    "DEFAULT_METADATA_CLASS": None,
    "EXCEPTION_HANDLER": "console.api.problems.handle_exception",
    "URL_FORMAT_OVERRIDE": None,
}
SPECTACULAR_SETTINGS = {
    "TITLE": "Heldout",
    "DESCRIPTION": (
        "Everything that the console's pages do. Send `Authorization: Bearer TOKEN`: a token belongs to one user in "
        "one team, and another team's object is a 404. A list comes in pages, linked by `next`. Money is a decimal "
        "string in US dollars. A value that is not known is `null`, never 0. Errors are RFC 9457 problem details."
    ),
    "VERSION": "1",
    "OAS_VERSION": "3.1.0",
    "SCHEMA_PATH_PREFIX": "/api/v1",
    # Choices stay inline. By default they become components named after their fields, which collide.
    "POSTPROCESSING_HOOKS": [],
    "COMPONENT_SPLIT_REQUEST": True,
}
