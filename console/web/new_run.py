"""The page that launches a custom command or creates an external run."""

import re
import tarfile
import zipfile
from functools import cached_property
from itertools import groupby
from pathlib import PurePath
from typing import Any
from uuid import UUID

from django import forms
from django.core.files.uploadedfile import UploadedFile
from django.db.models import Exists, OuterRef, QuerySet
from django.http import HttpResponse, QueryDict
from django.shortcuts import redirect, render
from django.urls import reverse
from django.views.decorators.http import require_http_methods, require_POST

from console.api.requests import MAX_FILE_MIB
from console.web.access import MemberRequest, member_required
from console.web.fields import (
    CommandField,
    ConfigField,
    CountField,
    DurationField,
    LinesField,
    VariablesField,
    code_box,
    text_field,
)
from console.web.launching import (
    Body,
    LaunchForm,
    PlacedForm,
    form_key,
    form_preview,
    initial_body,
    submit_launch,
    without_blanks,
)
from environments.catalog import all_entries
from recipes.plans.custom import default_runtime
from recipes.queries.recipes import recipe_of
from runs.actions.storage import store_upload
from runs.models import Output, Upload
from runs.protocol.vocabulary import Runtime
from runs.queries.clusters import clusters
from runs.queries.spending import may_use_process
from runs.queries.workers import online_workers
from teams.models import Membership, Role
from teams.queries import secret_names
from teams.refusals import Conflict, Refused

MAX_INPUTS = 100
RECENT_SOURCES = 50
NEW_FILE = ""
Choices = list[tuple[str, Any]]
REPORTED_MODES = [("train_and_compare", "Training"), ("evaluate", "Evaluation only")]
_RUNTIMES = {Runtime.PROCESS: "Plain process", Runtime.BUBBLEWRAP: "Bubblewrap sandbox", Runtime.DOCKER: "Docker"}
_MAX_FILE_SIZE = f"{MAX_FILE_MIB // 1024} GiB"
_EXECUTION_FIELDS = ("setup_command", "runtime", "gpus", "memory_mb", "disk_mb", "env", "secrets", "grace_seconds")


def _source_choices(member: Membership, named: list[str]) -> Choices:
    """What an input can come from. The sources that a form already `named` stay, however old they are."""
    with_outputs = member.team.runs.filter(Exists(Output.objects.filter(run=OuterRef("pk"))), ingested_at__isnull=False)
    folders = {f"folder:{name}" for worker in (*online_workers(), *clusters()) for name in worker.folders}
    folders |= {source for source in named if source.startswith("folder:")}
    choices: Choices = [
        (NEW_FILE, "Upload a file"),
        ("Read-only folders", [(folder, folder.partition(":")[2]) for folder in sorted(folders)]),
        ("Outputs of a run", _stored_choices("run", with_outputs, "name", named)),
        ("Uploads", _stored_choices("upload", member.team.uploads.all(), "path", named)),
    ]
    return [choice for choice in choices if choice[1]]


def _stored_choices(kind: str, rows: QuerySet[Any], title: str, named: list[str]) -> Choices:
    """The most recent rows, and those that are named as `kind:id`."""
    wanted = [row_id for source in named if (row_id := _uuid_after(f"{kind}:", source))]
    newest = rows.order_by("-created_at").values_list("id", title, "created_at")
    found = dict.fromkeys([*newest[:RECENT_SOURCES], *newest.filter(pk__in=wanted)])
    return [(f"{kind}:{row_id}", f"{name} ({moment:%d %b %H:%M} UTC)") for row_id, name, moment in found]


def _uuid_after(prefix: str, source: str) -> UUID | None:
    try:
        return forms.UUIDField().to_python(source.removeprefix(prefix)) if source.startswith(prefix) else None
    except forms.ValidationError:
        return None


def _as_row(source: Body) -> Body:
    """An input of a launch body, as the form shows it."""
    kind = next(kind for kind in ("upload", "run", "folder") if source.get(kind))
    return {"name": source["name"], "source": f"{kind}:{source[kind]}", "path": source.get("path")}


class InputForm(forms.Form):
    """One row of a custom run's inputs."""

    name = text_field("Name", "dataset", max_length=100)
    file = forms.FileField(required=False)
    path = text_field("Only these outputs", "checkpoints/**", max_length=1024)

    def __init__(self, *args: Any, sources: Choices, awaits_files: bool, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fields["source"] = forms.ChoiceField(label="From", required=False, choices=sources)
        self._awaits_files = awaits_files

    def clean(self) -> None:
        name, source = self.cleaned_data.get("name"), self.cleaned_data.get("source")
        if source and name == "":
            self.add_error("name", "Name this input. The job finds it at $HELDOUT_INPUTS/NAME.")
        if name and source == NEW_FILE and not self._awaits_files:
            self.add_error("file", "Choose a file, or another source.")

    def body(self) -> Body | None:
        kind, _, value = self.cleaned_data.get("source", "").partition(":")
        if not kind:
            return None
        path = self.cleaned_data["path"] if kind == "run" else None
        return without_blanks({"name": self.cleaned_data["name"], kind: value, "path": path})


InputFormSet = forms.formset_factory(InputForm, extra=0, max_num=MAX_INPUTS, absolute_max=MAX_INPUTS, validate_max=True)


def environment_choices() -> list[tuple[str, Any]]:
    entries = sorted(all_entries(), key=lambda entry: (entry.project.name.lower(), entry.name.lower()))
    by_project = groupby(entries, lambda entry: entry.project.name)
    return [(project, [(entry.id, entry.name) for entry in group]) for project, group in by_project]


class ReportedForm(LaunchForm):
    """The fields of a run whose results are self-reported."""

    mode = forms.ChoiceField(label="Purpose", choices=REPORTED_MODES, required=False)
    environment = forms.ChoiceField(
        label="Catalog environment", required=False, choices=lambda: [("", "None"), *environment_choices()]
    )
    environment_label = text_field("Environment label")
    model_label = text_field("Model label")
    algorithm_label = text_field("Algorithm label", "RLHF, PPO, GRPO")
    task_target = CountField(label="Task target", required=False, min_value=1, help_text="For the progress bar.")
    final_step = CountField(
        label="Final step",
        required=False,
        min_value=0,
        help_text="If you evaluate at several steps, this spares the verdict a correction for several looks.",
    )
    config = ConfigField(
        required=False,
        widget=code_box("lr = 1e-5\nbatch_size = 32"),
        help_text="A JSON object, or name = value on each line. The runs list shows these as sortable columns.",
    )
    outputs = LinesField(
        required=False,
        widget=code_box("checkpoints/**\nresults.json", 2),
        help_text="Files or folders to keep, one on each line, relative to the working folder. ** spans folders.",
    )
    notes = forms.CharField(required=False, max_length=100_000, widget=forms.Textarea({"rows": 2}))

    def body(self) -> Body:
        body = super().body() | self.values(*ReportedForm.declared_fields)
        if body.get("mode") != "evaluate":
            body.pop("mode", None)
        return body

    @property
    def description_rows(self) -> list[list[forms.BoundField]]:
        rows = [
            ("name", "tags"),
            ("environment", "environment_label", "mode"),
            ("task_target", "final_step"),
            ("model_label", "algorithm_label"),
        ]
        return [[self[name] for name in row] for row in rows]


class ExternalForm(ReportedForm):
    idle_timeout = DurationField(
        label="Idle timeout",
        required=False,
        initial=3600,
        help_text="Silent for longer than this, the run is marked lost until it reports again.",
    )

    def body(self) -> Body:
        return {"external": True, **self.values("idle_timeout"), **super().body()}


class CommandForm(ReportedForm, PlacedForm):
    data: QueryDict

    command = CommandField(
        widget=code_box("python train.py --steps 500"),
        error_messages={"required": "Enter the command to run."},
        help_text="As you would type it in a terminal. Pipes, variables and several lines go through sh.",
    )
    setup_command = CommandField(
        label="Set-up command",
        required=False,
        widget=code_box("pip install -r requirements.txt", 1),
        help_text="Runs first, in the same folder. Its time is billed too.",
    )
    code = forms.ChoiceField(
        required=False,
        widget=forms.RadioSelect,
        choices=[("none", "None"), ("upload", "Upload an archive"), ("git", "Git repository")],
    )
    archive = forms.FileField(
        label="Zip or tar file",
        required=False,
        help_text=f"Up to {_MAX_FILE_SIZE}, unpacked into the job's working folder.",
    )
    git_url = text_field(
        "Git URL", "https://…", "For a private repository, tick a secret named GIT_TOKEN.", max_length=2000
    )
    git_ref = text_field("Branch, tag or commit", "The default branch")
    image = text_field("Docker image", "python:3.12")
    gpus = CountField(label="GPUs", required=False, min_value=0)
    memory_mb = CountField(label="Memory limit (MiB)", required=False, min_value=1)
    disk_mb = CountField(label="Disk quota (MiB)", required=False, min_value=1)
    grace_seconds = DurationField(
        label="Grace period", required=False, unit="s", help_text="From SIGTERM to SIGKILL: time to checkpoint."
    )
    env = VariablesField(
        label="Environment variables",
        required=False,
        widget=code_box("WANDB_PROJECT=my-project"),
        help_text="NAME=value on each line. Everyone in the team can read these, so keep keys in secrets.",
    )

    def __init__(self, member: Membership, data: Any = None, files: Any = None, start: Body | None = None) -> None:
        """`start` is a launch body to fill the form from. A preview has no `files`: they come with the launch."""
        super().__init__(member, data and data.copy(), initial=_initial(member, start or {}))
        self._files = files
        self._refused_files: list[str] = []
        self._offer_runtimes()
        self._offer_secrets()
        self._offer_uploads()

    @cached_property
    def inputs(self) -> Any:
        rows = [_as_row(source) for source in self.initial.get("inputs", [])]
        named = [str(value) for name, value in self.data.items() if re.fullmatch(r"inputs-\d+-source", name)]
        sources = _source_choices(self.member, named + [row["source"] for row in rows])
        options = {"sources": sources, "awaits_files": self._files is None}
        data = self.data if "inputs-TOTAL_FORMS" in self.data else None
        return InputFormSet(data, prefix="inputs", initial=None if data else rows, form_kwargs=options)

    def store_files(self) -> list[str]:
        kept = []
        for name, file in self._files.items():
            try:
                kept.append(self._keep(name, file))
            except Refused as refusal:
                self._refused_files.append(refusal.message)
        self._offer_uploads()
        return [upload.sha256 for upload in kept if upload]

    def _keep(self, name: str, file: UploadedFile) -> Upload | None:
        row = name.removesuffix("-file")
        is_code = name == "archive" and self.data.get("code") == "upload"
        choice = "upload" if is_code else f"{row}-source"
        if not (is_code or row.startswith("inputs-")) or self.data.get(choice, NEW_FILE) != NEW_FILE:
            return None
        if (file.size or 0) > MAX_FILE_MIB * 2**20:
            raise Refused(
                f"{file.name} is over the limit of {_MAX_FILE_SIZE}. Ask the operator for a read-only folder."
            )
        if is_code and not _is_archive(file):
            raise Refused(f"{file.name} is not a zip or tar archive.")
        upload = store_upload(self.member, file.name or "upload", file)
        self.data[choice] = f"upload:{upload.id}"
        if not (is_code or self.data.get(f"{row}-name")):
            self.data[f"{row}-name"] = re.sub(r"^\W|[^\w.-]", "_", PurePath(upload.path).stem)[:100]
        return upload

    def clean(self) -> None:
        for message in self._refused_files:
            self.add_error(None, message)
        code = self.cleaned_data.get("code")
        if code == "git" and self.cleaned_data.get("git_url") == "":
            self.add_error("git_url", "Enter the repository's URL.")
        if code == "upload" and self.cleaned_data.get("upload") == NEW_FILE and self._files is not None:
            self.add_error("archive", "Choose a zip or tar archive.")
        if self.inputs.is_bound and not self.inputs.is_valid():
            causes = [error for row in self.inputs for errors in row.errors.values() for error in errors]
            self.add_error(None, f"Inputs: {' '.join(dict.fromkeys([*self.inputs.non_form_errors(), *causes]))}")

    def body(self) -> Body:
        rows = self.inputs if self.inputs.is_bound else []
        parts = {"code": self._code(), "inputs": [source for row in rows if (source := row.body())]}
        runtime = self.cleaned_data["runtime"]
        image = self.values("image") if runtime == Runtime.DOCKER or not (runtime or self.offers_clusters) else {}
        return self.values("command") | without_blanks(parts) | self.values(*_EXECUTION_FIELDS) | image | super().body()

    def _code(self) -> Body:
        if self.cleaned_data["code"] == "upload":
            return without_blanks({"upload": self.cleaned_data["upload"].removeprefix("upload:")})
        return self.values("git_url", "git_ref") if self.cleaned_data["code"] == "git" else {}

    def _offer_runtimes(self) -> None:
        on_hosts = may_use_process(self.member)
        allowed = on_hosts or any(may_use_process(self.member, each.name) for each in self.clusters)
        choices: Choices = [(name, label) for name, label in _RUNTIMES.items() if allowed or name != Runtime.PROCESS]
        if self.offers_clusters:
            # A member gets a sandbox on a worker, and a plain process in a pod.
            choices.insert(0, ("", "The default where it runs"))
        if self.initial.get("image") or not self.offers_clusters:
            self.initial.setdefault("runtime", default_runtime(self.member, self.initial.get("image")))
        help_text = "A plain process can read whatever the worker can." if on_hosts else ""
        self.fields["runtime"] = forms.ChoiceField(required=False, choices=choices, help_text=help_text)

    def _offer_secrets(self) -> None:
        """A cloned run's secret that has since been deleted stays on offer, so that the launch can say so."""
        names = {*secret_names(self.member.team), *self.initial.get("secrets", [])}
        choices = [(name, name) for name in sorted(names | set(self.data.getlist("secrets")))]
        widget = forms.CheckboxSelectMultiple
        self.fields["secrets"] = forms.MultipleChoiceField(required=False, choices=choices, widget=widget)

    def _offer_uploads(self) -> None:
        named = [self.data.get("upload", ""), self.initial.get("upload", "")]
        earlier = _stored_choices("upload", self.member.team.uploads.all(), "path", named)
        choices = [(NEW_FILE, "A new file"), *earlier]
        self.fields["upload"] = forms.ChoiceField(label="Archive", required=False, choices=choices)


def _is_archive(file: UploadedFile) -> bool:
    found = tarfile.is_tarfile(file) or zipfile.is_zipfile(file)
    file.seek(0)
    return found


def _initial(member: Membership, start: Body) -> Body:
    start = without_blanks(start)
    code = without_blanks(start.get("code", {}))
    defaults = {"gpus": 0, "grace_seconds": 30, "spending_limit": member.team.default_spending_limit}
    initial = {**defaults, **start, **code}
    if "upload" in code:
        return initial | {"code": "upload", "upload": f"upload:{code['upload']}"}
    return initial | {"code": "git" if code else "none"}


@member_required(Role.MEMBER)
@require_http_methods(["GET", "POST"])
def new_run(request: MemberRequest) -> HttpResponse:
    if request.method == "POST":
        form = _posted_form(request, request.FILES)
        answer = submit_launch(request, form)
        return _page(request, form, answer) if isinstance(answer, int) else answer
    start = initial_body(request, own_command=True)
    if "recipe" in start:
        return _to_recipe(request, start["recipe"])
    if "candidate" in start:
        return redirect(f"{reverse('evaluate')}?{request.GET.urlencode()}")
    if "external" in start or request.GET.get("kind") == "external":
        return _page(request, ExternalForm(request.member, initial=start))
    return _page(request, CommandForm(request.member, start=start))


@member_required(Role.MEMBER)
@require_POST
def new_run_preview(request: MemberRequest) -> HttpResponse:
    return render(request, "plans/preview.html", form_preview(request, _posted_form(request, None)))


def _posted_form(request: MemberRequest, files: object) -> LaunchForm:
    if request.POST.get("kind") == "external":
        return ExternalForm(request.member, request.POST)
    return CommandForm(request.member, request.POST, files)


def _page(request: MemberRequest, form: LaunchForm, status: int = 200) -> HttpResponse:
    context = {"form": form, "form_key": form_key(request), "external": isinstance(form, ExternalForm)}
    if form.is_bound:
        context |= form_preview(request, form)
    else:
        context["preview_at_once"] = context["external"] or "command" in form.initial
    return render(request, "plans/new_run.html", context, status=status)


def _to_recipe(request: MemberRequest, recipe_id: str) -> HttpResponse:
    if recipe_of(request.member.team, recipe_id) is None:
        raise Conflict(f"This console no longer has the recipe {recipe_id}, so the run cannot be cloned.")
    return redirect(f"{reverse('recipe', args=[recipe_id])}?{request.GET.urlencode()}")
