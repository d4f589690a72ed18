from uuid import UUID, uuid4

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect
from django.urls import reverse
from django.views.decorators.http import require_GET, require_POST

from console.exports import share_url
from console.web.access import MemberRequest, member_required
from console.web.evidence.changes import changes_context
from console.web.runs.forms import LimitsForm, posted_key
from console.web.runs.layout import render_tab
from recipes.actions.evidence import checked, checked_controls, seal_if_due
from recipes.actions.reproduce import reproduce
from recipes.regrade import regrader
from runs.actions.evidence import recheck
from runs.actions.evidence.sharing import revoke_report, share_report
from runs.evidence.wording import ONE_CHECKPOINT
from runs.queries.access import get_run
from runs.queries.changes import changes_in
from runs.queries.looks import named_earlier_runs, other_scorings
from teams.models import Role
from teams.refusals import Refused


@require_GET
@member_required()
def comparison(request: MemberRequest, run_id: UUID) -> HttpResponse:
    run = checked(get_run(request.member, run_id), patient=False)
    context = {
        "changes": changes_context(request, changes_in(run), {"fixed": "Fixed", "regressed": "Regressed"}),
        "controls": checked_controls(run),
        "other_runs": other_scorings(run),
        "earlier_runs": named_earlier_runs(run),
        "share_url": share_url(request, request.member, run),
        "one_checkpoint": ONE_CHECKPOINT,
        "reproduce_form": LimitsForm(
            auto_id="reproduce_%s", initial={"spending_limit": request.member.team.default_spending_limit}
        ),
        "reproduce_key": uuid4(),
    }
    return render_tab(request, run, "evidence/comparison.html", context)


@require_POST
@member_required(Role.MEMBER)
def check_again(request: MemberRequest, run_id: UUID) -> HttpResponse:
    recheck(seal_if_due(get_run(request.member, run_id)), regrader)
    messages.info(request, "The evidence was read again, and this is the result.")
    return redirect("comparison", run_id)


@require_POST
@member_required(Role.MEMBER)
def share(request: MemberRequest, run_id: UUID) -> HttpResponse:
    share_report(request.member, seal_if_due(get_run(request.member, run_id)))
    return redirect(reverse("comparison", args=[run_id], fragment="share"))


@require_POST
@member_required(Role.MEMBER)
def revoke(request: MemberRequest, run_id: UUID) -> HttpResponse:
    revoke_report(request.member, get_run(request.member, run_id))
    messages.info(request, "The link no longer works.")
    return redirect("comparison", run_id)


@require_POST
@member_required(Role.MEMBER)
def reproduce_run(request: MemberRequest, run_id: UUID) -> HttpResponse:
    run, form = get_run(request.member, run_id), LimitsForm(request.POST)
    for name, errors in form.errors.items():
        raise Refused(f"{form[name].label}: {errors[0]}", name)
    again = reproduce(request.member, run, form.cleaned_data, posted_key(request))
    messages.info(request, f"Once this run has ended, compare it with “{run.name}” to see how far they agree.")
    return redirect("run", again.id)
