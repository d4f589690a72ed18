"""A chat with a run's base and trained model."""

from typing import Any

from django.db.models import QuerySet
from django.shortcuts import get_object_or_404
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import OpenApiParameter, extend_schema, extend_schema_view
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from console.api.base import ListView, idempotent
from console.api.runs import IDEMPOTENCY_KEY, RunSerializer, RunView
from recipes.actions.chats import NewChat, NewTurn, ask, conversation_of, start_chat
from recipes.actions.conclude import checked
from recipes.models import ChatTurn


class SideReplySerializer(serializers.Serializer):
    text = serializers.CharField(allow_null=True, allow_blank=True)
    tokens = serializers.IntegerField(allow_null=True)
    truncated = serializers.BooleanField(allow_null=True)
    seconds = serializers.FloatField(allow_null=True)
    error = serializers.CharField(allow_null=True, help_text="Why there is no text.")


class ChatTurnSerializer(serializers.Serializer):
    id = serializers.IntegerField()
    conversation = serializers.UUIDField()
    chat = serializers.UUIDField(source="chat_id", allow_null=True, help_text="The run that holds the models.")
    environment = serializers.CharField(allow_blank=True)
    message = serializers.CharField()
    media = serializers.ListField(child=serializers.DictField(), help_text="Parts that name its images and sounds.")
    status = serializers.CharField(help_text="`waiting`, `answered`, or `unanswered` if a side will never reply.")
    base = SideReplySerializer(allow_null=True)
    trained = SideReplySerializer(allow_null=True)
    created_at = serializers.DateTimeField()


class Chats(RunView):
    @extend_schema(request=NewChat, responses={201: RunSerializer}, parameters=[IDEMPOTENCY_KEY])
    def post(self, request: Request, **path: Any) -> Response:
        """Start a billed run that holds the base and the trained model, or get the one that is under way."""
        return self.show(start_chat(self.member, checked(self.run), self.body, self.idempotency_key), 201)


@extend_schema_view(get=extend_schema(parameters=[OpenApiParameter("conversation", OpenApiTypes.UUID)]))
class Turns(ListView, RunView):
    """What has been asked in this run's chats, oldest first."""

    queryset = ChatTurn.objects.none()
    serializer_class = ChatTurnSerializer

    def get_queryset(self) -> QuerySet[ChatTurn]:
        return conversation_of(self.run, self.request.query_params.get("conversation"))

    @extend_schema(request=NewTurn, responses={201: ChatTurnSerializer})
    @idempotent
    def post(self, request: Request, **path: Any) -> Response:
        """Send both models a message. It needs a chat that is under way. Poll the turn until it is not `waiting`."""
        return Response(ChatTurnSerializer(ask(self.member, self.run, self.body)).data, 201)


class Turn(RunView):
    @extend_schema(responses=ChatTurnSerializer)
    def get(self, request: Request, turn_id: int, **path: Any) -> Response:
        return Response(ChatTurnSerializer(get_object_or_404(conversation_of(self.run), pk=turn_id)).data)
