from uuid import UUID

from django.contrib import messages
from django.http import FileResponse, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_GET, require_POST

from console.downloads import stored_response
from console.web.access import MemberRequest, member_required
from console.web.runs.address import paged
from environments.actions.grader_files import store_grader_file
from environments.queries.grader_files import get_grader_file, grader_files_of
from teams.models import Role
from teams.refusals import Refused

EXAMPLE = """def reward(completions, expected, **kwargs):
    replies = [each[0]["content"] for each in completions]
    return [float(reply.strip() == right) for reply, right in zip(replies, expected)]"""


@member_required()
@require_GET
def grader_files(request: MemberRequest) -> HttpResponse:
    context = paged(request, grader_files_of(request.member.team)) | {"example": EXAMPLE}
    return render(request, "task_sets/graders.html", context)


@member_required(Role.MEMBER)
@require_POST
def upload(request: MemberRequest) -> HttpResponse:
    if not (files := request.FILES.getlist("file")):
        raise Refused("Choose a Python file.")
    first, *others = files
    stored = store_grader_file(request.member, first.name or "", first, {each.name or "": each for each in others})
    messages.info(request, f"A recipe's grader can now use {', '.join(stored.functions)} from {stored.name}.")
    return redirect("grader-files")


@member_required()
@require_GET
def download(request: MemberRequest, grader_id: UUID) -> FileResponse:
    return stored_response(get_grader_file(request.member.team, grader_id))
