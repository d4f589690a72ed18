"""Deleting, and asking first what that would touch."""

from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from console.api.base import ApiView
from recipes.actions.deletion import delete
from recipes.queries.dependents import dependents_of, get_deletable


class ForceSerializer(serializers.Serializer):
    force = serializers.BooleanField(default=False, help_text="Go ahead although ended runs or a sweep depend on it.")


class DependentSerializer(serializers.Serializer):
    kind = serializers.CharField(help_text="`run`, `recipe` or `sweep`.")
    id = serializers.CharField(allow_null=True, help_text="Null for a row that stands for several.")
    name = serializers.CharField()
    effect = serializers.CharField()
    blocks = serializers.BooleanField(help_text="Then `force` does not help.")


class DependentsSerializer(serializers.Serializer):
    obstacle = serializers.CharField(allow_null=True, help_text="Why it cannot be deleted for now.")
    dependents = DependentSerializer(many=True)
    notes = serializers.ListField(child=serializers.CharField(), help_text="What goes with it, and what stays.")


def is_forced(request: Request) -> bool:
    asked = ForceSerializer(data=request.query_params)
    asked.is_valid(raise_exception=True)
    return bool(asked.validated_data["force"])


class DeleteView(ApiView):
    """Adds DELETE to an object's route."""

    @extend_schema(parameters=[ForceSerializer], responses={204: None})
    def delete(self, request: Request, **path: Any) -> Response:
        """Delete it and its files for good. 409 names what depends on it, as `dependents/` does beforehand."""
        delete(self.member, get_deletable(self.member, **path), force=is_forced(request))
        return Response(status=204)


class Dependents(ApiView):
    @extend_schema(responses=DependentsSerializer)
    def get(self, request: Request, **path: Any) -> Response:
        """What deleting it would touch."""
        found = dependents_of(self.member.team, get_deletable(self.member, **path))
        return Response(DependentsSerializer(found).data)
