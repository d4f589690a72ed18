import re
from contextlib import suppress
from functools import cached_property
from typing import Any

from django.shortcuts import get_object_or_404
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from console.api.external.bodies import LengthRequired, RawBody
from console.api.parameters import whole_number
from console.api.runs.base import RunView
from console.api.runs.serializers import RunSerializer
from heldout.capture.lines import FileSplitter
from recipes.actions.conclude import conclude_for_answer
from recipes.regrade import regrader
from runs.actions.external import Finish, finish, heartbeat
from runs.actions.external.losses import note_gap, note_late_results, note_refused_batch
from runs.actions.external.presence import require_reporter
from runs.actions.external.reports import Piece, take_events, take_log
from runs.actions.masking import masker_for
from runs.models import Run
from runs.protocol.batches import array_elements
from runs.protocol.vocabulary import Status
from runs.queries.access import bare_runs_of
from teams.refusals import Conflict, Refused, TooLarge
from teams.validation import validated

MAX_BATCH_MIB = 64
MAX_BATCH_EVENTS = 100_000
MAX_LOG_MIB = 16
JSON_LINES = "application/x-ndjson"
SPOOL = [
    OpenApiParameter("spool", description="Names a stream of the sender's, so that bytes sent twice count once."),
    OpenApiParameter("offset", int, description="Where in that stream the body begins."),
]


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


class _Reporting(RunView):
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


class Events(_Reporting):
    @extend_schema(
        request={"application/json": {"type": "array", "items": {"type": "object"}}, JSON_LINES: OpenApiTypes.STR},
        responses=ReceiptSerializer,
        parameters=SPOOL,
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


class LogText(_Reporting):
    @extend_schema(
        request={"text/plain": OpenApiTypes.STR},
        responses=PositionSerializer,
        parameters=[*SPOOL, OpenApiParameter("more", bool, description="The stream goes on after this body.")],
    )
    def post(self, request: Request, **path: Any) -> Response:
        """Add up to 16 MiB to an external run's log. The team's secrets are masked."""
        piece = self.piece("A piece of the log", MAX_LOG_MIB)
        take_log(self.member, self.run, piece, more=request.query_params.get("more") == "true")
        return Response(_position(piece))


class Heartbeat(_Reporting):
    @extend_schema(request=None, responses=PulseSerializer)
    def post(self, request: Request, **path: Any) -> Response:
        """Keep an external run from being marked lost, and learn whether it should stop."""
        run = heartbeat(self.member, self.run)
        return Response({"status": run.status, "stop": run.stop_requested is not None})


class FinishRun(_Reporting):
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
