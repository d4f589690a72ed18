"""What launch forms share. Each builds the body that a script would send, previews it and launches it once."""

import json
import shlex
from typing import Any
from uuid import UUID, uuid4

from django import forms
from django.contrib import messages
from django.http import Http404, HttpResponse
from django.shortcuts import redirect

from console.templatetags.figures import money
from console.web.access import MemberRequest
from console.web.fields import CountField, DurationField, ListField, MoneyField, text_field
from environments.catalog import find_entry
from recipes.actions.launch import launch
from recipes.queries.drafts import get_draft, launch_body
from recipes.queries.preview import CHANGED_SHARE, Preview, allowance_of, preview
from recipes.queries.sweeps import part_in_sweep
from runs.models import Run, Worker
from runs.protocol.text import digest_of
from runs.protocol.vocabulary import RunKind
from runs.queries.access import get_run
from runs.queries.workers import clusters_with_use
from teams.models import Membership
from teams.refusals import Conflict, Refused

MODES = [("train_and_compare", "Train and compare"), ("evaluate", "Evaluate the base model")]
Body = dict[str, Any]
# A random value that is rendered with each form and sent back with it.
FORM_KEY = "form_key"


def without_blanks(values: Body) -> Body:
    """Leaves out what was not filled in, so that the API's own defaults apply."""
    return {name: value for name, value in values.items() if value not in (None, "", [], {})}


class LaunchForm(forms.Form):
    use_required_attribute = False

    name = text_field("Name")
    tags = ListField(required=False, help_text="Separate them with commas.")

    def __init__(self, member: Membership, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.member = member

    def body(self) -> Body:
        return self.values("name", "tags")

    def values(self, *names: str) -> Body:
        return without_blanks({name: self.cleaned_data[name] for name in names})

    def store_files(self) -> list[str]:
        """Stores the files that came with the form, so that a mistake elsewhere loses none. Returns their hashes."""
        return []

    def problems(self) -> list[str]:
        """The form's errors, each with its field's label."""
        labels = {name: str(self[name].label) for name in self.fields}
        labelled = ((labels.get(name, ""), str(error)) for name, errors in self.errors.items() for error in errors)
        return [error if error.startswith(label) else f"{label}: {error}" for label, error in labelled]

    def show_refusal(self, refusal: Refused) -> None:
        """The API names a field by its path, such as `settings.tasks` or `env.LR`. One part names the form's field."""
        for problem in refusal.problems:
            parts = (problem.field or "").split(".")
            names = [] if parts[0] == "inputs" else [part for part in parts if part in self.fields]
            self.add_error(names[0] if names else None, problem.message)


class LimitedForm(LaunchForm):
    """For runs that a worker executes, and so bills."""

    spending_limit = MoneyField(
        label="Spending limit", required=False, help_text="In US dollars. The run is stopped before it spends more."
    )
    time_limit = DurationField(label="Time limit", required=False, help_text="Such as 45m or 2h 30m.")

    def clean_spending_limit(self) -> str | None:
        limit = self.cleaned_data["spending_limit"]
        return None if limit is None else self.fields["spending_limit"].prepare_value(limit)

    def body(self) -> Body:
        return super().body() | self.values("spending_limit", "time_limit")


class PlacedForm(LimitedForm):
    """For runs that may go to a cluster. Its template includes plans/placement.html."""

    nodes = CountField(required=False, min_value=1, initial=1, help_text="Each has the run's GPUs, and each is billed.")

    def __init__(self, member: Membership, *args: Any, **kwargs: Any) -> None:
        super().__init__(member, *args, **kwargs)
        self.clusters = list(clusters_with_use())
        offered = {each.name: _cluster_label(each) for each in self.clusters}
        # A clone may name one that is gone. The launch then says so, and does not go elsewhere.
        if named := self.data.get("cluster") if self.is_bound else self.initial.get("cluster"):
            offered.setdefault(named, named)
        self.offers_clusters = bool(offered)
        choices = [("", "A worker"), *offered.items()]
        self.fields["cluster"] = forms.ChoiceField(label="Runs on", required=False, choices=choices)

    def full_clean(self) -> None:
        # The page hides it then, so what it holds must not count.
        self.fields["nodes"].disabled = self.is_bound and not self.data.get("cluster")
        super().full_clean()
        self.fields["nodes"].disabled = False

    def body(self) -> Body:
        names = ("cluster", "nodes") if (self.cleaned_data["nodes"] or 1) > 1 else ("cluster",)
        return super().body() | (self.values(*names) if self.cleaned_data["cluster"] else {})


def _cluster_label(cluster: Worker) -> str:
    definition, price = cluster.definition, money(cluster.price_per_hour)
    offer = f"{definition.gpu_type or 'GPUs'}, {price} a GPU-hour" if cluster.gpus else f"{price} a node-hour"
    return f"{cluster.name}: {offer}" + ("" if getattr(cluster, "online", False) else " (offline)")


def form_key(request: MemberRequest) -> str:
    return request.POST.get(FORM_KEY) or uuid4().hex


def launch_key(request: MemberRequest, *content: object) -> str:
    """The same for both posts of a double click, but new once the form has been changed and sent again."""
    fields = {
        name: values for name, values in request.POST.lists() if name not in ("csrfmiddlewaretoken", "returned_at")
    }
    return f"page-{digest_of([form_key(request), json.dumps(fields, sort_keys=True), *content])}"


def submit_launch(request: MemberRequest, form: LaunchForm) -> HttpResponse | int:
    """A redirect to the new run, or the HTTP status of the errors that the form now shows."""
    key = launch_key(request, *form.store_files())
    if not form.is_valid():
        return 400
    if earlier := _run_with_key(request, key):
        messages.info(request, "This form has already launched this run, so nothing new was started.")
        return _redirect_to(earlier)
    try:
        return _redirect_to(launch(request.member, form.body(), key))
    except Refused as refusal:
        # Each post of a double click stores its own copy of a file, so the loser's body differs.
        if earlier := _run_with_key(request, key):
            return _redirect_to(earlier)
        form.show_refusal(refusal)
        return refusal.status


def _redirect_to(run: Run) -> HttpResponse:
    part = part_in_sweep(run)
    return redirect("sweep", part.sweep_id) if part else redirect("run", run.id)


def _run_with_key(request: MemberRequest, key: str) -> Run | None:
    return request.member.team.runs.filter(idempotency_key=key).first()


def form_preview(request: MemberRequest, form: LaunchForm) -> dict[str, Any]:
    if not form.is_valid():
        return {"problems": form.problems()}
    body = form.body()
    result = preview(request.member, body, form.cleaned_data.get("changed_share") or CHANGED_SHARE)
    return preview_context(result, body) | {"api_call": api_call(request, body)}


def preview_context(result: Preview, body: Body) -> dict[str, Any]:
    """The context of plans/estimate.html."""
    problems = [blocker.message for blocker in result.blockers]
    allowance = allowance_of(result.reserves, body.get("cluster"), body.get("gpus") or 0, body.get("nodes") or 1)
    return {"preview": result, "problems": problems, "body": body, "allowance": allowance}


def api_call(request: MemberRequest, body: Body, route: str = "runs/") -> str:
    lines = [
        f"curl {request.build_absolute_uri('/api/v1/' + route)}",
        '-H "Authorization: Bearer $HELDOUT_TOKEN"',
        '-H "Content-Type: application/json"',
        f"-d {shlex.quote(_compact(body))}",
    ]
    return " \\\n  ".join(lines)


def _compact(body: Body) -> str:
    """JSON with one field on each line, which keeps a command's words together."""
    fields = (f"{json.dumps(name)}: {json.dumps(value, ensure_ascii=False)}" for name, value in body.items())
    return "{\n    " + ",\n    ".join(fields) + "\n  }"


def initial_body(request: MemberRequest, *, own_command: bool = False) -> Body:
    """The launch body that fills the form, from the run, draft or catalog entry that the URL names."""
    if run_id := request.GET.get("clone"):
        run = run_or_404(request, run_id)
        if run.kind == RunKind.IMPORTED:
            raise Conflict("An imported run cannot be cloned. `heldout reproduce` launches its recipe from the bundle.")
        # Code that ran in a sandbox stays in one when an owner, whose default is a plain process, clones it.
        return run.request | ({"runtime": run.specification.runtime} if run.kind == RunKind.CUSTOM else {})
    if draft_id := request.GET.get("draft"):
        return launch_body(get_draft(request.member, _uuid_or_404(draft_id)), own_command=own_command)
    if entry_id := request.GET.get("environment"):
        entry = find_entry(entry_id)
        if entry is None:
            raise Http404
        return {"environment": entry.id, "mode": entry.default_mode}
    return {"mode": "evaluate"} if request.GET.get("mode") == "evaluate" else {}


def run_or_404(request: MemberRequest, run_id: str) -> Run:
    return get_run(request.member, _uuid_or_404(run_id))


def _uuid_or_404(text: str) -> UUID:
    try:
        return UUID(text)
    except ValueError:
        raise Http404 from None
