from typing import Any

from drf_spectacular import openapi
from rest_framework.mixins import ListModelMixin

from console.api.problems import MEDIA_TYPE, ProblemSerializer


class AutoSchema(openapi.AutoSchema):
    """Adds the errors that every route can give."""

    def _get_response_bodies(self, direction: Any = "response") -> dict[str, Any]:
        content = {MEDIA_TYPE: {"schema": self.resolve_serializer(ProblemSerializer, "response").ref}}
        errors = {
            "4XX": {"description": "The request was refused; `detail` says why.", "content": content},
            "503": {"description": "The database is not answering.", "content": content},
        }
        return super()._get_response_bodies(direction) | errors

    def _is_list_view(self, serializer: Any = None) -> bool:
        # The library guesses from the path, and would take `runs/ID/comparison/` for a list.
        return self.method == "GET" and isinstance(self.view, ListModelMixin)

    def get_summary(self) -> str:
        return self.get_description().partition(". ")[0].rstrip(".").replace("`", "")

    def get_description(self) -> str:  # type: ignore[override]
        """The view's own docstring. Those of its base classes are for developers, and are left out."""
        handler = type(self.view).__dict__.get(self.method.lower())
        return " ".join(((handler and handler.__doc__) or type(self.view).__doc__ or "").split())
