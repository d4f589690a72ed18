"""A run's findings, a group side by side, one task across training, and the reward's parts."""

from typing import Any, get_args

from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from console.api.attempts import AttemptSerializer
from console.api.runs import RunView
from runs.protocol.vocabulary import Outcome, Phase
from runs.queries.access import get_attempt
from runs.queries.findings import Kind, findings_of
from runs.queries.groups import part_curves, side_by_side, task_history


class FindingExampleSerializer(serializers.Serializer):
    seq = serializers.IntegerField(help_text="Of the attempt.")
    task_id = serializers.CharField()
    environment = serializers.CharField(allow_null=True)
    step = serializers.IntegerField(allow_null=True)
    outcome = serializers.ChoiceField(list(Outcome), allow_null=True)
    reward = serializers.FloatField(allow_null=True)
    task = serializers.CharField(allow_null=True)
    excerpt = serializers.CharField(allow_null=True, help_text="Of the reply.")


class RunFindingSerializer(serializers.Serializer):
    kind = serializers.CharField(help_text=f"One of {', '.join(get_args(Kind))}.")
    title = serializers.CharField()
    message = serializers.CharField()
    text = serializers.CharField(allow_null=True, help_text="The phrase or the answer.")
    examples = FindingExampleSerializer(many=True)
    filters = serializers.DictField(child=serializers.CharField(), help_text="For `attempts/`, to list more examples.")


class FindingCheckSerializer(serializers.Serializer):
    name = serializers.CharField()
    result = serializers.CharField(help_text="found, clear, or unavailable where the run lacks what the check needs.")
    detail = serializers.CharField()


class FindingsSerializer(serializers.Serializer):
    results = RunFindingSerializer(many=True)
    checks = FindingCheckSerializer(many=True)
    attempts = serializers.IntegerField(help_text="The training attempts that there were when it looked.")


class GroupMemberSerializer(serializers.Serializer):
    attempt = AttemptSerializer()
    reply = serializers.CharField(allow_null=True, help_text="The last one, up to 20,000 characters.")
    advantage = serializers.FloatField(allow_null=True, help_text="The reward less the group's mean.")
    scaled_advantage = serializers.FloatField(allow_null=True, help_text="That, over the standard deviation plus 1e-4.")
    outranks_a_pass = serializers.BooleanField()


class GroupSerializer(serializers.Serializer):
    size = serializers.IntegerField()
    rewarded = serializers.IntegerField(help_text="Those that have a reward and are not errors.")
    mean_reward = serializers.FloatField(allow_null=True)
    reward_std = serializers.FloatField(allow_null=True)
    members = GroupMemberSerializer(many=True, help_text="Up to 128, the highest reward first.")


class VisitSerializer(serializers.Serializer):
    phase = serializers.ChoiceField(list(Phase))
    step = serializers.IntegerField(allow_null=True)
    attempts = serializers.IntegerField()
    passed = serializers.IntegerField()
    failed = serializers.IntegerField()
    errors = serializers.IntegerField()  # type: ignore[assignment]
    mean_reward = serializers.FloatField(allow_null=True)
    seq = serializers.IntegerField(help_text="Of the attempt with the highest reward.")
    reply = serializers.CharField(allow_null=True, help_text="How that attempt's reply begins.")


class TaskHistorySerializer(serializers.Serializer):
    task_id = serializers.CharField()
    environment = serializers.CharField(allow_null=True)
    task = serializers.CharField(allow_null=True)
    expected = serializers.CharField(allow_null=True)
    count = serializers.IntegerField(help_text="Of visits. Above 400, the list is evenly thinned.")
    visits = VisitSerializer(many=True, help_text="One for each phase and step.")


class PartCurveSerializer(serializers.Serializer):
    name = serializers.CharField()
    phase = serializers.ChoiceField(list(Phase))
    points = serializers.ListField(child=serializers.ListField(), help_text="Pairs of step and mean score.")


class PartCurvesSerializer(serializers.Serializer):
    results = PartCurveSerializer(many=True)


class Findings(RunView):
    @extend_schema(responses=FindingsSerializer)
    def get(self, request: Request, **path: Any) -> Response:
        """Signs that training rewards the wrong thing, and which checks could be made."""
        return Response(FindingsSerializer(findings_of(self.run)).data)


class Group(RunView):
    @extend_schema(responses=GroupSerializer)
    def get(self, request: Request, seq: int, **path: Any) -> Response:
        """The group of this attempt. Advantages are worked out from the reported rewards, as GRPO does."""
        return Response(GroupSerializer(side_by_side(self.run, get_attempt(self.run, seq))).data)


class TaskHistory(RunView):
    @extend_schema(
        responses=TaskHistorySerializer,
        parameters=[OpenApiParameter("task_id", required=True), OpenApiParameter("environment")],
    )
    def get(self, request: Request, **path: Any) -> Response:
        """One task at each step at which it was attempted."""
        query = request.query_params
        return Response(
            TaskHistorySerializer(task_history(self.run, query.get("task_id", ""), query.get("environment"))).data
        )


class RewardParts(RunView):
    @extend_schema(responses=PartCurvesSerializer)
    def get(self, request: Request, **path: Any) -> Response:
        """Each part's mean score by step, before weighting, at up to 400 steps of each phase."""
        return Response(PartCurvesSerializer({"results": part_curves(self.run)}).data)
