from typing import Any

from django import forms

from console.web.fields import CountField
from console.web.plans.launch_form import Body, LimitedForm, text_field
from environments.splits import HELD_OUT_PERCENT
from runs.actions.uploads import store_upload

ARCHIVES = {"accept": ".zip,.tar,.gz,.tgz,.xz,.bz2"}
SANDBOXES = [("bubblewrap", "Bubblewrap: the worker's own programs"), ("docker", "Docker: each task's image")]
PHASES = [("baseline", "Baseline: an untrained model"), ("evaluation", "Evaluation: a trained model")]


class TasksForm(LimitedForm):
    tags = None  # type: ignore[assignment]
    upload = forms.FileField(
        label="Archive", required=False, widget=forms.FileInput(ARCHIVES), help_text="A zip or tar of task folders."
    )
    git_url = text_field("Or a git URL", "https://host/team/tasks.git", max_length=2000)
    git_ref = text_field("Branch, tag or commit")
    path = text_field("Folder", help_text="Look for tasks only here.", max_length=1000)
    private = forms.BooleanField(required=False, label="The repository is private: use the secret GIT_TOKEN")
    sandbox = forms.ChoiceField(choices=SANDBOXES, initial="bubblewrap", widget=forms.RadioSelect)
    image = text_field("Docker image", help_text="For tasks that name none.")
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
        return {"source": source, **self.values(*names, "spending_limit", "time_limit")}


class JobForm(forms.Form):
    job = forms.FileField(label="Job folder", widget=forms.FileInput(ARCHIVES), help_text="As a zip or tar.")
    name = text_field("Name")
    phase = forms.ChoiceField(label="Its trials are", choices=PHASES, initial="baseline", widget=forms.RadioSelect)
