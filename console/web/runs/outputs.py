import glob
from typing import Any
from uuid import UUID

from django.contrib import messages
from django.http import FileResponse, Http404, HttpResponse
from django.shortcuts import redirect
from django.views.decorators.http import require_GET, require_POST

from console.downloads import output_response
from console.web.access import MemberRequest, member_required
from console.web.runs.address import paged
from console.web.runs.layout import render_tab
from runs.actions.unstored import discard_unstored, request_storing
from runs.protocol.text import storable_text
from runs.queries.access import get_output, get_run
from runs.queries.outputs import declared_outputs, left_out_of_import, missing_outputs, unfinished_outputs, unstored_of
from teams.models import Role

PAGE_ROWS = 200


@require_GET
@member_required()
def outputs(request: MemberRequest, run_id: UUID) -> HttpResponse:
    run = get_run(request.member, run_id)
    unstored, left_out = unstored_of(run), left_out_of_import(run)
    context: dict[str, Any] = {
        "declared": declared_outputs(run),
        "missing": missing_outputs(run),
        "unfinished": unfinished_outputs(run),
        "unstored": unstored,
        "unstored_rows": unstored.files[:PAGE_ROWS],
        "left_out": left_out,
        "left_out_rows": left_out[:PAGE_ROWS],
    }
    if unstored.storing:
        context["live_url"] = request.get_full_path()
    page = paged(request, run.outputs.order_by("path"), PAGE_ROWS, unique=True)
    return render_tab(request, run, "runs/outputs.html", context | page)


@require_GET
@member_required()
def download(request: MemberRequest, run_id: UUID, path: str) -> FileResponse:
    if "\0" in path:
        raise Http404
    return output_response(request.member, get_output(get_run(request.member, run_id), path))


@require_POST
@member_required(Role.MEMBER)
def store(request: MemberRequest, run_id: UUID) -> HttpResponse:
    chosen = [glob.escape(storable_text(path)) for path in request.POST.getlist("path")]
    request_storing(request.member, get_run(request.member, run_id), chosen)
    return redirect("run-outputs", run_id)


@require_POST
@member_required(Role.MEMBER)
def discard(request: MemberRequest, run_id: UUID) -> HttpResponse:
    discard_unstored(request.member, get_run(request.member, run_id))
    messages.success(request, "The files are discarded.")
    return redirect("run-outputs", run_id)
