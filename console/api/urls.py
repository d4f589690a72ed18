from django.urls import include, path, re_path
from django.views.generic import TemplateView
from drf_spectacular.views import SpectacularJSONAPIView

from console.api.problems import no_such_route

AREAS = (
    "runs",
    "external",
    "evidence",
    "harbor",
    "results",
    "deletion",
    "recipes",
    "catalog",
    "tasks",
    "workers",
    "teams",
)

app_name = "api"
urlpatterns = [
    *(path("", include(f"console.api.{area}.urls")) for area in AREAS),
    path("schema/", SpectacularJSONAPIView.as_view(authentication_classes=[]), name="schema"),
    path("docs/", TemplateView.as_view(template_name="api/docs.html"), name="docs"),
    re_path(r"", no_such_route, name="no-such-route"),
]
