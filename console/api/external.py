"""What a client sends in: uploads, and an external run's events, log, outputs and heartbeat."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Any

from django.db.models import QuerySet
from django.shortcuts import get_object_or_404
from django.utils import timezone
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from console.api.base import BINARY_BODY, ListView
from console.api.outputs import OutputSerializer
from console.api.requests import MAX_FILE_MIB, LengthRequired, RawBody, whole_number
from console.api.runs import RunSerializer, RunView
from heldout.capture.lines import FileSplitter
from recipes.actions.conclude import conclude_for_answer
from recipes.regrade import regrader
from runs.actions.external import (
    Finish,
    Piece,
    finish,
    heartbeat,
    note_gap,
    note_late_results,
    note_refused_batch,
    require_reporter,
    take_events,
    take_log,
    take_output,
    withdraw_output,
)
from runs.actions.outputs import Origin, masker_for
from runs.actions.storage import store_upload
from runs.models import Run, Upload
from runs.protocol.parsing import array_elements
from runs.protocol.vocabulary import Status
from runs.queries.access import bare_runs_of
from teams.refusals import Conflict, Refused, TooLarge
from teams.validation import validated

PATH_PARAMETER = OpenApiParameter("path", required=True, description="Relative to the job's folder.")
MAX_BATCH_MIB = 64
MAX_BATCH_EVENTS = 100_000
MAX_LOG_MIB = 16
JSON_LINES = "application/x-ndjson"
SPOOL_PARAMETERS = [
    OpenApiParameter("spool", description="Names a stream of the sender's, so that bytes sent twice count once."),
    OpenApiParameter("offset", int, description="Where in that stream the body begins."),
]


class UploadSerializer(serializers.Serializer):
    id = serializers.UUIDField()
    name = serializers.CharField(source="path")
    size = serializers.IntegerField()
    sha256 = serializers.CharField()
    created_at = serializers.DateTimeField()


class FileFactsSerializer(serializers.Serializer):
    """They help to tell a whole checkpoint from one that the job did not finish."""

    written_at = serializers.DateTimeField(required=False, help_text="The file's time of change. By default, now.")
    writing = serializers.BooleanField(required=False, help_text="The job has the file open for writing.")

    def validate_written_at(self, moment: datetime) -> datetime:
        """Clamped, since an implausible modification time is no reason to refuse a file."""
        return min(max(moment, datetime.fromtimestamp(0, UTC)), timezone.now() + timedelta(days=1))


class Uploads(ListView):
    """The team's uploads, newest first."""

    queryset = Upload.objects.none()
    serializer_class = UploadSerializer

    def get_queryset(self) -> QuerySet[Upload]:
        return self.member.team.uploads.order_by("-created_at")

    @extend_schema(
        request=BINARY_BODY,
        responses={201: UploadSerializer},
        parameters=[OpenApiParameter("name", required=True, description="The file's name, as a job sees it.")],
    )
    def post(self, request: Request) -> Response:
        """Store a code archive or an input of up to 64 GiB, for a launch to name."""
        body = RawBody(request, "An upload", MAX_FILE_MIB)
        upload = store_upload(self.member, request.query_params.get("name", ""), body, body.size)
        return Response(UploadSerializer(upload).data, 201)


class OutputFile(RunView):
    @extend_schema(request=BINARY_BODY, responses=OutputSerializer, parameters=[PATH_PARAMETER, FileFactsSerializer])
    def put(self, request: Request, **path: Any) -> Response:
        """Store or replace an external run's output, of up to 64 GiB."""
        run, body = self.run, RawBody(request, "An output", MAX_FILE_MIB)
        facts = FileFactsSerializer(data=request.query_params.dict())
        facts.is_valid(raise_exception=True)
        origin = Origin(body.size, secrets=[self.token], **facts.validated_data)
        output = take_output(self.member, run, request.query_params.get("path", ""), body, origin)
        return Response(OutputSerializer(output, context={"request": request}).data)

    @extend_schema(responses={204: None}, parameters=[PATH_PARAMETER])
    def delete(self, request: Request, **path: Any) -> Response:
        """Remove an output of an external run that has not finished, such as an old checkpoint."""
        withdraw_output(self.member, self.run, request.query_params.get("path", ""))
        return Response(status=204)


class PositionSerializer(serializers.Serializer):
    position = serializers.IntegerField(required=False, help_text="With `spool`: the offset to go on from.")


class RejectedSerializer(serializers.Serializer):
    index = serializers.IntegerField()
    error = serializers.CharField()


class ReceiptSerializer(PositionSerializer):
    accepted = serializers.IntegerField()
    duplicates = serializers.IntegerField()
    rejected = RejectedSerializer(many=True)


class PulseSerializer(serializers.Serializer):
    status = serializers.ChoiceField(list(Status))
    stop = serializers.BooleanField(help_text="Someone has pressed Stop.")


class _ReportingView(RunView):
    @cached_property
    def run(self) -> Run:
        """Every action here reads the run again, under its lock."""
        return get_object_or_404(bare_runs_of(self.member).only("kind"), pk=self.kwargs["run_id"])

    def piece(self, what: str, limit_mib: int) -> Piece:
        require_reporter(self.member, self.run)
        spool = self.request.query_params.get("spool")
        if spool is not None and not re.fullmatch(r"[!-~]{1,200}", spool):
            raise Refused("spool must be 1 to 200 ASCII characters, without spaces.", "spool")
        offset = whole_number(self.request, "offset", 0, most=2**62)
        return Piece(RawBody(self.request, what, limit_mib).whole(), self.token, spool, offset)


class Events(_ReportingView):
    @extend_schema(
        request={"application/json": {"type": "array", "items": {"type": "object"}}, JSON_LINES: OpenApiTypes.STR},
        responses=ReceiptSerializer,
        parameters=SPOOL_PARAMETERS,
    )
    def post(self, request: Request, **path: Any) -> Response:
        """An external run's events: up to 100,000 in 64 MiB. One bad event never costs its neighbours."""
        try:
            piece = self.piece("A batch of events", MAX_BATCH_MIB)
        except (TooLarge, LengthRequired):
            note_refused_batch(self.run, None)
            raise
        try:
            note_gap(self.run, piece)
            report = take_events(self.member, self.run, piece, self._split)
        except Conflict:
            with suppress(Refused):
                lines = masker_for(self.member.team_id, piece.token).events(self._split(piece.data))
                note_late_results(self.run, lines, regrader)
            raise
        except Refused:
            note_refused_batch(self.run, piece.data)
            raise
        return Response(vars(report) | _position(piece))

    def _split(self, body: bytes) -> list[bytes]:
        try:
            as_lines = self.request.content_type.startswith(JSON_LINES)
            events = _lines(body) if as_lines else array_elements(body, MAX_BATCH_EVENTS)
        except ValueError as error:
            raise Refused(str(error)) from None
        if len(events) > MAX_BATCH_EVENTS:
            raise TooLarge(f"A batch is limited to {MAX_BATCH_EVENTS:,} events. Send them in several.")
        return events


class LogText(_ReportingView):
    @extend_schema(
        request={"text/plain": OpenApiTypes.STR},
        responses=PositionSerializer,
        parameters=[
            *SPOOL_PARAMETERS,
            OpenApiParameter("more", bool, description="The stream goes on after this body."),
        ],
    )
    def post(self, request: Request, **path: Any) -> Response:
        """Add up to 16 MiB to an external run's log. The team's secrets are masked."""
        piece = self.piece("A piece of the log", MAX_LOG_MIB)
        take_log(self.member, self.run, piece, more=request.query_params.get("more") == "true")
        return Response(_position(piece))


class Heartbeat(_ReportingView):
    @extend_schema(request=None, responses=PulseSerializer)
    def post(self, request: Request, **path: Any) -> Response:
        """Keep an external run from being marked lost, and learn whether it should stop."""
        run = heartbeat(self.member, self.run)
        return Response({"status": run.status, "stop": run.stop_requested is not None})


class FinishRun(_ReportingView):
    @extend_schema(request=Finish, responses=RunSerializer)
    def post(self, request: Request, **path: Any) -> Response:
        """End an external run and seal its evidence. Later events get 409."""
        finish(self.member, self.run, validated(Finish, self.body), self.token)
        conclude_for_answer(self.run.id)
        return self.show(self.run)


def _lines(body: bytes) -> list[bytes]:
    events: list[bytes] = []
    splitter = FileSplitter(events.append)
    splitter.feed(body)
    splitter.close()
    return events


def _position(piece: Piece) -> dict[str, int]:
    return {} if piece.position is None else {"position": piece.position}
