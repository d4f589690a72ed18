"""Every error of the API, as RFC 9457 problem details."""

import logging
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

from django.core.exceptions import SuspiciousOperation
from django.db import InterfaceError, OperationalError
from django.http import Http404, HttpRequest, JsonResponse
from django.views.decorators.csrf import csrf_exempt
from rest_framework import exceptions, serializers

from runs.actions.storage import StorageFull, StorageUnavailable, is_disk_full
from teams.refusals import Refused
from teams.validation import label_of

MEDIA_TYPE = "application/problem+json"
logger = logging.getLogger(__name__)


class FieldProblemSerializer(serializers.Serializer):
    field = serializers.CharField(allow_null=True)
    detail = serializers.CharField(source="message")


class ProblemSerializer(serializers.Serializer):
    type = serializers.CharField()
    title = serializers.CharField()
    status = serializers.IntegerField()
    detail = serializers.CharField()
    field = serializers.CharField(allow_null=True, help_text="The field at fault, with dots between levels.")

    def get_fields(self) -> dict[str, serializers.Field]:
        # A serializer has an `errors` of its own, so this one cannot be declared as an attribute.
        return super().get_fields() | {"errors": FieldProblemSerializer(many=True)}


def problem(status: int, refusals: list[Refused], headers: dict[str, str] | None = None) -> JsonResponse:
    body = {
        "type": "about:blank",
        "title": HTTPStatus(status).phrase,
        "status": status,
        "detail": refusals[0].message,
        "field": refusals[0].field,
        "errors": FieldProblemSerializer(refusals, many=True).data,
    }
    return JsonResponse(body, status=status, content_type=MEDIA_TYPE, headers=headers)


def handle_exception(error: Exception, context: dict[str, Any]) -> JsonResponse | None:
    if is_disk_full(error):
        error = StorageFull()
    if isinstance(error, Refused):
        return problem(error.status, error.problems)
    if isinstance(error, Http404):
        return problem(404, [Refused("There is no such object in this token's team.")])
    if isinstance(error, exceptions.ValidationError):
        return problem(400, list(_flattened(error.detail, None)))
    if isinstance(error, exceptions.NotAuthenticated | exceptions.AuthenticationFailed):
        advice = "Send an API token as `Authorization: Bearer TOKEN`."
        return problem(401, [Refused(f"{error.detail} {advice}")], {"WWW-Authenticate": "Bearer"})
    if isinstance(error, exceptions.APIException):
        return problem(error.status_code, [Refused(str(error.detail))])
    if isinstance(error, SuspiciousOperation):
        return problem(400, [Refused(str(error))])
    if isinstance(error, OperationalError | InterfaceError):
        logger.warning("The database did not answer: %s", error)
        return problem(503, [Refused("The database is not answering. Try again shortly.")], {"Retry-After": "2"})
    if isinstance(error, StorageUnavailable):
        logger.warning("The storage did not answer: %s", error)
        return problem(503, [Refused("The storage is not answering. Try again shortly.")], {"Retry-After": "2"})
    return None


@csrf_exempt
def no_such_route(request: HttpRequest) -> JsonResponse:
    return problem(404, [Refused("The API has no such route. Routes end in a slash, and ids are UUIDs.")])


def _flattened(detail: Any, field: str | None) -> Iterator[Refused]:
    if isinstance(detail, dict):
        for name, inner in detail.items():
            yield from _flattened(inner, f"{field}.{name}" if field else name)
    elif isinstance(detail, list):
        for inner in detail:
            yield from _flattened(inner, field)
    else:
        yield Refused(f"{label_of(field.split('.'))}: {detail}" if field else str(detail), field)
