from datetime import datetime
from typing import Any, cast, get_args
from uuid import UUID

from drf_spectacular.utils import OpenApiParameter, extend_schema
from pydantic import BaseModel
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.utils.urls import replace_query_param

from console.api.pagination import DEFAULT_ROWS, MOST_ROWS
from console.api.parameters import whole_number
from console.api.runs.base import RunView
from recipes.actions.evidence import checked, checked_controls, seal_if_due
from recipes.queries.controls import ControlsSummary
from recipes.regrade import regrader
from runs.actions.evidence import recheck
from runs.evidence.changes import Kind
from runs.evidence.comparison import Comparison
from runs.evidence.record import ResultLine
from runs.models import Run
from runs.protocol.vocabulary import Phase
from runs.queries.access import get_run
from runs.queries.agreement import Agreement, agreement_of
from runs.queries.between import Setting, compare_runs, differing_settings
from runs.queries.changes import changes_in
from runs.queries.comparison import comparison_of
from runs.queries.looks import other_scorings
from teams.refusals import Refused

WITH = OpenApiParameter("with", UUID, required=True, description="The id of another of the team's runs.")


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


def _answer(body: BaseModel) -> Response:
    return Response(body.model_dump(mode="json"))


class OfARun(RunView):
    @extend_schema(responses=Comparison)
    def get(self, request: Request, **path: Any) -> Response:
        """Baseline against evaluation, paired by task, from evidence that has just been looked at again."""
        return Response(comparison_of(checked(self.run)))


class CheckAgain(RunView):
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
        return _answer(context)


class _OfTwoRuns(RunView):
    def other(self) -> Run:
        try:
            run_id = UUID(self.request.query_params.get("with", ""))
        except ValueError:
            raise Refused("with must be the id of a run.", "with") from None
        return checked(get_run(self.member, run_id))


class ChangedTasks(_OfTwoRuns):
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
        start, size = (
            whole_number(request, "cursor", 0),
            whole_number(request, "limit", DEFAULT_ROWS, least=1, most=MOST_ROWS),
        )
        changes = compare_runs(run, self.other()).changes if "with" in request.query_params else changes_in(run)
        found = changes.page(cast(Kind, kind), start, size + 1) if changes else []
        rows = [
            ChangedTask(
                task_id=each.pair.task_id,
                baseline_score=each.pair.before,
                evaluation_score=each.pair.after,
                baseline=each.before,
                evaluation=each.after,
            )
            for each in found[:size]
        ]
        following = replace_query_param(request.build_absolute_uri(), "cursor", start + size)
        return _answer(ChangedTaskList(results=rows, next=following if len(found) > size else None))


class WithAnother(_OfTwoRuns):
    @extend_schema(responses=TwoRuns, parameters=[WITH])
    def get(self, request: Request, **path: Any) -> Response:
        """This run (`a`) against another (`b`) on the held-out tasks that they share, and how their settings differ."""
        a, b = checked(self.run), self.other()
        found = compare_runs(a, b)
        sides = {"a": a.id, "b": b.id, "a_phase": found.a.phase, "b_phase": found.b.phase}
        return _answer(
            TwoRuns.model_validate(
                sides | {"comparison": found.comparison, "differing_settings": differing_settings(a, b)}
            )
        )


class AgreementWithAnother(_OfTwoRuns):
    @extend_schema(responses=Agreement, parameters=[WITH])
    def get(self, request: Request, **path: Any) -> Response:
        """How far two runs gave the same results, task by task."""
        return _answer(agreement_of(checked(self.run), self.other()))
