"""The two things that every launch form does: show what a launch would be, and launch it once."""

import json
import shlex
from typing import Any
from uuid import uuid4

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect

from console.web.access import MemberRequest
from console.web.plans.launch_form import Body, LaunchForm
from recipes.actions.launch import launch
from recipes.queries.draft_review import allowance_of
from recipes.queries.preview import CHANGED_SHARE, Preview, preview
from recipes.queries.sweeps import part_in_sweep
from runs.models import Run
from runs.protocol.digests import digest_of
from teams.refusals import Refused

# Drawn once with each form, and sent back with it.
FORM_KEY = "form_key"


def form_key(request: MemberRequest) -> str:
    return request.POST.get(FORM_KEY) or uuid4().hex


def launch_key(request: MemberRequest, *content: object) -> str:
    """The same for both posts of a double click, but new once the form has been changed and sent again."""
    fields = {
        name: values for name, values in request.POST.lists() if name not in ("csrfmiddlewaretoken", "returned_at")
    }
    return f"page-{digest_of([form_key(request), json.dumps(fields, sort_keys=True), *content])}"


def launch_from(request: MemberRequest, form: LaunchForm) -> HttpResponse | int:
    """The way to the new run, or else the status of the refusal that the form now shows."""
    key = launch_key(request, *form.keep_files())
    if not form.is_valid():
        return 400
    if earlier := _launched(request, key):
        messages.info(request, "This form has already launched this run, so nothing new was started.")
        return _way_to(earlier)
    try:
        return _way_to(launch(request.member, form.body(), key))
    except Refused as refusal:
        # Each post of a double click stores its own copy of a file, so the loser's body differs.
        if earlier := _launched(request, key):
            return _way_to(earlier)
        form.refuse(refusal)
        return refusal.status


def _way_to(run: Run) -> HttpResponse:
    part = part_in_sweep(run)
    return redirect("sweep", part.sweep_id) if part else redirect("run", run.id)


def _launched(request: MemberRequest, key: str) -> Run | None:
    return request.member.team.runs.filter(idempotency_key=key).first()


def outlook_of_form(request: MemberRequest, form: LaunchForm) -> dict[str, Any]:
    if not form.is_valid():
        return {"problems": form.problems()}
    body = form.body()
    result = preview(request.member, body, form.cleaned_data.get("changed_share") or CHANGED_SHARE)
    return outlook(result, body) | {"api_call": api_call(request, body)}


def outlook(result: Preview, body: Body) -> dict[str, Any]:
    """The context of plans/outlook.html."""
    problems = [blocker.message for blocker in result.blockers]
    return {"preview": result, "problems": problems, "body": body, "allowance": allowance_of(result.reserves)}


def api_call(request: MemberRequest, body: Body, route: str = "runs/") -> str:
    lines = [
        f"curl {request.build_absolute_uri('/api/v1/' + route)}",
        '-H "Authorization: Bearer $HELDOUT_TOKEN"',
        '-H "Content-Type: application/json"',
        f"-d {shlex.quote(_compact(body))}",
    ]
    return " \\\n  ".join(lines)


def _compact(body: Body) -> str:
    """JSON with one field on each line, which keeps a command's words together."""
    fields = (f"{json.dumps(name)}: {json.dumps(value, ensure_ascii=False)}" for name, value in body.items())
    return "{\n    " + ",\n    ".join(fields) + "\n  }"
