import gc
import os

from django.core.wsgi import get_wsgi_application
from django.urls import get_resolver

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "console.settings")
application = get_wsgi_application()
# Load every view now: once, before the server forks, and so that a fault stops the start and not a first request.
get_resolver().url_patterns  # noqa: B018
# All that is loaded stays, so no later collection need walk through it.
gc.freeze()
