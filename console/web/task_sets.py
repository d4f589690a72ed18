"""Task sets: listing, browsing and importing."""

from collections.abc import Iterable
from typing import Any
from uuid import UUID

from django import forms
from django.contrib import messages
from django.http import HttpResponse
from django.http.response import HttpResponseBase
from django.shortcuts import redirect, render
from django.urls import reverse
from django.views.decorators.http import require_GET, require_http_methods, require_POST

from console.downloads import stored_response
from console.templatetags.figures import words
from console.web.access import MemberRequest, member_required
from console.web.editing import add_refusal
from console.web.fields import CountField
from console.web.launching import without_blanks
from console.web.query_string import paged, pager_links, toggle_chip
from environments.actions import (
    TaskFile,
    TaskFiles,
    create_task_set,
    default_name,
    fetch_dataset,
    preview_tasks,
    upload_task_files,
    uploads_for,
)
from environments.episodes import Split
from environments.models import TaskSet
from environments.queries import get_task_set, task_page, task_sets_of
from environments.splits import HELD_OUT_PERCENT
from environments.task_sets.choices import FORMS
from environments.task_sets.options import Options, Report
from environments.task_sets.stored import TASKS_FILE
from environments.task_sets.table import MAX_BULK_MIB, MAX_FILES_MIB, MAX_ROWS
from teams.models import Role
from teams.refusals import Refused
from teams.validation import validated

# No column can have this name.
NONE = "-"
AUTOMATIC = ("", "Automatic")
PAGE_TASKS = 50


class DatasetForm(forms.Form):
    dataset = forms.CharField(widget=forms.TextInput(attrs={"placeholder": "openai/gsm8k", "spellcheck": "false"}))
    config = forms.CharField(label="Configuration", required=False, help_text="Or the path of one data file.")
    test_split = forms.CharField(required=False, help_text="The one to hold out, of several.")
    revision = forms.CharField(required=False, help_text="A branch, tag or commit.")


def _select(label: str, help_text: str = "", choices: Any = ()) -> forms.CharField:
    """Any value is taken: which columns and sheets there are is known only once the file has been read."""
    widget = forms.Select(choices=[AUTOMATIC, *choices])
    return forms.CharField(label=label, required=False, strip=False, help_text=help_text, widget=widget)


def _columns(label: str) -> forms.CharField:
    return forms.CharField(label=label, required=False, help_text="Columns with commas between them, or - for none.")


class OptionsForm(forms.Form):
    sheet = _select("Sheet")
    prompt = _select("Prompt", "Text, or chat messages.")
    more = _select("Followed by", "A second column of the prompt.")
    last = _select("And then by")
    media = _columns("Images or audio")  # type: ignore[assignment]
    instruction = forms.CharField(required=False, help_text="Ends every task's prompt, such as “Transcribe this.”")
    answer = _select("Answer")
    split = _select("Split column")
    split_by_content = forms.BooleanField(label="Ignore the given split", required=False)
    evaluation_only = forms.BooleanField(label="Evaluation only: hold out every task", required=False)
    skip_bad_rows = forms.BooleanField(label="Skip bad rows", required=False)
    skip_conflicts = forms.BooleanField(label="Skip conflicts: keep each prompt's first answer", required=False)
    text_only = forms.BooleanField(label="Text only: leave out images, sound and tools", required=False)
    held_out_percent = CountField(label="Held out, in percent", required=False, help_text="When content decides.")
    system = _select("System message")
    solution = _select("Solution", "A whole right reply, for a warm start.")
    answer_after = forms.CharField(
        label="The answer follows", required=False, help_text="A mark such as ####, or - for none."
    )
    answer_list = _select("Of a list of answers", choices=[("any", "Any one passes"), ("whole", "All must be given")])
    aliases = _columns("Other accepted answers")
    choices = _columns("Choices")
    distractors = _columns("Wrong choices")
    tests = _columns("Tests of the reply's code")
    tools = _select("Tools", "The answer is then the calls that the model should make.")
    answer_form = _select(
        "The answer names its choice by", choices=[(key, text.capitalize()) for key, text in FORMS.items()]
    )
    decimal_mark = _select("Decimal mark", choices=[("point", "Point: 3.5"), ("comma", "Comma: 3,5")])
    header_row = CountField(required=False, help_text="0 when there is no header.")
    delimiter = _select("Delimiter", choices=[(",", "Comma"), (";", "Semicolon"), ("\t", "Tab"), ("|", "Bar")])
    encoding = forms.CharField(required=False, help_text="Such as cp1251 or shift_jis.")

    BASIC = (
        "sheet",
        "prompt",
        "more",
        "last",
        "media",
        "instruction",
        "answer",
        "split",
        "split_by_content",
        "evaluation_only",
        "skip_bad_rows",
    )
    LISTS = ("media", "aliases", "choices", "distractors", "tests")

    def options(self) -> dict[str, Any]:
        """From the valid fields only, so that one mistake does not prevent the preview."""
        self.is_valid()
        given = {
            name: "" if value == NONE else value for name, value in self.cleaned_data.items() if value or value == 0
        }
        more = [given.pop(name, None) for name in ("more", "last")]
        if given.get("prompt"):
            given["prompt"] = [given["prompt"], *filter(None, more)]
        for name in filter(given.get, self.LISTS):
            given[name] = [column.strip() for column in given[name].split(",")]
        return given

    def offer(self, report: Report) -> None:
        """Offer the file's columns and sheets as choices, and show what Automatic chose."""
        columns, found = [(name, name) for name in report.columns], report.mapping
        for name in ("prompt", "answer", "split", "system", "solution", "tools"):
            guess = getattr(found, name)
            guess = " + ".join(guess) if isinstance(guess, list) else "none" if guess == "" else guess
            automatic = AUTOMATIC if self.data.get(name) or not guess else ("", f"Automatic: {guess}")
            self.fields[name].widget.choices = [
                automatic,
                *columns,
                *[(NONE, "None")] * (name != "prompt" or bool(found.media)),
            ]
        for name in ("more", "last"):
            self.fields[name].widget.choices = [("", "Nothing"), *columns]
        self.fields["sheet"].widget.choices = [AUTOMATIC, *((name, name) for name in report.sheets)]
        lists = {name: ", ".join(getattr(found, name) or []) for name in self.LISTS}
        for name, guess in {**lists, "answer_after": found.answer_after, "held_out_percent": HELD_OUT_PERCENT}.items():
            self.fields[name].widget.attrs["placeholder"] = guess or ""

    @property
    def advanced(self) -> list[forms.BoundField]:
        return [field for field in self if field.name not in self.BASIC]

    @property
    def uses_advanced(self) -> bool:
        return any(field.data or field.errors for field in self.advanced)


@member_required()
@require_GET
def task_sets(request: MemberRequest) -> HttpResponse:
    return render(request, "task_sets/list.html", paged(request, task_sets_of(request.member.team).defer("report")))


@member_required()
@require_GET
def task_set(request: MemberRequest, task_set_id: UUID) -> HttpResponse:
    found = get_task_set(request.member.team, task_set_id)
    has_check = "run" in found.report and found.team.runs.filter(pk=found.report["run"]).exists()
    context = {"task_set": found, "has_check": has_check, "body": f"task_sets/{found.adapter}.html"}
    if found.path == TASKS_FILE:
        context |= _tasks_context(request, found)
    return render(request, "task_sets/detail.html", context)


def _tasks_context(request: MemberRequest, found: TaskSet) -> dict[str, Any]:
    page = task_page(found, request.GET, PAGE_TASKS)
    counts = {split.value: count for split in Split if (count := found.splits.get(split))}
    return {
        "report": Report.model_validate(found.report),
        "tasks": page.tasks,
        "chips": [toggle_chip(request, "split", split, words(split), count) for split, count in counts.items()],
        **pager_links(request, page.next_cursor),
    }


@member_required()
@require_GET
def download(request: MemberRequest, task_set_id: UUID) -> HttpResponseBase:
    return stored_response(get_task_set(request.member.team, task_set_id))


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
            return _to_columns(fetch_dataset(request.member, without_blanks(form.cleaned_data)))
        except Refused as refusal:
            add_refusal(form, refusal)
    return _first_step(request, form, status=400)


@member_required(Role.MEMBER)
@require_http_methods(["GET", "POST"])
def columns(request: MemberRequest) -> HttpResponse:
    """The second step of an import: say which column is which. Its URL holds all of its state."""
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
    context["most_bulk_gib"] = MAX_BULK_MIB // 1024
    return render(request, "task_sets/new.html", context, status=status)


def _to_columns(files: Iterable[TaskFile]) -> HttpResponse:
    named = [f"{file.upload}.{file.split}" if file.split else str(file.upload) for file in files]
    return redirect(reverse("map-tasks", query={"file": named}))
