"""Sweeps and their standings."""

from typing import Any
from uuid import UUID

from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from console.api.base import ApiView, ListView, MoneyField
from console.api.runs import TallySerializer
from recipes.actions.sweeps import stop_sweep
from recipes.models import Sweep
from recipes.queries.sweeps import get_sweep, standings_of, sweeps_of
from runs.protocol.vocabulary import Status


class SweepRunSerializer(serializers.Serializer):
    run = serializers.UUIDField(source="run.id")
    status = serializers.ChoiceField(list(Status), source="run.status")
    overrides = serializers.DictField(source="job.settings.overrides")
    cost = MoneyField(source="run.cost")
    spending_limit = MoneyField(source="run.spending_limit")


class SweepArmSerializer(SweepRunSerializer):
    validation = TallySerializer(allow_null=True, help_text="Null unless it succeeded and its evidence is sound.")
    absence = serializers.CharField(allow_null=True, help_text="Why it has ended without a score.")


class SweepSerializer(serializers.Serializer):
    id = serializers.UUIDField(source="sweep.id", help_text="That of the run which its launch returned.")
    name = serializers.CharField(source="sweep.name")
    recipe = serializers.CharField(source="winner.job.recipe.id")
    status = serializers.ChoiceField(list(Status), help_text="Running until all its runs have ended.")
    varied = serializers.ListField(child=serializers.CharField())
    validation_tasks = serializers.IntegerField(source="baseline.job.settings.tasks")
    baseline = SweepArmSerializer()
    arms = SweepArmSerializer(many=True)
    chosen = serializers.UUIDField(source="sweep.chosen_id", allow_null=True, help_text="The run of the arm that won.")
    decision = serializers.CharField(source="sweep.decision", allow_null=True, help_text="Why it won, or why none did.")
    winner = SweepRunSerializer(help_text="The run that scores the chosen arm on the held-out tasks.")
    cost = MoneyField()
    spending_limit = MoneyField()
    created_at = serializers.DateTimeField(source="sweep.created_at")

    def to_representation(self, sweep: Sweep) -> dict[str, Any]:
        return super().to_representation(standings_of(sweep))


class Sweeps(ListView):
    """The team's sweeps, newest first. A launch with several values for an override makes one."""

    queryset = Sweep.objects.none()
    serializer_class = SweepSerializer

    def get_queryset(self) -> QuerySet[Sweep]:
        return sweeps_of(self.member)


class SweepDetail(ApiView):
    @extend_schema(responses=SweepSerializer)
    def get(self, request: Request, sweep_id: UUID) -> Response:
        return Response(SweepSerializer(get_sweep(self.member, sweep_id)).data)


class StopSweep(ApiView):
    @extend_schema(request=None, responses=SweepSerializer)
    def post(self, request: Request, sweep_id: UUID) -> Response:
        """Stop all the sweep's runs. Asking again changes nothing."""
        sweep = get_sweep(self.member, sweep_id)
        stop_sweep(self.member, sweep)
        return Response(SweepSerializer(sweep).data)
