import os

from django.core.wsgi import get_wsgi_application
from django.urls import get_resolver

from runs.runtimes.processes import freeze_gc

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "console.settings")
with freeze_gc():
    application = get_wsgi_application()
    # Load every view now: once, before the server forks, and so that a fault stops the start and not a first request.
    get_resolver().url_patterns  # noqa: B018
