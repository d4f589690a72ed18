from decimal import Decimal
from typing import Any

from django.db.models import QuerySet
from drf_spectacular.utils import OpenApiExample, OpenApiParameter, PolymorphicProxySerializer, extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from console.api.base import ApiView, ListView
from console.api.fields import MoneyField
from console.api.problems import FieldProblemSerializer
from console.api.runs.base import RunView
from console.api.runs.serializers import RunSerializer
from console.filters.runs import RunFilter
from recipes.actions.launch import launch, resume
from recipes.queries.preview import CHANGED_SHARE, preview
from recipes.requests import CandidateLaunch, CommandLaunch, ExternalLaunch, Limits, RecipeLaunch
from runs.models import Run
from runs.queries.access import runs_of
from teams.models import Role

_KINDS: list[Any] = [RecipeLaunch, CommandLaunch, ExternalLaunch, CandidateLaunch]
LAUNCH = PolymorphicProxySerializer("Launch", _KINDS, resource_type_field_name=None, many=False)
EXAMPLES = [
    OpenApiExample("A recipe", {"recipe": "arithmetic-135m", "spending_limit": "1.00"}, request_only=True),
    OpenApiExample("A command", {"command": ["echo", "hello"], "spending_limit": "1.00"}, request_only=True),
    OpenApiExample("An external run", {"external": True}, request_only=True),
]
IDEMPOTENCY_KEY = OpenApiParameter(
    "Idempotency-Key",
    location=OpenApiParameter.HEADER,
    description="With a key that the team has used before: the same run, or 409 if the body differs.",
)


class EstimateSerializer(serializers.Serializer):
    seconds = serializers.FloatField()
    cost = MoneyField()
    price_per_hour = MoneyField()
    hardware = serializers.CharField(help_text="Where the speeds were measured.")
    finished_runs = serializers.IntegerField(help_text="How many it comes from. With none, the qualification does.")


class DetectableEffectSerializer(serializers.Serializer):
    difference = serializers.FloatField(allow_null=True, help_text="Null when the tasks are too few to detect any.")
    tasks = serializers.IntegerField()
    power = serializers.FloatField()
    changed_share = serializers.FloatField()
    look = serializers.IntegerField(help_text="Which look at these tasks the launch's last run would be.")
    assumption = serializers.CharField()


class PreviewSerializer(serializers.Serializer):
    blockers = FieldProblemSerializer(many=True)
    notes = serializers.ListField(child=serializers.CharField())
    estimate = EstimateSerializer(allow_null=True)
    detectable_effect = DetectableEffectSerializer(allow_null=True)
    reserves = MoneyField(allow_null=True)
    waiting_for = serializers.CharField(allow_null=True)


class AssumptionSerializer(serializers.Serializer):
    changed_share = serializers.DecimalField(
        max_digits=None,
        decimal_places=None,
        min_value=Decimal("0.001"),
        max_value=1,
        default=Decimal(str(CHANGED_SHARE)),
        help_text="The share of tasks assumed to change outcome.",
    )


class Runs(ListView, RunView):
    """The team's runs, newest first."""

    queryset = Run.objects.none()
    serializer_class = RunSerializer
    filterset_class = RunFilter

    def get_queryset(self) -> QuerySet[Run]:
        return runs_of(self.member).defer("spec")

    @extend_schema(request=LAUNCH, responses={201: RunSerializer}, parameters=[IDEMPOTENCY_KEY], examples=EXAMPLES)
    def post(self, request: Request) -> Response:
        """Launch a recipe, a command, an external run or an evaluation. The launch reserves its spending limit."""
        return self.show(launch(self.member, self.body, self.idempotency_key), 201)


class Preview(ApiView):
    write_role = Role.VIEWER

    @extend_schema(request=LAUNCH, responses=PreviewSerializer, parameters=[AssumptionSerializer], examples=EXAMPLES)
    def post(self, request: Request) -> Response:
        """What a launch would cost, what it could detect and what stands in its way. Allocates nothing."""
        assumption = AssumptionSerializer(data=request.query_params)
        assumption.is_valid(raise_exception=True)
        changed_share = float(assumption.validated_data["changed_share"])
        return Response(PreviewSerializer(preview(self.member, self.body, changed_share)).data)


class Resume(RunView):
    @extend_schema(request=Limits, responses={201: RunSerializer}, parameters=[IDEMPOTENCY_KEY])
    def post(self, request: Request, **path: Any) -> Response:
        """Start a new, linked run with this one's outputs. Limits left out are kept; a null `time_limit` is none."""
        return self.show(resume(self.member, self.run, self.body, self.idempotency_key), 201)
