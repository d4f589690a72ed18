"""The fields of a run whose results are self-reported, and the form of one that executes elsewhere."""

from itertools import groupby
from typing import Any

from django import forms

from console.web.fields import CountField, DurationField
from console.web.plans.launch_form import Body, LaunchForm, text_field
from console.web.plans.lists import ConfigField, LinesField, code_box
from environments.catalog import all_entries

REPORTED_MODES = [("train_and_compare", "Training"), ("evaluate", "Evaluation only")]


def environment_choices() -> list[tuple[str, Any]]:
    entries = sorted(all_entries(), key=lambda entry: (entry.project.name.lower(), entry.name.lower()))
    by_project = groupby(entries, lambda entry: entry.project.name)
    return [(project, [(entry.id, entry.name) for entry in group]) for project, group in by_project]


class ReportedForm(LaunchForm):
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
        labels = self.values("environment", "environment_label", "model_label", "algorithm_label")
        mode = {"mode": "evaluate"} if self.cleaned_data["mode"] == "evaluate" else {}
        return super().body() | mode | labels | self.values("task_target", "final_step", "config", "outputs", "notes")


class ExternalForm(ReportedForm):
    idle_timeout = DurationField(
        label="Idle timeout",
        required=False,
        initial=3600,
        help_text="Silent for longer than this, the run is marked lost until it speaks again.",
    )

    def body(self) -> Body:
        return {"external": True, **self.values("idle_timeout"), **super().body()}
