"""Webhooks and their deliveries."""

from uuid import UUID

from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema
from pydantic import Field
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from console.api.base import ApiView, ListView, idempotent
from runs.actions.webhooks.manage import create_webhook, delete_webhook, send_test
from runs.models.webhook import Delivery, Shape, Topic, Webhook
from runs.queries.access import deliveries_of, get_webhook, webhooks_of
from teams.models import Role
from teams.validation import Body, validated


class WebhookSerializer(serializers.Serializer):
    id = serializers.UUIDField()
    name = serializers.CharField()
    origin = serializers.CharField(help_text="The rest of the URL may be a password, and is not returned.")
    shape = serializers.ChoiceField(Shape.choices)
    topics = serializers.ListField(child=serializers.ChoiceField(Topic.choices))
    created_at = serializers.DateTimeField()


class CreatedWebhookSerializer(WebhookSerializer):
    secret = serializers.CharField(help_text="The Standard Webhooks signing secret. It is not shown again.")


class DeliverySerializer(serializers.Serializer):
    id = serializers.UUIDField(help_text="Sent as the webhook-id header, and the same on every try.")
    topic = serializers.CharField()
    run = serializers.UUIDField(source="run_id", allow_null=True)
    status = serializers.CharField(help_text="pending, delivered or failed.")
    tries = serializers.IntegerField()
    response_status = serializers.IntegerField(allow_null=True)
    error = serializers.CharField(allow_null=True)
    next_try_at = serializers.DateTimeField(allow_null=True)
    created_at = serializers.DateTimeField()


class NewWebhook(Body):
    url: str = Field(description="Its host must be in the operator's HELDOUT_WEBHOOK_HOSTS.")
    name: str = ""
    shape: Shape = Shape.PLAIN
    topics: list[Topic] = Field(list(Topic), max_length=100)


class Webhooks(ListView):
    write_role = Role.OWNER
    queryset = Webhook.objects.none()
    serializer_class = WebhookSerializer

    def get_queryset(self) -> QuerySet[Webhook]:
        return webhooks_of(self.member)

    @extend_schema(request=NewWebhook, responses={201: CreatedWebhookSerializer})
    @idempotent
    def post(self, request: Request) -> Response:
        """For owners."""
        webhook, secret = create_webhook(self.member, **validated(NewWebhook, self.body).model_dump())
        return Response({**WebhookSerializer(webhook).data, "secret": secret}, status=201)


class WebhookDetail(ApiView):
    write_role = Role.OWNER

    @extend_schema(responses=WebhookSerializer)
    def get(self, request: Request, webhook_id: UUID) -> Response:
        return Response(WebhookSerializer(get_webhook(self.member, webhook_id)).data)

    @extend_schema(responses={204: None})
    def delete(self, request: Request, webhook_id: UUID) -> Response:
        delete_webhook(self.member, webhook_id)
        return Response(status=204)


class WebhookTest(ApiView):
    write_role = Role.OWNER

    @extend_schema(request=None, responses=DeliverySerializer)
    def post(self, request: Request, webhook_id: UUID) -> Response:
        """Send a test message now, once. The delivery says how it went."""
        return Response(DeliverySerializer(send_test(self.member, webhook_id)).data)


class Deliveries(ListView):
    """Newest first."""

    queryset = Delivery.objects.none()
    serializer_class = DeliverySerializer

    def get_queryset(self) -> QuerySet[Delivery]:
        return deliveries_of(get_webhook(self.member, self.kwargs["webhook_id"]))
