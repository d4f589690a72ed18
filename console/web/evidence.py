"""A run's Comparison tab, and its evidence: downloading, sharing, reproducing and importing."""

from typing import Any
from uuid import UUID, uuid4

from django import forms
from django.contrib import messages
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.http.response import HttpResponseBase
from django.shortcuts import redirect, render
from django.urls import reverse
from django.views.decorators.http import require_GET, require_http_methods, require_POST, require_safe

from console import downloads
from console.attempt_lists import AttemptFilter
from console.web.access import MemberRequest, member_required
from console.web.query_string import Chip, filtered, url_with, whole_number
from console.web.runs.control import LimitsForm, posted_key
from console.web.runs.layout import render_tab
from recipes.actions.conclude import checked, checked_controls, seal_if_due
from recipes.actions.launch import reproduce
from recipes.regrade import regrader
from runs.actions.evidence import recheck
from runs.actions.evidence.export import revoke_report, share_report, shared_run
from runs.actions.evidence.importing import MAX_BUNDLE_MIB, import_bundle
from runs.evidence.pairing import Kind
from runs.evidence.wording import ONE_CHECKPOINT
from runs.models import Attempt, Run
from runs.queries.access import get_run
from runs.queries.changes import Changes, KeptChanges, changes_in
from runs.queries.looks import named_earlier_runs, other_scorings
from runs.queries.media import task_media
from runs.queries.texts import exchanges_of, with_texts
from teams.models import Role
from teams.refusals import Conflict, Refused

CHANGES_ON_A_PAGE = 10


def changes_context(
    request: MemberRequest, changes: Changes | KeptChanges | None, labels: dict[Kind, str], worse: bool = False
) -> dict[str, Any] | None:
    """For evidence/parts/changes.html. With `worse`, the tasks that regressed are shown first."""
    if changes is None:
        return None
    counts, start = changes.counts(), whole_number(request, "from") or 0
    worse_first = counts["regressed"] and (worse or not counts["fixed"])
    asked = request.GET.get("tasks") or ("regressed" if worse_first else "fixed")
    kind: Kind = "regressed" if asked == "regressed" else "fixed"
    rows = changes.page(kind, start, CHANGES_ON_A_PAGE)
    before = exchanges_of(changes.before.run, [row.before.seq for row in rows])
    after = exchanges_of(changes.after.run, [row.after.seq for row in rows])
    listed = with_texts(
        changes.after.run, list(changes.after.run.attempts.filter(seq__in=[row.after.seq for row in rows]))
    )
    tasks = {each.seq: each.distinct_task for each in listed}
    shown = task_media(changes.after.run, tasks)

    def link(to: Kind, first: int) -> str:
        return url_with(request, **{"tasks": to, "from": first or None}) + "#changes"

    return {
        "before": changes.before.run,
        "after": changes.after.run,
        "kind": kind,
        "tabs": [Chip(label, link(each, 0), counts[each], each == kind) for each, label in labels.items()],
        "rows": [
            (row, tasks.get(seq := row.after.seq), shown.get(seq), before.get(row.before.seq), after.get(seq))
            for row in rows
        ],
        "previous_url": link(kind, max(start - CHANGES_ON_A_PAGE, 0)) if start else None,
        "next_url": link(kind, start + CHANGES_ON_A_PAGE) if start + CHANGES_ON_A_PAGE < counts[kind] else None,
    }


@require_GET
@member_required()
def comparison(request: MemberRequest, run_id: UUID) -> HttpResponse:
    run = checked(get_run(request.member, run_id), patient=False)
    worse = hasattr(run, "evidence") and run.evidence.comparison["verdict"] == "regressed"
    context = {
        "changes": changes_context(request, changes_in(run), {"fixed": "Fixed", "regressed": "Regressed"}, worse),
        "controls": checked_controls(run),
        "other_runs": other_scorings(run),
        "earlier_runs": named_earlier_runs(run),
        "share_url": downloads.share_url(request, request.member, run),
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


@require_GET
@member_required()
def bundle(request: MemberRequest, run_id: UUID) -> HttpResponseBase:
    return downloads.bundle_response(get_run(request.member, run_id), request.GET.get("outputs"))


@require_GET
@member_required()
def report(request: MemberRequest, run_id: UUID) -> HttpResponseBase:
    return downloads.report_response(get_run(request.member, run_id))


@require_GET
@member_required()
def attempts_csv(request: MemberRequest, run_id: UUID) -> HttpResponseBase:
    return downloads.csv_response(*_attempts(request, run_id), request.GET.get("transcripts"))


@require_GET
@member_required()
def attempts_json_lines(request: MemberRequest, run_id: UUID) -> HttpResponseBase:
    return downloads.json_lines_response(*_attempts(request, run_id), request.GET.get("transcripts"))


@require_GET
@member_required()
def trajectories(request: MemberRequest, run_id: UUID) -> HttpResponseBase:
    return downloads.trajectories_response(*_attempts(request, run_id))


@require_GET
@member_required()
def trajectory(request: MemberRequest, run_id: UUID, seq: int) -> HttpResponseBase:
    return downloads.trajectory_response(get_run(request.member, run_id), seq)


@require_safe
def shared_report(request: HttpRequest, key: str) -> HttpResponseBase:
    """The key in the address is all the authority that this needs."""
    try:
        return downloads.report_response(shared_run(key))
    except Conflict as refusal:
        return HttpResponse(refusal.message, "text/plain; charset=utf-8", refusal.status)


def _attempts(request: MemberRequest, run_id: UUID) -> tuple[Run, QuerySet[Attempt]]:
    run = get_run(request.member, run_id)
    return run, filtered(AttemptFilter(request.GET, run))


class ImportForm(forms.Form):
    bundle = forms.FileField(
        widget=forms.FileInput(attrs={"accept": ".zip,application/zip"}),
        help_text=f"The zip that another console exported, of up to {MAX_BUNDLE_MIB // 1024} GiB.",
    )


@require_http_methods(["GET", "POST"])
@member_required(Role.MEMBER)
def import_page(request: MemberRequest) -> HttpResponse:
    form = ImportForm(request.POST, request.FILES) if request.method == "POST" else ImportForm()
    if form.is_valid():
        try:
            run, created = import_bundle(request.member, form.cleaned_data["bundle"], regrader)
        except Refused as refusal:
            form.add_error("bundle", refusal.message)
        else:
            messages.info(
                request, "The bundle is sound, and was imported." if created else "This bundle was imported before."
            )
            return redirect("comparison", run.id)
    return render(request, "evidence/import.html", {"form": form}, status=400 if form.is_bound else 200)
