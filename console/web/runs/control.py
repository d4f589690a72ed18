"""Stopping, releasing, editing and resuming a run, and raising its limits."""

from collections.abc import Callable
from typing import Any
from uuid import UUID, uuid4

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_http_methods, require_POST

from console.web.access import MemberRequest, member_required
from console.web.editing import EditForm, add_refusal, form_for, locked, status_of
from console.web.fields import DurationField, ListField, MoneyField
from console.web.launching import api_call
from recipes.actions.conclude import conclude_if_quick
from recipes.actions.launch import resume
from recipes.plans.resume import why_not_resumable
from recipes.requests import Annotations, Limits
from runs.actions.launch import annotate, raise_limits
from runs.actions.status import release, request_stop
from runs.models import Run
from runs.protocol.spec import money_text
from runs.queries.access import get_run, line_cost
from runs.queries.outputs import unstored_of
from teams.models import Role
from teams.refusals import Refused
from teams.validation import validated


class DescriptionForm(EditForm):
    name = forms.CharField()
    tags = ListField(required=False, help_text="Separated by commas. The runs list filters by them.")
    notes = forms.CharField(required=False, widget=forms.Textarea(attrs={"rows": 8}))


class LimitsForm(forms.Form):
    spending_limit = MoneyField(help_text="In US dollars. The run's last process is gone before this is passed.")
    time_limit = DurationField(required=False, help_text="Such as 45m or 1h 30m.")


class RaiseLimitsForm(EditForm, LimitsForm):
    pass


def posted_key(request: HttpRequest) -> str:
    """The idempotency key that is rendered with a `LimitsForm`, so that sending it twice starts one run."""
    return request.POST.get("key", "").replace("\0", "")


@require_POST
@member_required(Role.MEMBER)
def stop(request: MemberRequest, run_id: UUID) -> HttpResponse:
    request_stop(request.member, get_run(request.member, run_id))
    conclude_if_quick(run_id)
    return redirect("run", run_id)


@require_POST
@member_required(Role.OWNER)
def release_run(request: MemberRequest, run_id: UUID) -> HttpResponse:
    release(request.member, get_run(request.member, run_id))
    conclude_if_quick(run_id)
    messages.success(request, "The run's slot and its reserved money are free.")
    return redirect("run", run_id)


@require_http_methods(["GET", "POST"])
@member_required(Role.MEMBER)
def edit(request: MemberRequest, run_id: UUID) -> HttpResponse:
    run = get_run(request.member, run_id)

    def save(values: dict[str, Any]) -> None:
        annotate(request.member, run, **validated(Annotations, values).model_dump())

    with locked(request, run):
        form = DescriptionForm(request, {"name": run.name, "tags": run.tags, "notes": run.notes})
        return _submit(request, run, form, save, "runs/edit.html")


@require_http_methods(["GET", "POST"])
@member_required(Role.MEMBER)
def limits(request: MemberRequest, run_id: UUID) -> HttpResponse:
    run = get_run(request.member, run_id)

    def save(values: dict[str, Any]) -> None:
        raise_limits(request.member, run, **validated(Limits, values).model_dump())
        messages.success(request, "The new limits apply.")

    with locked(request, request.member.team, run):
        form = RaiseLimitsForm(request, {"spending_limit": run.spending_limit, "time_limit": run.time_limit})
        if run.time_limit is None:
            del form.fields["time_limit"]
        return _submit(request, run, form, save, "runs/limits.html")


@require_http_methods(["GET", "POST"])
@member_required(Role.MEMBER)
def resume_run(request: MemberRequest, run_id: UUID) -> HttpResponse:
    run = get_run(request.member, run_id)
    key = posted_key(request) or uuid4().hex
    body = {"spending_limit": money_text(run.spending_limit)} if run.spending_limit else {}
    context = {
        "key": key,
        "obstacle": why_not_resumable(run),
        "line_cost": line_cost(run),
        "unstored": unstored_of(run),
        "api_call": api_call(request, body, f"runs/{run.id}/resume/"),
    }

    def start(values: dict[str, Any]) -> Run:
        return resume(request.member, run, values, key)

    form = form_for(request, LimitsForm, spending_limit=run.spending_limit, time_limit=run.time_limit)
    return _submit(request, run, form, start, "runs/resume.html", **context)


def _submit(
    request: MemberRequest,
    run: Run,
    form: forms.Form,
    act: Callable[[dict[str, Any]], Run | None],
    template: str,
    **context: object,
) -> HttpResponse:
    """Go to the run that `act` gives, or back to this one. A refusal is shown in the form, which keeps its text."""
    if form.is_valid():
        try:
            return redirect("run", (act(form.cleaned_data) or run).id)
        except Refused as refusal:
            add_refusal(form, refusal)
    return render(request, template, {"run": run, "form": form, **context}, status=status_of(form))
