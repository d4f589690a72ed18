from typing import Any

from django.db.models import QuerySet
from rest_framework.pagination import BasePagination
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.utils.urls import replace_query_param

from console.api.parameters import whole_number
from console.paging import page_of

DEFAULT_ROWS = 100
MOST_ROWS = 1000


class KeysetPagination(BasePagination):
    """A list that is not a queryset is short, and comes whole."""

    def paginate_queryset(self, queryset: Any, request: Request, view: Any = None) -> list[Any]:
        size = whole_number(request, "limit", DEFAULT_ROWS, least=1, most=MOST_ROWS)
        self._next: str | None = None
        if not isinstance(queryset, QuerySet):
            return list(queryset)
        page = page_of(queryset, request.query_params.get("cursor"), size, unique=view.ordering_is_unique)
        self._next = page.next_cursor and replace_query_param(request.build_absolute_uri(), "cursor", page.next_cursor)
        return page.rows

    def get_paginated_response(self, data: Any) -> Response:
        return Response({"results": data, "next": self._next})

    def get_paginated_response_schema(self, schema: Any) -> dict[str, Any]:
        properties = {"results": schema, "next": {"type": ["string", "null"]}}
        return {"type": "object", "required": list(properties), "properties": properties}

    def get_schema_operation_parameters(self, view: Any) -> list[dict[str, Any]]:
        limit = {"type": "integer", "minimum": 1, "maximum": MOST_ROWS, "default": DEFAULT_ROWS}
        return [
            {"name": "cursor", "in": "query", "description": "Taken from `next`.", "schema": {"type": "string"}},
            {"name": "limit", "in": "query", "description": "Rows on a page.", "schema": limit},
        ]
