"""Task sets: importing, listing and browsing."""

from functools import cached_property
from typing import Any

from django.db.models import QuerySet
from django.http.response import HttpResponseBase
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from console.api.base import BINARY_RESPONSE, ApiView, ListView
from console.api.deletion import DeleteView
from console.api.requests import next_page_url, page_size
from console.downloads import stored_response
from environments.actions import HubDataset, NewTaskSet, create_task_set, fetch_dataset, preview_tasks
from environments.episodes import Split
from environments.models import TaskSet
from environments.queries import get_task_set, task_page, task_sets_of
from environments.task_sets.options import Report


class TaskSetSerializer(serializers.Serializer):
    id = serializers.UUIDField()
    name = serializers.CharField()
    adapter = serializers.CharField()
    origin = serializers.CharField()
    sha256 = serializers.CharField()
    size = serializers.IntegerField()
    tasks = serializers.IntegerField()
    splits = serializers.DictField(child=serializers.IntegerField())
    media = serializers.ListField(child=serializers.CharField(), help_text="Which of `image` and `audio` it has.")
    evaluation_only = serializers.BooleanField()
    report = serializers.DictField(help_text="What the import found.")
    created_by = serializers.CharField()
    created_at = serializers.DateTimeField()


class StoredTaskSerializer(serializers.Serializer):
    id = serializers.CharField(source="task.id", help_text="The `task_id` of its attempts.")
    split = serializers.CharField()
    prompt = serializers.CharField()
    messages = serializers.ListField(child=serializers.DictField(), allow_null=True)
    answer = serializers.CharField(allow_blank=True)
    solution = serializers.CharField(allow_null=True)
    columns = serializers.DictField()


class StoredTasksSerializer(serializers.Serializer):
    results = StoredTaskSerializer(many=True)
    next = serializers.CharField(allow_null=True)


class FetchedFileSerializer(serializers.Serializer):
    upload = serializers.UUIDField()
    split = serializers.CharField(allow_null=True)


class FetchedFilesSerializer(serializers.Serializer):
    files = FetchedFileSerializer(many=True)


class TaskSets(ListView):
    """The team's task sets, newest first."""

    queryset = TaskSet.objects.none()
    serializer_class = TaskSetSerializer

    def get_queryset(self) -> QuerySet[TaskSet]:
        return task_sets_of(self.member.team)

    @extend_schema(request=NewTaskSet, responses={200: TaskSetSerializer, 201: TaskSetSerializer})
    def post(self, request: Request) -> Response:
        """Import uploaded files as a task set. Tasks that the team already has give that set, with 200."""
        task_set, created = create_task_set(self.member, self.body)
        return Response(TaskSetSerializer(task_set).data, 201 if created else 200)


class Preview(ApiView):
    @extend_schema(request=NewTaskSet, responses=Report)
    def post(self, request: Request) -> Response:
        """What an import would make of the first 5,000 rows. It stores nothing."""
        return Response(preview_tasks(self.member, self.body).model_dump(mode="json"))


class Dataset(ApiView):
    @extend_schema(request=HubDataset, responses={201: FetchedFilesSerializer})
    def post(self, request: Request) -> Response:
        """Copy a Hugging Face dataset's files into the team's uploads. The answer is the body of an import."""
        return Response(FetchedFilesSerializer({"files": fetch_dataset(self.member, self.body)}).data, 201)


class TaskSetView(ApiView):
    @cached_property
    def task_set(self) -> TaskSet:
        return get_task_set(self.member.team, self.kwargs["task_set_id"])


class TaskSetDetail(DeleteView, TaskSetView):
    @extend_schema(responses=TaskSetSerializer)
    def get(self, request: Request, **path: Any) -> Response:
        return Response(TaskSetSerializer(self.task_set).data)


class Tasks(TaskSetView):
    @extend_schema(
        responses=StoredTasksSerializer,
        parameters=[
            OpenApiParameter("split", enum=[split.value for split in Split]),
            OpenApiParameter("q", description="Searched for in prompts and answers."),
            OpenApiParameter("cursor", description="Taken from `next`."),
            OpenApiParameter("limit", int, description="Rows on a page."),
        ],
    )
    def get(self, request: Request, **path: Any) -> Response:
        """The tasks, in the order of their files."""
        page = task_page(self.task_set, request.query_params, page_size(request))
        following = next_page_url(request, page.next_cursor)
        return Response(StoredTasksSerializer({"results": page.tasks, "next": following}).data)


class TaskSetFile(TaskSetView):
    @extend_schema(responses=BINARY_RESPONSE)
    def get(self, request: Request, **path: Any) -> HttpResponseBase:
        """The set as it is stored. With images or audio it is a zip, which can be imported again."""
        return stored_response(self.task_set)
