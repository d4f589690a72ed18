from typing import Any

from drf_spectacular.utils import extend_schema, extend_schema_field
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from console.api.base import ApiView
from environments.check.replies import tally
from recipes.actions.grader_checks import CheckRequest, check_grader, get_grader_check
from recipes.models import GraderCheck


class GradedReplySerializer(serializers.Serializer):
    outcome = serializers.CharField()
    answer = serializers.CharField(allow_null=True, allow_blank=True)
    reason = serializers.CharField()
    reward = serializers.FloatField(allow_null=True)
    known = serializers.CharField(allow_null=True, help_text="The outcome that was sent with the reply.")


class GraderCheckSerializer(serializers.Serializer):
    id = serializers.UUIDField()
    status = serializers.CharField(help_text="`working`: ask again shortly. `done` has results, `failed` a problem.")
    problem = serializers.CharField(allow_null=True)
    counts = serializers.SerializerMethodField()
    results = GradedReplySerializer(many=True, allow_null=True, help_text="In the order of the replies.")

    @extend_schema_field(serializers.DictField(child=serializers.IntegerField(), allow_null=True))
    def get_counts(self, check: GraderCheck) -> dict[str, int] | None:
        return check.results and tally(check.results)


class GraderChecks(ApiView):
    @extend_schema(request=CheckRequest, responses={201: GraderCheckSerializer})
    def post(self, request: Request) -> Response:
        """Try a grader on many replies. This takes the place of your last check."""
        return Response(GraderCheckSerializer(check_grader(self.member, self.body)).data, 201)


class GraderCheckDetail(ApiView):
    @extend_schema(responses=GraderCheckSerializer)
    def get(self, request: Request, **path: Any) -> Response:
        return Response(GraderCheckSerializer(get_grader_check(self.member, path["check_id"])).data)
