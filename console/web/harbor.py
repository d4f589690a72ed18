"""Imports of Harbor tasks and jobs."""

from typing import Any
from uuid import UUID

from django import forms
from django.contrib import messages
from django.core.paginator import Paginator
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_GET, require_http_methods

from console.web.access import MemberRequest, member_required, render_live
from console.web.editing import add_refusal
from console.web.fields import CountField, text_field
from console.web.launching import Body, LimitedForm, form_key, launch_key, without_blanks
from console.web.query_string import numbered_page_links
from console.web.runs.layout import can_change
from environments.harnesses.definition import CLOUD_TITLES
from environments.queries import get_check, report_of, task_set_of
from environments.splits import HELD_OUT_PERCENT
from recipes.actions.conclude import seal_if_due
from recipes.actions.harbor import import_tasks
from recipes.actions.imported_results import import_job
from runs.actions.storage import store_upload
from runs.queries.workers import waiting_for
from teams.models import Role
from teams.refusals import Refused

ARCHIVES = {"accept": ".zip,.tar,.gz,.tgz,.xz,.bz2"}
SANDBOXES = [("bubblewrap", "Bubblewrap: the worker's own programs"), ("docker", "Docker: each task's image")]
SANDBOXES += [(name, f"{title}: in the cloud, billed by the second") for name, title in CLOUD_TITLES.items()]
PHASES = [("baseline", "Baseline: an untrained model"), ("evaluation", "Evaluation: a trained model")]
TASKS_ON_A_PAGE = 100


class TasksForm(LimitedForm):
    tags = None  # type: ignore[assignment]
    upload = forms.FileField(
        label="Archive",
        required=False,
        widget=forms.FileInput(ARCHIVES),
        help_text="A zip or tar of task folders, or of SWE-smith's files.",
    )
    git_url = text_field("Or a git URL", "https://host/team/tasks.git", max_length=2000)
    git_ref = text_field("Branch, tag or commit")
    path = text_field("Folder", help_text="Look for tasks only here.", max_length=1000)
    private = forms.BooleanField(required=False, label="The repository is private: use the secret GIT_TOKEN")
    sandbox = forms.ChoiceField(choices=SANDBOXES, initial="bubblewrap", widget=forms.RadioSelect)
    image = text_field("Docker image", help_text="For tasks that name none.")
    secrets = text_field(
        "Secrets", help_text="The names of the team's secrets that tasks may read, with spaces between."
    )
    held_out_percent = CountField(label="Held out, in percent", required=False, initial=HELD_OUT_PERCENT)
    evaluation_only = forms.BooleanField(required=False, label="For evaluation only: hold out every task")

    def clean(self) -> dict[str, Any]:
        if not self.errors and bool(self.cleaned_data["upload"]) == bool(self.cleaned_data["git_url"]):
            self.add_error("upload", "Choose an archive or give a git URL, and not both.")
        return self.cleaned_data

    def body(self) -> Body:
        file, source = self.cleaned_data["upload"], self.values("git_url", "git_ref")
        if file:
            source = {"upload": str(store_upload(self.member, file.name, file).id)}
        names = ("name", "path", "private", "sandbox", "image", "held_out_percent", "evaluation_only")
        secrets = self.cleaned_data["secrets"].replace(",", " ").split()
        return {"source": source, "secrets": secrets, **self.values(*names, "spending_limit", "time_limit")}


class JobForm(forms.Form):
    job = forms.FileField(label="Job folder", widget=forms.FileInput(ARCHIVES), help_text="As a zip or tar.")
    name = text_field("Name")
    phase = forms.ChoiceField(label="Its trials are", choices=PHASES, initial="baseline", widget=forms.RadioSelect)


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
            form.show_refusal(refusal)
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
        **numbered_page_links(request, page),
    }
    return render_live(request, "harbor/check.html", context)


@require_http_methods(["GET", "POST"])
@member_required(Role.MEMBER)
def new_job(request: MemberRequest) -> HttpResponse:
    form = JobForm(request.POST, request.FILES) if request.method == "POST" else JobForm()
    if form.is_valid():
        options = without_blanks(form.cleaned_data)
        try:
            run, created = import_job(request.member, options.pop("job"), options)
        except Refused as refusal:
            add_refusal(form, refusal)
        else:
            messages.info(request, "The job was imported." if created else "This job was imported before.")
            return redirect("run", run.id)
    return render(request, "harbor/new_job.html", {"form": form}, status=400 if form.is_bound else 200)
