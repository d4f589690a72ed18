from uuid import UUID, uuid4

from django.http import HttpResponse
from django.http.response import HttpResponseBase
from django.shortcuts import redirect
from django.views.decorators.http import require_GET, require_POST

from console import exports
from console.web.access import MemberRequest, member_required
from console.web.fields import add_refusal
from console.web.runs.forms import LimitsForm, posted_key
from console.web.runs.layout import render_tab
from recipes.actions.evidence import checked
from recipes.actions.merge import merge
from recipes.queries.checkpoints import checkpoints_of
from recipes.queries.datasets import why_no_dataset
from recipes.queries.trained import merges_of, trained_by
from recipes.usage.snippets import snippets_of
from runs.models import Run
from runs.queries.access import get_run
from teams.models import Role
from teams.refusals import Refused

LISTED_MERGES = 5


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
def download(request: MemberRequest, run_id: UUID) -> HttpResponseBase:
    return exports.checkpoint_response(request.member, get_run(request.member, run_id), request.GET.get("path"))


@require_GET
@member_required()
def card(request: MemberRequest, run_id: UUID) -> HttpResponseBase:
    return exports.card_response(get_run(request.member, run_id))


@require_GET
@member_required()
def dataset(request: MemberRequest, run_id: UUID) -> HttpResponseBase:
    return exports.dataset_response(get_run(request.member, run_id))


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
    return render_tab(request, run, "results/model.html", context, status)
