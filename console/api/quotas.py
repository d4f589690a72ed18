"""The quotas that the operator sets for teams."""

from typing import Any
from uuid import UUID

from django.db.models import QuerySet
from django.shortcuts import get_object_or_404
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from console.api.base import ApiView, ListView, MoneyField
from runs.actions.quotas import QuotaChanges, set_quota
from runs.queries.quotas import teams_with_quotas
from runs.queries.spending import standing_of
from teams.models import Role, Team


class QuotaSerializer(serializers.Serializer):
    team = serializers.UUIDField(source="team.id")
    team_name = serializers.CharField(source="team.name")
    monthly_spending = MoneyField(source="quota.monthly_spending", allow_null=True)
    gpus = serializers.IntegerField(source="quota.gpus", allow_null=True, help_text="At once.")
    runs = serializers.IntegerField(source="quota.runs", allow_null=True, help_text="At once.")
    spent = MoneyField(source="spending.spent", help_text="In this calendar month (UTC).")
    reserved = MoneyField(source="spending.reserved")
    gpus_in_use = serializers.IntegerField(source="use.gpus")
    runs_in_use = serializers.IntegerField(source="use.runs")

    def to_representation(self, team: Team) -> Any:
        return super().to_representation(standing_of(team))


class Quotas(ListView):
    """Every team's for owners of the operator's team, and otherwise the token's own. Null is no limit."""

    queryset = Team.objects.none()
    serializer_class = QuotaSerializer

    def get_queryset(self) -> QuerySet[Team]:
        return teams_with_quotas(self.member)


class QuotaDetail(ApiView):
    write_role = Role.OWNER

    @extend_schema(request=QuotaChanges, responses=QuotaSerializer)
    def patch(self, request: Request, team_id: UUID) -> Response:
        """For owners of the operator's team. A field that is left out stays as it is, and null removes its limit."""
        team = get_object_or_404(teams_with_quotas(self.member), pk=team_id)
        set_quota(self.member, team, self.body)
        return Response(QuotaSerializer(team).data)
