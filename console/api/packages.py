"""A team's packages: Python environments for other frameworks' libraries."""

from typing import Any
from uuid import UUID

from django.db.models import QuerySet
from django.http import HttpResponseBase
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from console.api.base import BINARY_RESPONSE, ApiView, ListView
from console.api.deletion import DeleteView
from console.api.runs import IDEMPOTENCY_KEY
from console.downloads import stored_response
from environments.models import Package
from environments.packages.queries import get_install, get_package, package_of, packages_of
from recipes.actions.conclude import seal_if_due
from recipes.actions.packages import PackageRequest, install_package
from runs.models import Run


class PackageSerializer(serializers.Serializer):
    id = serializers.UUIDField()
    name = serializers.CharField()
    sha256 = serializers.CharField(help_text="How a saved recipe names it.")
    size = serializers.IntegerField(help_text="Of its file, which has no library that an index has as a wheel.")
    origin = serializers.CharField()
    python = serializers.CharField()
    distributions = serializers.DictField(child=serializers.CharField(), help_text="The version of each, by name.")
    environments = serializers.DictField(
        child=serializers.ListField(child=serializers.CharField()),
        help_text="For each adapter that it serves, the names that it lists.",
    )
    created_by = serializers.CharField()
    created_at = serializers.DateTimeField()


class PackageInstallSerializer(serializers.Serializer):
    run = serializers.UUIDField(help_text="The run that installs it. It has a log, and can be stopped.")
    status = serializers.CharField()
    reason = serializers.CharField(allow_null=True)
    package = PackageSerializer(allow_null=True, help_text="Null until the run has succeeded.")


def _show(run: Run, status: int = 200) -> Response:
    run = seal_if_due(run)
    fields = {"run": run.id, "status": run.status, "reason": run.reason, "package": package_of(run)}
    return Response(PackageInstallSerializer(fields).data, status)


class Packages(ListView):
    """The team's packages, newest first."""

    queryset = Package.objects.none()
    serializer_class = PackageSerializer

    def get_queryset(self) -> QuerySet[Package]:
        return packages_of(self.member.team)


class PackageDetail(DeleteView):
    @extend_schema(responses=PackageSerializer)
    def get(self, request: Request, package_id: UUID) -> Response:
        return Response(PackageSerializer(get_package(self.member.team, package_id)).data)


class PackageFile(ApiView):
    @extend_schema(responses=BINARY_RESPONSE)
    def get(self, request: Request, **path: Any) -> HttpResponseBase:
        """Installing this file on another console gives a package with the same hash."""
        return stored_response(get_package(self.member.team, path["package_id"]))


class Installs(ApiView):
    @extend_schema(request=PackageRequest, responses={201: PackageInstallSerializer}, parameters=[IDEMPOTENCY_KEY])
    def post(self, request: Request) -> Response:
        """Have a worker make a package, in a sandbox, from requirements, an upload or a git URL."""
        return _show(install_package(self.member, self.body, self.idempotency_key), 201)


class Install(ApiView):
    @extend_schema(responses=PackageInstallSerializer)
    def get(self, request: Request, run_id: UUID) -> Response:
        return _show(get_install(self.member, run_id))
