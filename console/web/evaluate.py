"""The page that launches a checkpoint's evaluation."""

from typing import Any, cast
from uuid import UUID

from django import forms
from django.core.files.uploadedfile import UploadedFile
from django.http import HttpResponse, QueryDict
from django.shortcuts import render
from django.views.decorators.http import require_http_methods

from console.web.access import MemberRequest, member_required
from console.web.fields import CountField, NumberField, text_field
from console.web.launching import Body, PlacedForm, form_key, initial_body, run_or_404, submit_launch, without_blanks
from environments.queries import task_sets_of
from recipes.compile import is_loaded
from recipes.queries.recipes import older_versions_of, recipes_of
from recipes.queries.trained import stated_base
from runs.actions.storage import store_upload
from teams.models import Membership, Role

UPLOADED = "uploads:"


class ManyFiles(forms.FileInput):
    allow_multiple_selected = True


class PlaceField(forms.CharField):
    """`OWNER/NAME[@REVISION]`, `run:ID[/PATH]`, `folder:NAME`, `endpoint:NAME` or `uploads:ID,ID`, as a source."""

    def widget_attrs(self, widget: forms.Widget) -> dict[str, Any]:
        return {"autocomplete": "off", "spellcheck": "false", "class": "mono"}

    def clean(self, value: Any) -> Body | None:
        text = super().clean(value)
        kind, _, rest = text.partition(":")
        if kind == "run":
            run_id, _, path = rest.partition("/")
            return without_blanks({"run": _id(run_id), "path": path})
        if kind == "uploads":
            return {"uploads": list(map(_id, rest.split(",")))}
        if kind in ("folder", "endpoint"):
            return {kind: rest}
        hub_id, _, revision = text.partition("@")
        return without_blanks({"id": hub_id, "revision": revision}) or None

    def prepare_value(self, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if value.get("run"):
            return "/".join(filter(None, (f"run:{value['run']}", value.get("path"))))
        if value.get("uploads"):
            return UPLOADED + ",".join(value["uploads"])
        named = (f"{kind}:{value[kind]}" for kind in ("folder", "endpoint") if value.get(kind))
        return next(named, None) or "@".join(filter(None, (value["id"], value.get("revision"))))


def _id(text: str) -> str:
    try:
        return str(UUID(text.strip()))
    except ValueError:
        raise forms.ValidationError(f"“{text[:50]}” is not a whole id.") from None


class EvaluateForm(PlacedForm):
    candidate = PlaceField(
        required=False,
        help_text="OWNER/NAME on the hub, run:ID/PATH or folder:NAME, for an adapter or a model. Or endpoint:NAME.",
    )
    # They are stored before the form is validated, and `candidate` then names them.
    upload = forms.Field(
        label="Or upload its files",
        required=False,
        widget=ManyFiles,
        help_text="Everything in the checkpoint's folder. Only safetensors and their configuration are kept.",
    )
    base = PlaceField(
        label="Base model",
        required=False,
        help_text="What it was trained from, written likewise, or a rival endpoint:NAME. By default, the recipe's.",
    )
    environment = forms.ChoiceField(label="Tasks and grader")
    also = forms.MultipleChoiceField(
        label="More tasks", required=False, help_text="Each gets its own verdict. Hold Ctrl or ⌘ to choose several."
    )
    attempts = CountField(label="Attempts at each task", required=False, min_value=1, help_text="Several give pass@k.")
    temperature = NumberField(required=False, help_text="By default 0, and 0.6 for several attempts.")
    tasks = CountField(label="Held-out tasks", required=False, min_value=1)
    system = text_field(
        "System prompt",
        help_text="For both sides. By default the recipe's, or one that suits the tasks.",
        max_length=32_000,
    )
    max_new_tokens = CountField(label="Tokens in a reply", required=False, min_value=1)

    def __init__(self, member: Membership, *args: Any, **kwargs: Any) -> None:
        super().__init__(member, *args, **kwargs)
        recipes = [(recipe.id, f"{recipe.id}: {recipe.tasks_label}") for recipe in recipes_of(member.team)]
        older = [(recipe.id, f"{recipe.id}: {recipe.tasks_label}") for recipe in older_versions_of(member.team)]
        sets = [(str(each.id), each.label) for each in task_sets_of(member.team).defer("report")]
        # A clone may name what the lists do not offer, such as a catalog entry.
        named, offered = [self["environment"].value(), *(self["also"].value() or [])], dict([*recipes, *older, *sets])
        others = [(name, name) for name in named if name and name not in offered]
        groups: list[tuple[str, Any]] = [("", "Choose"), ("Recipes", recipes), ("Task sets", sets)]
        groups += [("Earlier versions of recipes", older), ("Other", others)]
        cast(forms.ChoiceField, self.fields["environment"]).choices = [each for each in groups if each[1]]
        cast(forms.ChoiceField, self.fields["also"]).choices = [("", "None"), *(each for each in groups[1:] if each[1])]

    def store_files(self) -> list[str]:
        chosen: list[UploadedFile] = self["upload"].data or []
        uploads = [store_upload(self.member, str(file.name), file) for file in chosen if is_loaded(str(file.name))]
        if uploads:
            self.data = data = cast(QueryDict, self.data).copy()
            data["candidate"] = UPLOADED + ",".join(str(each.id) for each in uploads)
        return [upload.sha256 for upload in uploads]

    def clean_candidate(self) -> Body:
        if source := self.cleaned_data["candidate"]:
            return source
        raise forms.ValidationError("Name a checkpoint, or upload its safetensors weights and their configuration.")

    def body(self) -> Body:
        settings = self.values("tasks", "system", "max_new_tokens", "attempts", "temperature")
        first, also = self.cleaned_data["environment"], list(filter(None, self.cleaned_data["also"]))
        named = {"environment": [first, *also] if also else first}
        return self.values("candidate", "base") | named | without_blanks({"settings": settings}) | super().body()


@member_required(Role.MEMBER)
@require_http_methods(["GET", "POST"])
def evaluate(request: MemberRequest) -> HttpResponse:
    if request.method == "POST":
        form = EvaluateForm(request.member, request.POST, request.FILES)
        answer = submit_launch(request, form)
    else:
        form, answer = EvaluateForm(request.member, initial=_start(request)), 200
    if not isinstance(answer, int):
        return answer
    return render(request, "plans/evaluate.html", {"form": form, "form_key": form_key(request)}, status=answer)


def _start(request: MemberRequest) -> Body:
    start: Body = {"spending_limit": request.member.team.default_spending_limit}
    if run_id := request.GET.get("run"):
        run, path = run_or_404(request, run_id), request.GET.get("path", "")
        return start | {"candidate": {"run": str(run.id), "path": path}, "base": stated_base(run, path)}
    cloned: Body = initial_body(request) if "clone" in request.GET else {"base": request.GET.get("base")}
    if isinstance(names := cloned.get("environment"), list):
        cloned |= {"environment": names[0], "also": names[1:]}
    return start | cloned | cloned.get("settings", {})
