from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from console.api.base import ApiView, idempotent
from recipes.actions.plays import close_play, make_move, open_play
from recipes.play_format import Move, PlayRequest
from recipes.queries.plays import answered, get_play


class JudgementSerializer(serializers.Serializer):
    outcome = serializers.CharField()
    reward = serializers.FloatField(allow_null=True)
    answer = serializers.CharField(allow_null=True)
    expected = serializers.CharField(allow_null=True)
    reason = serializers.CharField(allow_blank=True)


class PlaySerializer(serializers.Serializer):
    id = serializers.UUIDField()
    environment = serializers.CharField(allow_null=True)
    recipe = serializers.CharField(allow_null=True)
    status = serializers.CharField(help_text="`working`: ask again shortly. `ready` for a move. `closed` for good.")
    reason = serializers.CharField(allow_null=True, help_text="Why it is closed.")
    task_number = serializers.IntegerField()
    messages = serializers.ListField(child=serializers.DictField())
    tools = serializers.ListField(child=serializers.DictField())
    note = serializers.CharField(allow_null=True, help_text="Why the last move could not be made.")
    judgement = JudgementSerializer(allow_null=True, help_text="Null until the episode ends.")


class Plays(ApiView):
    @extend_schema(request=PlayRequest, responses={201: PlaySerializer})
    @idempotent
    def post(self, request: Request) -> Response:
        """Try an environment's tasks yourself. This takes the place of your last play."""
        return Response(PlaySerializer(open_play(self.member, self.body)).data, 201)


class PlayDetail(ApiView):
    @extend_schema(responses=PlaySerializer)
    def get(self, request: Request, **path: Any) -> Response:
        return Response(PlaySerializer(get_play(self.member, path["play_id"])).data)

    @extend_schema(responses={204: None})
    def delete(self, request: Request, **path: Any) -> Response:
        close_play(self.member, get_play(self.member, path["play_id"]))
        return Response(status=204)


class Moves(ApiView):
    @extend_schema(request=Move, responses=PlaySerializer)
    @idempotent
    def post(self, request: Request, **path: Any) -> Response:
        """Make a move. This waits a moment for the environment's answer."""
        play = make_move(self.member, get_play(self.member, path["play_id"]), self.body)
        return Response(PlaySerializer(answered(play)).data)
