import re
import tarfile
import zipfile
from functools import cached_property
from pathlib import PurePath
from typing import Any

from django import forms
from django.core.files.uploadedfile import UploadedFile
from django.http import QueryDict

from console.api.external.bodies import MAX_FILE_MIB
from console.web.fields import CommandField, CountField, DurationField
from console.web.plans.input_form import NEW_FILE, InputFormSet, as_row, source_choices, stored_choices
from console.web.plans.launch_form import Body, LimitedForm, given, text_field
from console.web.plans.lists import VariablesField, code_box
from console.web.plans.reported_form import ReportedForm
from recipes.plans.custom import default_runtime
from runs.actions.uploads import store_upload
from runs.models import Upload
from runs.protocol.vocabulary import Runtime
from runs.queries.blockers import may_use_process
from teams.models import Membership
from teams.queries import secret_names
from teams.refusals import Refused

_RUNTIMES = {Runtime.PROCESS: "Plain process", Runtime.BUBBLEWRAP: "Bubblewrap sandbox", Runtime.DOCKER: "Docker"}
_LARGEST = f"{MAX_FILE_MIB // 1024} GiB"
_EXECUTION = ("setup_command", "runtime", "gpus", "memory_mb", "disk_mb", "env", "secrets", "grace_seconds")


class CommandForm(ReportedForm, LimitedForm):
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
        label="Zip or tar file", required=False, help_text=f"Up to {_LARGEST}, unpacked into the job's working folder."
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
        rows = [as_row(source) for source in self.initial.get("inputs", [])]
        named = [str(value) for name, value in self.data.items() if re.fullmatch(r"inputs-\d+-source", name)]
        sources = source_choices(self.member, named + [row["source"] for row in rows])
        options = {"sources": sources, "awaits_files": self._files is None}
        data = self.data if "inputs-TOTAL_FORMS" in self.data else None
        return InputFormSet(data, prefix="inputs", initial=None if data else rows, form_kwargs=options)

    def keep_files(self) -> list[str]:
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
            raise Refused(f"{file.name} is over the limit of {_LARGEST}. Ask the operator for a read-only folder.")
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
        image = self.values("image") if self.cleaned_data["runtime"] in (Runtime.DOCKER, "") else {}
        return self.values("command") | given(parts) | self.values(*_EXECUTION) | image | super().body()

    def _code(self) -> Body:
        if self.cleaned_data["code"] == "upload":
            return given({"upload": self.cleaned_data["upload"].removeprefix("upload:")})
        return self.values("git_url", "git_ref") if self.cleaned_data["code"] == "git" else {}

    def _offer_runtimes(self) -> None:
        allowed = may_use_process(self.member)
        choices = [(name, label) for name, label in _RUNTIMES.items() if allowed or name != Runtime.PROCESS]
        help_text = "A plain process can read whatever the worker can." if allowed else ""
        self.fields["runtime"] = forms.ChoiceField(required=False, choices=choices, help_text=help_text)

    def _offer_secrets(self) -> None:
        """A cloned run's secret that has since been deleted stays on offer, so that the launch can say so."""
        names = {*secret_names(self.member.team), *self.initial.get("secrets", [])}
        choices = [(name, name) for name in sorted(names | set(self.data.getlist("secrets")))]
        widget = forms.CheckboxSelectMultiple
        self.fields["secrets"] = forms.MultipleChoiceField(required=False, choices=choices, widget=widget)

    def _offer_uploads(self) -> None:
        named = [self.data.get("upload", ""), self.initial.get("upload", "")]
        earlier = stored_choices("upload", self.member.team.uploads.all(), "path", named)
        choices = [(NEW_FILE, "A new file"), *earlier]
        self.fields["upload"] = forms.ChoiceField(label="Archive", required=False, choices=choices)


def _is_archive(file: UploadedFile) -> bool:
    found = tarfile.is_tarfile(file) or zipfile.is_zipfile(file)
    file.seek(0)
    return found


def _initial(member: Membership, start: Body) -> Body:
    start = given(start)
    code = given(start.get("code", {}))
    defaults = {"gpus": 0, "grace_seconds": 30, "spending_limit": member.team.default_spending_limit}
    initial = {**defaults, "runtime": default_runtime(member, start.get("image")), **start, **code}
    if "upload" in code:
        return initial | {"code": "upload", "upload": f"upload:{code['upload']}"}
    return initial | {"code": "git" if code else "none"}
