from uuid import UUID

from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.http.response import HttpResponseBase
from django.views.decorators.http import require_GET, require_safe

from console import exports
from console.filters.attempts import AttemptFilter
from console.web.access import MemberRequest, member_required
from console.web.runs.address import filtered
from runs.actions.evidence.sharing import shared_run
from runs.models import Attempt, Run
from runs.queries.access import get_run
from teams.refusals import Conflict


@require_GET
@member_required()
def bundle(request: MemberRequest, run_id: UUID) -> HttpResponseBase:
    return exports.bundle_response(get_run(request.member, run_id), request.GET.get("outputs"))


@require_GET
@member_required()
def report(request: MemberRequest, run_id: UUID) -> HttpResponseBase:
    return exports.report_response(get_run(request.member, run_id))


@require_GET
@member_required()
def attempts_csv(request: MemberRequest, run_id: UUID) -> HttpResponseBase:
    return exports.csv_response(*_attempts(request, run_id))


@require_GET
@member_required()
def attempts_json_lines(request: MemberRequest, run_id: UUID) -> HttpResponseBase:
    return exports.json_lines_response(*_attempts(request, run_id))


@require_GET
@member_required()
def trajectories(request: MemberRequest, run_id: UUID) -> HttpResponseBase:
    return exports.trajectories_response(*_attempts(request, run_id))


@require_GET
@member_required()
def trajectory(request: MemberRequest, run_id: UUID, seq: int) -> HttpResponseBase:
    return exports.trajectory_response(get_run(request.member, run_id), seq)


@require_safe
def shared_report(request: HttpRequest, key: str) -> HttpResponseBase:
    """The key in the address is all the authority that this needs."""
    try:
        return exports.report_response(shared_run(key))
    except Conflict as refusal:
        return HttpResponse(refusal.message, "text/plain; charset=utf-8", refusal.status)


def _attempts(request: MemberRequest, run_id: UUID) -> tuple[Run, QuerySet[Attempt]]:
    run = get_run(request.member, run_id)
    return run, filtered(AttemptFilter(request.GET, run.attempts.all()))
