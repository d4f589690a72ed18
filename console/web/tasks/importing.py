"""Two steps: bring the files, then say which column is which. The address of the second holds all of its state."""

from collections.abc import Iterable
from typing import Any

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse
from django.views.decorators.http import require_http_methods, require_POST

from console.web.access import MemberRequest, member_required
from console.web.fields import add_refusal
from console.web.tasks.forms import DatasetForm, OptionsForm
from environments.actions.datasets import fetch_dataset
from environments.actions.task_sets import (
    TaskFile,
    TaskFiles,
    create_task_set,
    default_name,
    preview_tasks,
    upload_task_files,
    uploads_for,
)
from environments.task_sets.limits import MAX_FILES_MIB, MAX_ROWS
from environments.task_sets.options import Options
from teams.models import Role
from teams.refusals import Refused
from teams.validation import validated


@member_required(Role.MEMBER)
@require_http_methods(["GET", "POST"])
def new(request: MemberRequest) -> HttpResponse:
    if request.method == "GET":
        return _first_step(request, DatasetForm())
    try:
        return _to_columns(upload_task_files(request.member, request.FILES.getlist("files")))
    except Refused as refusal:
        return _first_step(request, DatasetForm(), refusal.message, refusal.status)


@member_required(Role.MEMBER)
@require_POST
def dataset(request: MemberRequest) -> HttpResponse:
    form = DatasetForm(request.POST)
    if form.is_valid():
        try:
            return _to_columns(
                fetch_dataset(request.member, {name: text for name, text in form.cleaned_data.items() if text})
            )
        except Refused as refusal:
            add_refusal(form, refusal)
    return _first_step(request, form, status=400)


@member_required(Role.MEMBER)
@require_http_methods(["GET", "POST"])
def columns(request: MemberRequest) -> HttpResponse:
    data = request.POST if "file" in request.POST else request.GET
    named = (each.partition(".") for each in data.getlist("file"))
    files = [{"upload": upload, "split": split or None} for upload, _, split in named]
    if not files:
        return redirect("new-task-set")
    uploads = uploads_for(request.member, validated(TaskFiles, {"files": files}).files)
    form, refused = OptionsForm(data), None
    name = request.POST.get("name") or data.get("name") or default_name(uploads)
    if "preview" in request.POST:
        state = {key: data.getlist(key) for key in ("file", "name", *form.fields) if data.get(key)}
        return redirect(reverse("map-tasks", query=state))
    body = {"files": files, "options": _valid_options(form)}
    if request.method == "POST" and form.is_valid():
        try:
            task_set, created = create_task_set(request.member, body | {"name": name})
        except Refused as refusal:
            refused = refusal
        else:
            if not created:
                messages.info(request, f"The team already has these tasks, as {task_set.name}.")
            return redirect("task-set", task_set.id)
    report = preview_tasks(request.member, body)
    form.offer(report)
    context = {"form": form, "report": report, "uploads": uploads, "name": name, "refused": refused}
    context["files"] = data.getlist("file")
    return render(request, "task_sets/columns.html", context, status=400 if request.method == "POST" else 200)


def _valid_options(form: OptionsForm) -> dict[str, Any]:
    try:
        validated(Options, form.options())
    except Refused as refusal:
        add_refusal(form, refusal)
        return {} if form.non_field_errors() else form.options()
    return form.options()


def _first_step(request: MemberRequest, form: DatasetForm, problem: str = "", status: int = 200) -> HttpResponse:
    context = {"form": form, "problem": problem, "most_mib": MAX_FILES_MIB, "most_rows": MAX_ROWS}
    return render(request, "task_sets/new.html", context, status=status)


def _to_columns(files: Iterable[TaskFile]) -> HttpResponse:
    named = [f"{file.upload}.{file.split}" if file.split else str(file.upload) for file in files]
    return redirect(reverse("map-tasks", query={"file": named}))
