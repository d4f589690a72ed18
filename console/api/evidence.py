"""A run's comparison and evidence: checking, comparing, exporting, sharing and importing."""

from datetime import datetime
from typing import Any, cast, get_args
from uuid import UUID

from django.http.response import HttpResponseBase
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import OpenApiParameter, extend_schema
from pydantic import BaseModel
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from console import downloads
from console.api.requests import DEFAULT_ROWS, RawBody, next_page_url, page_size, whole_number
from console.api.runs import IDEMPOTENCY_KEY, RunSerializer, RunView
from recipes.actions.conclude import checked, checked_controls, seal_if_due
from recipes.actions.launch import reproduce
from recipes.queries.controls import ControlsSummary
from recipes.regrade import regrader
from recipes.requests import Limits
from runs.actions.evidence import recheck
from runs.actions.evidence.export import revoke_report, share_report
from runs.actions.evidence.importing import MAX_BUNDLE_MIB, import_bundle
from runs.evidence.comparison import Comparison
from runs.evidence.pairing import Kind
from runs.evidence.record import ResultLine
from runs.models import Run
from runs.protocol.vocabulary import Phase
from runs.queries.access import get_run
from runs.queries.between import Agreement, Setting, agreement_of, compare_runs, differing_settings
from runs.queries.changes import changes_in
from runs.queries.comparison import comparison_of
from runs.queries.looks import other_scorings
from runs.queries.validation import ValidationCurve, validation_curve
from teams.refusals import Refused

WITH_PARAMETER = OpenApiParameter("with", UUID, required=True, description="The id of another of the team's runs.")


class SharedLink(BaseModel):
    url: str | None


class ComparisonContext(BaseModel):
    checked_at: datetime | None
    signer: str | None
    other_runs_on_these_tasks: int | None
    controls: ControlsSummary | None


class ChangedTask(BaseModel):
    task_id: str
    baseline_score: float
    evaluation_score: float
    baseline: ResultLine
    evaluation: ResultLine


class ChangedTaskList(BaseModel):
    results: list[ChangedTask]
    next: str | None


class TwoRuns(BaseModel):
    """In `comparison`, the baseline is `a` and the evaluation is `b`."""

    a: UUID
    b: UUID
    a_phase: Phase
    b_phase: Phase
    comparison: Comparison
    differing_settings: list[Setting]


def _json_response(body: BaseModel) -> Response:
    return Response(body.model_dump(mode="json"))


class RunComparison(RunView):
    @extend_schema(responses=Comparison)
    def get(self, request: Request, **path: Any) -> Response:
        """Baseline against evaluation, paired by task, from evidence that has just been checked again."""
        return Response(comparison_of(checked(self.run)))


class RecheckEvidence(RunView):
    @extend_schema(request=None, responses=Comparison)
    def post(self, request: Request, **path: Any) -> Response:
        """Read every sealed file, however large, and compute the comparison again."""
        recheck(seal_if_due(self.run), regrader)
        return Response(comparison_of(self.run))


class Context(RunView):
    @extend_schema(responses=ComparisonContext)
    def get(self, request: Request, **path: Any) -> Response:
        """What bears on a comparison and can change after sealing: its controls, and reuse of its held-out tasks."""
        evidence = getattr(seal_if_due(self.run), "evidence", None)
        context = ComparisonContext(
            checked_at=evidence and evidence.checked_at,
            signer=evidence and evidence.signer,
            other_runs_on_these_tasks=other_scorings(self.run),
            controls=checked_controls(self.run),
        )
        return _json_response(context)


class RunValidation(RunView):
    @extend_schema(responses=ValidationCurve)
    def get(self, request: Request, **path: Any) -> Response:
        """The validation score of each checkpoint so far, with its 95% interval."""
        return _json_response(validation_curve(self.run))


class _TwoRunsView(RunView):
    def other(self) -> Run:
        try:
            run_id = UUID(self.request.query_params.get("with", ""))
        except ValueError:
            raise Refused("with must be the id of a run.", "with") from None
        return checked(get_run(self.member, run_id))


class ChangedTasks(_TwoRunsView):
    @extend_schema(
        responses=ChangedTaskList,
        parameters=[
            OpenApiParameter("kind", enum=get_args(Kind), default="fixed"),
            OpenApiParameter(
                "with", UUID, description="Compare this run with that one, not its baseline with its evaluation."
            ),
            OpenApiParameter("cursor", int, description="Taken from `next`."),
            OpenApiParameter("limit", int, default=DEFAULT_ROWS),
        ],
    )
    def get(self, request: Request, **path: Any) -> Response:
        """The tasks that were fixed, or that regressed, with an attempt from before and one from after."""
        run, kind = checked(self.run), request.query_params.get("kind", "fixed")
        if kind not in get_args(Kind):
            raise Refused("kind must be fixed or regressed.", "kind")
        start, size = whole_number(request, "cursor", 0), page_size(request)
        changes = compare_runs(run, self.other()).changes if "with" in request.query_params else changes_in(run)
        found = changes.page(cast(Kind, kind), start, size + 1) if changes else []
        rows = [
            ChangedTask(
                task_id=each.after.task_id,
                baseline_score=each.pair.before,
                evaluation_score=each.pair.after,
                baseline=each.before,
                evaluation=each.after,
            )
            for each in found[:size]
        ]
        following = next_page_url(request, start + size) if len(found) > size else None
        return _json_response(ChangedTaskList(results=rows, next=following))


class CompareRuns(_TwoRunsView):
    @extend_schema(responses=TwoRuns, parameters=[WITH_PARAMETER])
    def get(self, request: Request, **path: Any) -> Response:
        """This run (`a`) against another (`b`) on the held-out tasks that they share, and how their settings differ."""
        a, b = checked(self.run), self.other()
        found = compare_runs(a, b)
        sides = {"a": a.id, "b": b.id, "a_phase": found.a.phase, "b_phase": found.b.phase}
        results = {"comparison": found.comparison, "differing_settings": differing_settings(a, b)}
        return _json_response(TwoRuns.model_validate(sides | results))


class RunAgreement(_TwoRunsView):
    @extend_schema(responses=Agreement, parameters=[WITH_PARAMETER])
    def get(self, request: Request, **path: Any) -> Response:
        """How far two runs gave the same results, task by task."""
        return _json_response(agreement_of(checked(self.run), self.other()))


class Export(RunView):
    @extend_schema(
        responses={(200, downloads.ZIP): OpenApiTypes.BINARY},
        parameters=[OpenApiParameter("outputs", bool, description="With false, outputs are listed by hash only.")],
    )
    def get(self, request: Request, **path: Any) -> HttpResponseBase:
        """The signed evidence bundle of a run that has ended, well or not."""
        return downloads.bundle_response(self.run, request.query_params.get("outputs"))


class Report(RunView):
    @extend_schema(responses={(200, "text/html"): OpenApiTypes.STR})
    def get(self, request: Request, **path: Any) -> HttpResponseBase:
        """The self-contained report, as of the latest evidence check."""
        return downloads.report_response(self.run)


class Share(RunView):
    @extend_schema(responses=SharedLink)
    def get(self, request: Request, **path: Any) -> Response:
        """The report's read-only link. It is null while there is none, and for a viewer."""
        return Response({"url": downloads.share_url(request, self.member, self.run)})

    @extend_schema(request=None, responses=SharedLink)
    def post(self, request: Request, **path: Any) -> Response:
        """Make a link that shows the report to anyone who has it, or return the one that exists."""
        share_report(self.member, seal_if_due(self.run))
        return self.get(request)

    @extend_schema(responses={204: None})
    def delete(self, request: Request, **path: Any) -> Response:
        """Revoke the link for good. Sharing again makes another."""
        revoke_report(self.member, self.run)
        return Response(status=204)


class Imports(RunView):
    @extend_schema(request={downloads.ZIP: OpenApiTypes.BINARY}, responses={200: RunSerializer, 201: RunSerializer})
    def post(self, request: Request) -> Response:
        """Verify a bundle of up to 64 GiB and keep it as a read-only run. The same bundle again gives the same run."""
        run, created = import_bundle(self.member, RawBody(request, "A bundle", MAX_BUNDLE_MIB), regrader)
        return self.show(run, 201 if created else 200)


class Reproduce(RunView):
    @extend_schema(request=Limits, responses={201: RunSerializer}, parameters=[IDEMPOTENCY_KEY])
    def post(self, request: Request, **path: Any) -> Response:
        """Launch the run's recipe and settings again."""
        return self.show(reproduce(self.member, self.run, self.body, self.idempotency_key), 201)


class PublicKey(APIView):
    authentication_classes = ()
    permission_classes = ()

    @extend_schema(responses={(200, downloads.PEM): OpenApiTypes.STR})
    def get(self, request: Request) -> HttpResponseBase:
        """The key that signs this console's bundles. It needs no token."""
        return downloads.public_key_response()
