"""A run's Outputs and Model tabs."""

import glob
from typing import Any
from uuid import UUID, uuid4

from django.contrib import messages
from django.http import FileResponse, Http404, HttpResponse
from django.http.response import HttpResponseBase
from django.shortcuts import redirect
from django.views.decorators.http import require_GET, require_POST

from console import downloads
from console.web.access import MemberRequest, member_required
from console.web.editing import add_refusal
from console.web.query_string import paged
from console.web.runs.control import LimitsForm, posted_key
from console.web.runs.layout import render_tab
from recipes.actions.conclude import checked
from recipes.actions.launch import merge
from recipes.queries.datasets import why_no_dataset
from recipes.queries.trained import checkpoints_of, merges_of, trained_by
from recipes.usage import snippets_of
from runs.actions.unstored import discard_unstored, request_storing
from runs.models import Run
from runs.protocol.text import storable_text
from runs.queries.access import get_output, get_run
from runs.queries.outputs import declared_outputs, left_out_of_import, missing_outputs, unfinished_outputs, unstored_of
from teams.models import Role
from teams.refusals import Refused

PAGE_ROWS = 200
LISTED_MERGES = 5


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
    return downloads.output_response(request.member, get_output(get_run(request.member, run_id), path))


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


@require_GET
@member_required()
def model(request: MemberRequest, run_id: UUID) -> HttpResponse:
    run = checked(get_run(request.member, run_id))
    form = LimitsForm(initial={"spending_limit": request.member.team.default_spending_limit})
    return _tab(request, run, form, uuid4().hex)


@require_POST
@member_required(Role.MEMBER)
def merge_weights(request: MemberRequest, run_id: UUID) -> HttpResponse:
    run, form = checked(get_run(request.member, run_id)), LimitsForm(request.POST)
    key = posted_key(request)
    if form.is_valid():
        try:
            return redirect("run", merge(request.member, run, form.cleaned_data, key).id)
        except Refused as refusal:
            if trained_by(run) is None:
                raise
            add_refusal(form, refusal)
    return _tab(request, run, form, key, status=400)


@require_GET
@member_required()
def download_model(request: MemberRequest, run_id: UUID) -> HttpResponseBase:
    return downloads.checkpoint_response(request.member, get_run(request.member, run_id), request.GET.get("path"))


@require_GET
@member_required()
def card(request: MemberRequest, run_id: UUID) -> HttpResponseBase:
    return downloads.card_response(get_run(request.member, run_id))


@require_GET
@member_required()
def dataset(request: MemberRequest, run_id: UUID) -> HttpResponseBase:
    return downloads.dataset_response(get_run(request.member, run_id))


def _tab(request: MemberRequest, run: Run, form: LimitsForm, key: str, status: int = 200) -> HttpResponse:
    trained = trained_by(run)
    context = {
        "trained": trained,
        "snippets": trained and snippets_of(trained),
        "merges": merges_of(run)[:LISTED_MERGES],
        "checkpoints": checkpoints_of(run),
        "no_dataset": why_no_dataset(run),
        "form": form,
        "key": key,
    }
    return render_tab(request, run, "runs/model.html", context, status)
