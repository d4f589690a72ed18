"""Imports of Harbor tasks and jobs."""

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
from console.web.launching import Body, without_blanks
from console.web.query_string import numbered_page_links
from console.web.runs.layout import can_change
from console.web.sources import ARCHIVES, SourceForm, archive_field, source_page
from environments.harnesses.definition import CLOUD_TITLES
from environments.queries import get_check, report_of, task_set_of
from environments.splits import HELD_OUT_PERCENT
from recipes.actions.conclude import seal_if_due
from recipes.actions.harbor import import_tasks
from recipes.actions.imported_results import import_job
from runs.queries.workers import waiting_for
from teams.models import Role
from teams.refusals import Refused

SANDBOXES = [("bubblewrap", "Bubblewrap: the worker's own programs"), ("docker", "Docker: each task's image")]
SANDBOXES += [(name, f"{title}: in the cloud, billed by the second") for name, title in CLOUD_TITLES.items()]
PHASES = [("baseline", "Baseline: an untrained model"), ("evaluation", "Evaluation: a trained model")]
TASKS_ON_A_PAGE = 100


class TasksForm(SourceForm):
    upload = archive_field("A zip or tar of task folders, or of SWE-smith's files.")
    git_url = text_field("Or a git URL", "https://host/team/tasks.git", max_length=2000)
    path = text_field("Folder", help_text="Look for tasks only here.", max_length=1000)
    sandbox = forms.ChoiceField(choices=SANDBOXES, initial="bubblewrap", widget=forms.RadioSelect)
    image = text_field("Docker image", help_text="For tasks that name none.")
    secrets = text_field(
        "Secrets", help_text="The names of the team's secrets that tasks may read, with spaces between."
    )
    held_out_percent = CountField(label="Held out, in percent", required=False, initial=HELD_OUT_PERCENT)
    evaluation_only = forms.BooleanField(required=False, label="For evaluation only: hold out every task")

    def body(self) -> Body:
        secrets = self.cleaned_data["secrets"].replace(",", " ").split()
        named = self.values("sandbox", "image", "held_out_percent", "evaluation_only")
        return super().body() | {"secrets": secrets, **named}


class JobForm(forms.Form):
    job = forms.FileField(label="Job folder", widget=forms.FileInput(ARCHIVES), help_text="As a zip or tar.")
    name = text_field("Name")
    phase = forms.ChoiceField(label="Its trials are", choices=PHASES, initial="baseline", widget=forms.RadioSelect)


@require_http_methods(["GET", "POST"])
@member_required(Role.MEMBER)
def new_tasks(request: MemberRequest) -> HttpResponse:
    return source_page(request, TasksForm, "harbor/new_tasks.html", import_tasks, "harbor-check")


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
