import sys

from django.http import HttpRequest, HttpResponse
from django.template.loader import render_to_string
from django.urls import include, path
from django.views.defaults import server_error

from runs.actions.storage import StorageFull, is_disk_full

urlpatterns = [
    path("api/v1/", include("console.api.urls")),
    path("", include("console.web.urls")),
    path("", include("console.web.probes")),
]


def handler500(request: HttpRequest) -> HttpResponse:
    """A form's file goes to a temporary folder before any view runs, and that disk can be full too."""
    if is_disk_full(sys.exception()):
        return HttpResponse(render_to_string("507.html", {"refusal": StorageFull()}), status=StorageFull.status)
    return server_error(request)
