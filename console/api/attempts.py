"""A run's attempts and rejected events, as lists and as files."""

from functools import cached_property
from typing import Any

from django.db.models import QuerySet
from django.http.response import HttpResponseBase
from django_filters.utils import translate_validation
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from console import downloads
from console.api.base import ListView
from console.api.requests import next_page_url, page_size
from console.api.runs import RunView
from console.attempt_lists import AttemptFilter
from runs.models import Attempt, Rejection
from runs.protocol.vocabulary import Outcome, Phase
from runs.queries.access import get_attempt
from runs.queries.texts import with_texts


class AttemptSerializer(serializers.Serializer):
    seq = serializers.IntegerField(help_text="Its place in the order of arrival, and its id within the run.")
    phase = serializers.ChoiceField(list(Phase))
    task_id = serializers.CharField()
    attempt = serializers.IntegerField()
    step = serializers.IntegerField(allow_null=True)
    harness = serializers.CharField(allow_null=True)
    environment = serializers.CharField(allow_null=True)
    group = serializers.CharField(allow_null=True)
    source = serializers.CharField(allow_null=True)  # type: ignore[assignment]
    outcome = serializers.ChoiceField(list(Outcome), allow_null=True, help_text="Null while in progress.")
    reward = serializers.FloatField(allow_null=True)
    duration_ms = serializers.FloatField(allow_null=True)
    message = serializers.CharField(allow_null=True)
    note = serializers.CharField(allow_null=True, help_text="What the console changed, such as a dropped trace.")
    grading = serializers.DictField(allow_null=True)
    usage = serializers.DictField(allow_null=True, help_text="turns, tool_calls, prompt_tokens and completion_tokens.")
    reward_parts = serializers.DictField(child=serializers.FloatField(), allow_null=True, help_text="Before weighting.")
    has_trace = serializers.BooleanField()
    received_at = serializers.DateTimeField()


class ListedAttemptSerializer(AttemptSerializer):
    task = serializers.CharField(allow_null=True, help_text="How the task begins, from its grading or else its trace.")
    distinct_task = serializers.CharField(allow_null=True, help_text="Without an opening that other tasks share.")
    reply = serializers.CharField(allow_null=True, help_text="How the reply begins, if the grading names no task.")


class TracedAttemptSerializer(AttemptSerializer):
    trace = serializers.DictField(source="trace.content", allow_null=True)


class RejectionSerializer(serializers.Serializer):
    error = serializers.CharField()
    excerpt = serializers.CharField()
    received_at = serializers.DateTimeField()


TRANSCRIPTS = OpenApiParameter("transcripts", bool, description="Include each attempt's transcript.")


class _FilteredView(RunView):
    queryset = Attempt.objects.none()
    filterset_class = AttemptFilter

    @cached_property
    def filters(self) -> AttemptFilter:
        filters = AttemptFilter(self.request.query_params, self.run)
        if not filters.is_valid():
            raise translate_validation(filters.errors)
        return filters


class Attempts(ListView, _FilteredView):
    """Without their traces, and in order of arrival unless `ordering` asks for another."""

    serializer_class = ListedAttemptSerializer

    def list(self, request: Request, *args: Any, **kwargs: Any) -> Response:
        page = self.filters.listing.page(request.query_params.get("cursor"), page_size(request))
        rows = ListedAttemptSerializer(with_texts(self.run, page.rows), many=True).data
        return Response({"results": rows, "next": next_page_url(request, page.next_cursor)})


class AttemptDetail(RunView):
    @extend_schema(responses=TracedAttemptSerializer)
    def get(self, request: Request, seq: int, **path: Any) -> Response:
        return Response(TracedAttemptSerializer(get_attempt(self.run, seq)).data)


class AttemptsCsv(_FilteredView):
    @extend_schema(responses={(200, downloads.CSV): OpenApiTypes.STR}, filters=True, parameters=[TRANSCRIPTS])
    def get(self, request: Request, **path: Any) -> HttpResponseBase:
        """Text that a spreadsheet would take for a formula gets a leading apostrophe."""
        return downloads.csv_response(self.run, self.filters.qs, request.query_params.get("transcripts"))


class AttemptsJsonLines(_FilteredView):
    @extend_schema(responses={(200, downloads.JSON_LINES): OpenApiTypes.STR}, filters=True, parameters=[TRANSCRIPTS])
    def get(self, request: Request, **path: Any) -> HttpResponseBase:
        """One attempt a line, as in a bundle's results. A transcript is its `trace`."""
        return downloads.json_lines_response(self.run, self.filters.qs, request.query_params.get("transcripts"))


class Trajectory(RunView):
    @extend_schema(responses=OpenApiTypes.OBJECT)
    def get(self, request: Request, seq: int, **path: Any) -> HttpResponseBase:
        """An attempt's transcript in the Agent Trajectory Interchange Format."""
        return downloads.trajectory_response(self.run, seq)


class Trajectories(_FilteredView):
    @extend_schema(responses={(200, downloads.ZIP): OpenApiTypes.BINARY}, filters=True)
    def get(self, request: Request, **path: Any) -> HttpResponseBase:
        """One ATIF file for each attempt that has a transcript."""
        return downloads.trajectories_response(self.run, self.filters.qs)


class Rejections(ListView, RunView):
    """The first 1,000 events that were not accepted, each with its cause."""

    queryset = Rejection.objects.none()
    serializer_class = RejectionSerializer

    def get_queryset(self) -> QuerySet[Rejection]:
        return self.run.rejections.all()
