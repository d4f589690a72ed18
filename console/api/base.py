import json
from collections.abc import Callable
from decimal import Decimal
from functools import wraps
from typing import Any, cast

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


# MERGED base.py:
class ApiView(GenericAPIView):
    # The least role for anything but reading. An action may ask for more.
    write_role = Role.MEMBER
    # Whether a list's ordering already tells every row from every other.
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
    """For a route that would otherwise create a second thing when a client repeats it. Launches have their own way."""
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


# MERGED fields.py:
@extend_schema_field({"type": "string", "description": "US dollars, as a decimal.", "examples": ["0.0123"]})
class MoneyField(serializers.Field):
    def to_representation(self, value: Decimal) -> str:
        return money_text(value)


@extend_schema_field({"type": ["number", "string"], "description": "NaN, Infinity and -Infinity come as strings."})
class AnyNumberField(serializers.Field):
    def to_representation(self, value: float) -> float | str:
        return json_number(value)
