from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework.request import Request
from rest_framework.response import Response

from console.api.deletion.views import Deleting
from console.api.runs.base import RunView
from console.api.runs.serializers import RunSerializer
from recipes.actions.conclude import conclude_for_answer
from recipes.requests import Annotations, Limits
from runs.actions.annotate import annotate
from runs.actions.limits import raise_limits
from runs.actions.release import release
from runs.actions.stop import request_stop
from teams.models import Role
from teams.validation import validated


class Detail(Deleting, RunView):
    @extend_schema(responses=RunSerializer)
    def get(self, request: Request, **path: Any) -> Response:
        return Response(RunSerializer(self.run).data)

    @extend_schema(request=Annotations, responses=RunSerializer)
    def patch(self, request: Request, **path: Any) -> Response:
        """Rename, tag, annotate or archive the run. Its evidence is untouched."""
        annotate(self.member, self.run, **validated(Annotations, self.body).model_dump())
        return self.show(self.run)


class Stop(RunView):
    @extend_schema(request=None, responses=RunSerializer)
    def post(self, request: Request, **path: Any) -> Response:
        """Stop a queued run at once, or ask a running one to stop. Asking again changes nothing."""
        request_stop(self.member, self.run)
        conclude_for_answer(self.run.id)
        return self.show(self.run)


class RaiseLimits(RunView):
    @extend_schema(request=Limits, responses=RunSerializer)
    def post(self, request: Request, **path: Any) -> Response:
        """Raise the spending limit or the time limit of a queued or running run."""
        raise_limits(self.member, self.run, **validated(Limits, self.body).model_dump())
        return self.show(self.run)


class Release(RunView):
    write_role = Role.OWNER

    @extend_schema(request=None, responses=RunSerializer)
    def post(self, request: Request, **path: Any) -> Response:
        """Free a lost run's slot and reserved money, on an owner's word that its processes are gone."""
        release(self.member, self.run)
        conclude_for_answer(self.run.id)
        return self.show(self.run)
