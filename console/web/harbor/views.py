from uuid import UUID

from django.contrib import messages
from django.core.paginator import Paginator
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_GET, require_http_methods

from console.web.access import MemberRequest, member_required
from console.web.fields import add_refusal
from console.web.harbor.forms import JobForm, TasksForm
from console.web.live import render_live
from console.web.plans.launch_form import given
from console.web.plans.launching import form_key, launch_key
from console.web.runs.address import changed
from console.web.runs.layout import can_change
from environments.queries.harbor import get_check, report_of, task_set_of
from recipes.actions.evidence import seal_if_due
from recipes.actions.harbor_jobs import import_job
from recipes.actions.harbor_tasks import import_tasks
from runs.queries.workers import waiting_for
from teams.models import Role
from teams.refusals import Refused

TASKS_ON_A_PAGE = 100


@require_http_methods(["GET", "POST"])
@member_required(Role.MEMBER)
def new_tasks(request: MemberRequest) -> HttpResponse:
    member = request.member
    if request.method == "GET":
        form = TasksForm(member, initial={"spending_limit": member.team.default_spending_limit or "1.00"})
    elif (form := TasksForm(member, request.POST, request.FILES)).is_valid():
        try:
            body = form.body()
            return redirect("harbor-check", import_tasks(member, body, launch_key(request, body)).id)
        except Refused as refusal:
            form.refuse(refusal)
    context = {"form": form, "form_key": form_key(request)}
    return render(request, "harbor/new_tasks.html", context, status=400 if form.is_bound else 200)


@require_GET
@member_required()
def check(request: MemberRequest, run_id: UUID) -> HttpResponse:
    run = seal_if_due(get_check(request.member, run_id))
    report = report_of(run)
    tasks = Paginator([*report.left_out, *report.used] if report else [], TASKS_ON_A_PAGE)
    page = tasks.get_page(request.GET.get("page"))
    context = {
        "run": run,
        "live": can_change(run),
        "waiting_for": waiting_for(run),
        "report": report,
        "task_set": task_set_of(run),
        "tasks": page,
        "earlier_url": changed(request, page=page.number - 1) if page.has_previous() else None,
        "later_url": changed(request, page=page.number + 1) if page.has_next() else None,
    }
    return render_live(request, "harbor/check.html", context)


@require_http_methods(["GET", "POST"])
@member_required(Role.MEMBER)
def new_job(request: MemberRequest) -> HttpResponse:
    form = JobForm(request.POST, request.FILES) if request.method == "POST" else JobForm()
    if form.is_valid():
        options = given(form.cleaned_data)
        try:
            run, created = import_job(request.member, options.pop("job"), options)
        except Refused as refusal:
            add_refusal(form, refusal)
        else:
            messages.info(request, "The job was imported." if created else "This job was imported before.")
            return redirect("run", run.id)
    return render(request, "harbor/new_job.html", {"form": form}, status=400 if form.is_bound else 200)
