"""Recipes: listing, saving, exporting and qualifying."""

from collections.abc import Mapping
from typing import IO, Any

from django.http import HttpResponse
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import serializers
from rest_framework.parsers import BaseParser
from rest_framework.request import Request
from rest_framework.response import Response

from console.api.base import ApiView, ListView
from console.api.deletion import ForceSerializer, is_forced
from console.api.requests import JSONParser
from console.api.runs import RunSerializer, RunView
from console.downloads import recipe_response
from recipes.actions.deletion import delete, remove_recipe
from recipes.actions.launch import qualify
from recipes.actions.team_recipes import save_recipe
from recipes.building.choices import MAX_FILE_BYTES, RecipeChoices, read_recipe_file
from recipes.compile import largest_task_count
from recipes.definition import Recipe
from recipes.queries.availability import availability_on
from recipes.queries.recipes import get_recipe, recipes_of, versions_of
from recipes.requests import Qualifying


class RecipeFileParser(BaseParser):
    media_type = "application/toml"

    def parse(
        self, stream: IO[Any], media_type: str | None = None, parser_context: Mapping[str, Any] | None = None
    ) -> Any:
        return read_recipe_file(stream.read(MAX_FILE_BYTES + 1))


class QualificationSerializer(serializers.Serializer):
    passed = serializers.BooleanField()
    checks = serializers.ListField(child=serializers.DictField())
    report = serializers.DictField(allow_null=True, help_text="The speeds that estimates use.")
    recipe_digest = serializers.CharField(source="managed.recipe_digest")
    runtime_digest = serializers.CharField(source="managed.runtime_digest")
    created_at = serializers.DateTimeField()


class RecipeSerializer(serializers.Serializer):
    id = serializers.CharField(help_text="That of a team's recipe ends in `@` and its version.")
    shipped = serializers.BooleanField(help_text="False for one that the team built.")
    title = serializers.CharField()
    summary = serializers.CharField()
    digest = serializers.CharField()
    available = serializers.BooleanField()
    unavailable_reason = serializers.CharField(allow_null=True)
    launchable = serializers.BooleanField(help_text="Also true when a launch would first wait for a qualification.")
    qualification = QualificationSerializer(allow_null=True)
    model = serializers.DictField()
    environment = serializers.DictField()
    grader = serializers.DictField()
    prompt = serializers.DictField()
    environments = serializers.ListField(
        child=serializers.DictField(), default=list, help_text="Of a mix. The three fields above are the first one's."
    )
    guards = serializers.ListField(child=serializers.DictField(), default=list)
    validation = serializers.DictField(allow_null=True)
    evaluation = serializers.DictField()
    trainer = serializers.DictField()
    warm_start = serializers.DictField(allow_null=True)
    distillation = serializers.DictField(allow_null=True)
    harnesses = serializers.DictField(allow_null=True)
    runtime = serializers.DictField()
    outputs = serializers.ListField(child=serializers.CharField())
    defaults = serializers.DictField()
    max_tasks = serializers.IntegerField()

    def to_representation(self, recipe: Recipe) -> dict[str, Any]:
        availability = availability_on(recipe, self.context.get("cluster"))
        derived = {
            "digest": recipe.digest,
            "evaluation": dict(recipe.evaluation),
            "shipped": recipe.team is None,
            "available": availability.available,
            "unavailable_reason": availability.reason,
            "launchable": availability.launchable,
            "qualification": availability.qualification,
            "max_tasks": largest_task_count(recipe),
        }
        return super().to_representation(recipe.in_full() | derived)


class Recipes(ListView):
    serializer_class = RecipeSerializer
    filter_backends = ()
    parser_classes = (JSONParser, RecipeFileParser)

    def get_queryset(self) -> Any:
        return recipes_of(self.member.team)

    @extend_schema(request={"application/json": RecipeChoices}, responses=dict.fromkeys((200, 201), RecipeSerializer))
    def post(self, request: Request) -> Response:
        """Save the next version of a team's recipe. It is 200 if the newest is the same already.

        A recipe's file may be sent as it is, as `application/toml`.
        """
        recipe, is_new = save_recipe(self.member, self.body)
        return Response(RecipeSerializer(recipe).data, 201 if is_new else 200)


class RecipeDetail(ApiView):
    @extend_schema(
        responses=RecipeSerializer,
        parameters=[OpenApiParameter("cluster", description="Give its availability there, and not on the workers.")],
    )
    def get(self, request: Request, recipe_id: str) -> Response:
        context = {"cluster": request.query_params.get("cluster") or None}
        return Response(RecipeSerializer(get_recipe(self.member, recipe_id), context=context).data)

    @extend_schema(parameters=[ForceSerializer], responses={204: None})
    def delete(self, request: Request, recipe_id: str) -> Response:
        """Remove all versions of a team's recipe. Without `force`, one that has runs is only left out of lists."""
        recipe = get_recipe(self.member, recipe_id)
        if is_forced(request):
            delete(self.member, recipe, force=True)
        else:
            remove_recipe(self.member, recipe)
        return Response(status=204)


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


class Qualify(RunView):
    @extend_schema(request=Qualifying, responses={201: RunSerializer})
    def post(self, request: Request, recipe_id: str) -> Response:
        """Start the small real run that makes the recipe available, or return the one that is under way."""
        return self.show(qualify(self.member, get_recipe(self.member, recipe_id), self.body), 201)
