"""Workers and clusters, and the harnesses that are installed on them."""

from typing import Any
from uuid import UUID

from django.db.models import QuerySet
from django.shortcuts import get_object_or_404
from drf_spectacular.utils import extend_schema
from pydantic import StrictBool
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from console.api.base import ApiView, ListView, MoneyField
from recipes.queries.availability import known_harnesses
from runs.actions.workers import set_draining
from runs.models import Worker
from runs.queries.workers import clusters_with_use, workers_with_load
from teams.models import Role
from teams.validation import Body, validated


class WorkerSerializer(serializers.Serializer):
    id = serializers.UUIDField()
    name = serializers.CharField()
    online = serializers.BooleanField()
    draining = serializers.BooleanField()
    heartbeat_at = serializers.DateTimeField(allow_null=True)
    price_per_hour = MoneyField()
    slots = serializers.IntegerField()
    busy_slots = serializers.IntegerField()
    gpus = serializers.ListField(child=serializers.DictField())
    runtimes = serializers.ListField(child=serializers.CharField())
    folders = serializers.ListField(child=serializers.CharField())
    labels = serializers.DictField(child=serializers.CharField())


class ClusterSerializer(serializers.Serializer):
    id = serializers.UUIDField(help_text="It is drained as the worker with this id.")
    name = serializers.CharField()
    scheduler = serializers.ChoiceField(["slurm", "kubernetes"], source="cluster.scheduler")
    online = serializers.BooleanField(help_text="A worker serves it, and its scheduler answers.")
    problem = serializers.CharField(allow_null=True, help_text="Why its scheduler does not answer.")
    draining = serializers.BooleanField()
    gpu_type = serializers.CharField(source="cluster.gpu_type", allow_null=True)
    gpus_per_node = serializers.IntegerField(source="cluster.gpus_per_node")
    max_nodes = serializers.IntegerField(source="cluster.max_nodes", help_text="For one run.")
    max_jobs = serializers.IntegerField(source="slots")
    price_per_gpu_hour = MoneyField(source="price_per_hour")
    running_runs = serializers.IntegerField()
    running_gpus = serializers.IntegerField()
    cost_per_hour = MoneyField(help_text="Of the running runs.")
    waiting_runs = serializers.IntegerField(help_text="In the scheduler's queue.")
    waiting_gpus = serializers.IntegerField()
    waiting_since = serializers.DateTimeField(allow_null=True, help_text="When the oldest of those was launched.")
    unsubmitted_runs = serializers.IntegerField(help_text="Held back by a quota, a qualification or `max_jobs`.")


class Drain(Body):
    draining: StrictBool


class Workers(ListView):
    """Workers are the operator's, and serve every team."""

    queryset = Worker.objects.none()
    serializer_class = WorkerSerializer

    def get_queryset(self) -> QuerySet[Worker]:
        return workers_with_load().filter(cluster__isnull=True).order_by("created_at")


class Clusters(ListView):
    """The operator's clusters, with what all teams' runs use of them. Jobs that are not Heldout's are not counted."""

    queryset = Worker.objects.none()
    serializer_class = ClusterSerializer

    def get_queryset(self) -> QuerySet[Worker]:
        return clusters_with_use().order_by("name")


class WorkerDetail(ApiView):
    write_role = Role.OWNER

    @extend_schema(request=Drain, responses=WorkerSerializer)
    def patch(self, request: Request, worker_id: UUID) -> Response:
        """A draining worker finishes its runs and claims no more. For owners of the operator's team."""
        worker = get_object_or_404(workers_with_load(), pk=worker_id)
        set_draining(self.member, worker, validated(Drain, self.body).draining)
        return Response(WorkerSerializer(worker).data)


class HarnessCheckSerializer(serializers.Serializer):
    passed = serializers.BooleanField()
    detail = serializers.CharField()
    checked_at = serializers.DateTimeField()


class InstallationSerializer(serializers.Serializer):
    worker = serializers.UUIDField(source="worker.id")
    worker_name = serializers.CharField(source="worker.name")
    online = serializers.BooleanField(source="worker.online")
    version = serializers.CharField(source="offer.version")
    runtime = serializers.CharField(source="offer.runtime", help_text="Its own Node or Python.")
    qualified = serializers.ListField(child=serializers.CharField(), help_text="The sandboxes in which it can be used.")
    checks = serializers.DictField(source="offer.checks", child=HarnessCheckSerializer(), help_text="By sandbox.")


class HarnessSerializer(serializers.Serializer):
    name = serializers.CharField(source="about.name")
    title = serializers.CharField(source="about.title")
    note = serializers.CharField(source="about.note")
    api = serializers.CharField(source="about.api", help_text="chat, responses, messages or gemini.")
    package = serializers.CharField(source="about.package")
    version = serializers.CharField(source="about.version")
    prompt_tokens = serializers.IntegerField(source="about.prompt_tokens", allow_null=True)
    shipped = serializers.BooleanField()
    installations = InstallationSerializer(many=True)


class Harnesses(ListView):
    """The agent programs that Heldout knows, and the workers on which each is installed and qualified."""

    serializer_class = HarnessSerializer
    filter_backends = ()

    def get_queryset(self) -> Any:
        return known_harnesses()
