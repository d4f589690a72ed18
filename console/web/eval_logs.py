"""Imports of other tools' evaluation logs."""

from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse
from django.views.decorators.http import require_http_methods
from django_htmx.http import HttpResponseClientRedirect

from console.web.access import MemberRequest, member_required
from console.web.evaluate import ManyFiles
from console.web.fields import text_field
from console.web.launching import without_blanks
from recipes.actions.imported_results import ScoreNeeded, import_logs
from runs.protocol.vocabulary import Phase
from teams.models import Role
from teams.refusals import Refused

FILES = {"accept": ".eval,.json,.jsonl,.zip,.tar,.gz,.tgz,.xz,.bz2"}


class LogsForm(forms.Form):
    # The view reads these from the request, since a FileField takes one file.
    results = forms.Field(
        label="Results",
        required=False,
        widget=ManyFiles(FILES),
        help_text="One model's logs, or a zip or tar of their folder.",
    )
    baseline = forms.Field(
        label="Baseline's results",
        required=False,
        widget=ManyFiles(FILES),
        help_text="Another model's, on the same tasks. The run then has a verdict.",
    )
    name = text_field("Name")
    model = text_field("Model", help_text="If the files do not name it.")


@require_http_methods(["GET", "POST"])
@member_required(Role.MEMBER)
def new_logs(request: MemberRequest) -> HttpResponse:
    form = LogsForm(request.POST) if request.method == "POST" else LogsForm()
    context: dict[str, Any] = {"form": form}
    is_htmx = "HX-Request" in request.headers
    if form.is_valid():
        results, baseline = request.FILES.getlist("results"), request.FILES.getlist("baseline")
        files = [(Phase.EVALUATION if baseline else None, file.name or "", file) for file in results]
        files += [(Phase.BASELINE, file.name or "", file) for file in baseline]
        scores = request.POST.getlist("score")
        options = without_blanks({name: form.cleaned_data[name] for name in ("name", "model")}) | {"score": scores}
        try:
            if not results:
                raise Refused("Choose the files to import, under Results.")
            run, created = import_logs(request.member, files, options)
        except ScoreNeeded as question:
            # An earlier answer may have been for another of the logs' tasks.
            context |= {"question": question, "answered": [] if question.is_unknown else scores}
        except Refused as refusal:
            form.add_error(None, refusal.message)
        else:
            messages.info(request, "The results were imported." if created else "These results were imported before.")
            link = reverse("run", args=[run.id])
            return HttpResponseClientRedirect(link) if is_htmx else redirect(link)
    return render(request, "runs/import_logs.html", context, status=400 if form.is_bound and not is_htmx else 200)
