import os
from datetime import timedelta
from urllib.parse import urlsplit

from csp.constants import NONE, SELF
from django.core.exceptions import ImproperlyConfigured

from console.settings.services import PUBLIC_URL

_PUBLIC = urlsplit(PUBLIC_URL)
_HTTPS = _PUBLIC.scheme == "https"

MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "csp.middleware.CSPMiddleware",
    "whitenoise.middleware.WhiteNoiseMiddleware",
    "console.operations.traffic.count_requests",
    "console.operations.traffic.log_requests",
    "console.web.operations.any_host.answer_at_any_host",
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
