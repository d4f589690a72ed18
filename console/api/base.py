"""The base views, fields and decorators of the API."""

import json
from collections.abc import Callable
from decimal import Decimal
from functools import wraps
from typing import Any, cast

from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import OpenApiParameter, extend_schema, extend_schema_field
from rest_framework import serializers
from rest_framework.generics import GenericAPIView
from rest_framework.mixins import ListModelMixin
from rest_framework.permissions import SAFE_METHODS
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.utils.encoders import JSONEncoder

from console.submissions import Once
from runs.protocol.spec import money_text
from runs.protocol.text import json_number
from teams.access import require_role
from teams.models import Membership, Role
from teams.refusals import Refused

BINARY_BODY = {"application/octet-stream": OpenApiTypes.BINARY}
BINARY_RESPONSE = {(200, "application/octet-stream"): OpenApiTypes.BINARY}


class ApiView(GenericAPIView):
    # The lowest role that may write. An action may require a higher one.
    write_role = Role.MEMBER
    # Whether a list's ordering is unique without the primary key.
    ordering_is_unique = False

    @property
    def member(self) -> Membership:
        return cast(Membership, self.request.auth)

    @property
    def token(self) -> str:
        return self.request.headers["Authorization"].split()[-1]

    @property
    def body(self) -> Any:
        """The decoded JSON; an empty object when the request has no body."""
        return {} if self.request.stream is None else self.request.data

    @property
    def idempotency_key(self) -> str | None:
        return self.request.headers.get("Idempotency-Key")

    def initial(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super().initial(request, *args, **kwargs)
        if "%00" in request.get_full_path():
            raise Refused("The address holds a NUL character.")
        if request.method not in SAFE_METHODS and request.method in self.allowed_methods:
            require_role(self.member, self.write_role)


class ListView(ListModelMixin, ApiView):
    """`get_queryset` gives an ordered queryset or a list; `serializer_class` describes a row."""

    def get(self, request: Request, *args: Any, **kwargs: Any) -> Response:
        return self.list(request)


def idempotent(post: Callable[..., Response]) -> Callable[..., Response]:
    """Replay the first response when a client repeats a POST with its Idempotency-Key. Launches store their own key."""
    description = "The same request with the same key gets the first answer again, and does nothing more."

    @extend_schema(parameters=[OpenApiParameter("Idempotency-Key", location="header", description=description)])
    @wraps(post)
    def once_for_each_key(view: ApiView, request: Request, **path: Any) -> Response:
        if not view.idempotency_key:
            return post(view, request, **path)
        with Once(request.headers["Authorization"], view.idempotency_key, request.path, view.body) as once:
            if page := once.earlier_page():
                return Response(*json.loads(page))
            response = post(view, request, **path)
            once.keep(request.path, json.dumps([response.data, response.status_code], cls=JSONEncoder).encode())
            return response

    return once_for_each_key


@extend_schema_field({"type": "string", "description": "US dollars, as a decimal.", "examples": ["0.0123"]})
class MoneyField(serializers.Field):
    def to_representation(self, value: Decimal) -> str:
        return money_text(value)


@extend_schema_field({"type": ["number", "string"], "description": "NaN, Infinity and -Infinity come as strings."})
class AnyNumberField(serializers.Field):
    def to_representation(self, value: float) -> float | str:
        return json_number(value)
