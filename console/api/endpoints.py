"""The OpenAI-compatible servers that a team can score, or have judge or teach."""

from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from console.api.base import ApiView, ListView, MoneyField, idempotent
from recipes.actions.endpoints import NewEndpoint, create_endpoint, delete_endpoint
from recipes.queries.endpoints import endpoints_of, get_endpoint
from teams.models import Endpoint


class EndpointSerializer(serializers.Serializer):
    name = serializers.CharField(help_text="A model is written endpoint:NAME.")
    url = serializers.CharField()
    model = serializers.CharField()
    has_key = serializers.BooleanField(help_text="The key itself is never returned.")
    secret_name = serializers.CharField(allow_null=True, help_text="The team's secret that holds the key, if one does.")
    input_price = MoneyField()
    output_price = MoneyField()
    created_at = serializers.DateTimeField()


class Endpoints(ListView):
    queryset = Endpoint.objects.none()
    serializer_class = EndpointSerializer

    def get_queryset(self) -> QuerySet[Endpoint]:
        return endpoints_of(self.member.team)

    @extend_schema(request=NewEndpoint, responses={201: EndpointSerializer})
    @idempotent
    def post(self, request: Request) -> Response:
        return Response(EndpointSerializer(create_endpoint(self.member, self.body)).data, status=201)


class EndpointDetail(ApiView):
    @extend_schema(responses=EndpointSerializer)
    def get(self, request: Request, endpoint_name: str) -> Response:
        return Response(EndpointSerializer(get_endpoint(self.member, endpoint_name)).data)

    @extend_schema(responses={204: None})
    def delete(self, request: Request, endpoint_name: str) -> Response:
        """Runs that have started keep using it, and queued ones fail."""
        delete_endpoint(self.member, endpoint_name)
        return Response(status=204)
