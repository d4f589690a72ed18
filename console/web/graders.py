"""Uploaded Python graders, and checks of a grader on sample replies."""

from uuid import UUID

from django.contrib import messages
from django.http import Http404, HttpResponse
from django.http.response import HttpResponseBase
from django.shortcuts import redirect, render
from django.views.decorators.http import require_GET, require_POST

from console.api.requests import MAX_BODY_MIB
from console.downloads import stored_response
from console.web.access import MemberRequest, member_required
from console.web.builder_form import BuilderForm
from console.web.builder_start import builder_start
from console.web.launching import Body
from console.web.query_string import paged
from environments.actions import store_grader_file
from environments.check.replies import disagreements, read_lines, tally
from environments.queries import get_grader_file, grader_files_of
from recipes.actions.grader_checks import FOR_MORE, check_grader, get_grader_check
from recipes.models import GraderCheck
from teams.models import Role
from teams.refusals import Refused, TooLarge

CHECK_TEMPLATE = "building/grader_check.html"
SHOWN_REPLIES = 100
EXAMPLE_GRADER = """def reward(completions, expected, **kwargs):
    replies = [each[0]["content"] for each in completions]
    return [float(reply.strip() == right) for reply, right in zip(replies, expected)]"""


@member_required()
@require_GET
def grader_files(request: MemberRequest) -> HttpResponse:
    context = paged(request, grader_files_of(request.member.team)) | {"example": EXAMPLE_GRADER}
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
def download_grader(request: MemberRequest, grader_id: UUID) -> HttpResponseBase:
    return stored_response(get_grader_file(request.member.team, grader_id))


@member_required(Role.MEMBER)
@require_POST
def new_check(request: MemberRequest) -> HttpResponse:
    """Try the grader in the builder's form. The response is a fragment of that page."""
    if (start := builder_start(request)) is None:
        raise Http404
    try:
        choices, lines = _choices(BuilderForm(request.member.team, start, request.POST)), read_lines(_replies(request))
        if number := next((number for number, row in lines if not isinstance(row, dict)), None):
            raise Refused(f"Line {number:,} is not a JSON object.")
        body = choices | {"replies": [row for _, row in lines]}
        return _render(request, check_grader(request.member, body, [number for number, _ in lines]))
    except Refused as refusal:
        return render(request, CHECK_TEMPLATE, {"problem": refusal.message}, status=refusal.status)


@member_required(Role.MEMBER)
@require_GET
def check_results(request: MemberRequest, check_id: UUID) -> HttpResponse:
    return _render(request, get_grader_check(request.member, check_id))


def _choices(form: BuilderForm) -> Body:
    """The rest of the form need not be finished yet."""
    form.is_valid()
    forms = [form, *form.parts] if form.cleaned_data.get("grader__kind") == "composed" else [form]
    for field in (field for each in forms for field in each if each is not form or field.name.startswith("grader__")):
        if field.errors:
            raise Refused(f"{field.label}: {field.errors[0]}")
    if len(forms) > 1 and not form.parts.is_valid():
        raise Refused("The checks above are incomplete. Reload the page.")
    return {name: value for name, value in form.body().items() if name in ("grader", "model")}


def _replies(request: MemberRequest) -> bytes:
    file, most = request.FILES.get("replies_file"), MAX_BODY_MIB * 2**20
    content = file.read(most + 1) if file else request.POST.get("replies", "").encode()
    if len(content) > most:
        raise TooLarge(f"The replies are limited to {MAX_BODY_MIB} MiB here. {FOR_MORE}")
    return content


def _render(request: MemberRequest, check: GraderCheck) -> HttpResponse:
    context: Body = {"check": check, "problem": check.problem}
    if check.results:
        counts, differing = tally(check.results), disagreements(check.results)
        listed = differing if counts["known"] or differing else check.results
        context |= {"counts": counts, "listed": listed, "rows": listed[:SHOWN_REPLIES], "differ": bool(differing)}
    return render(request, CHECK_TEMPLATE, context)
