from collections.abc import Mapping
from typing import IO, Any

from django.http import HttpResponse
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import serializers
from rest_framework.parsers import BaseParser
from rest_framework.request import Request

from console.api.base import ApiView, ListView
from console.downloads import recipe_response
from recipes.building.files import MAX_FILE_BYTES, read_recipe_file
from recipes.queries.recipes import get_recipe, versions_of


class RecipeFileParser(BaseParser):
    media_type = "application/toml"

    def parse(
        self, stream: IO[Any], media_type: str | None = None, parser_context: Mapping[str, Any] | None = None
    ) -> Any:
        return read_recipe_file(stream.read(MAX_FILE_BYTES + 1))


class VersionSerializer(serializers.Serializer):
    id = serializers.CharField(source="recipe.id")
    version = serializers.IntegerField()
    digest = serializers.CharField(source="recipe.digest")
    created_by = serializers.CharField(source="created_by.username", allow_null=True)
    created_at = serializers.DateTimeField()


class Versions(ListView):
    """The versions of a team's recipe, newest first. A shipped recipe has none."""

    serializer_class = VersionSerializer
    filter_backends = ()

    def get_queryset(self) -> Any:
        return list(versions_of(self.member.team, get_recipe(self.member, self.kwargs["recipe_id"]).id))


class ExportRecipe(ApiView):
    @extend_schema(
        parameters=[OpenApiParameter("format", enum=["toml", "json"], default="toml")],
        responses={(200, "application/toml"): OpenApiTypes.STR, (200, "application/json"): OpenApiTypes.OBJECT},
    )
    def get(self, request: Request, recipe_id: str) -> HttpResponse:
        """The recipe as a file that `POST recipes/` reads."""
        return recipe_response(get_recipe(self.member, recipe_id), request.query_params.get("format"))
