"""What the forms share that hand an archive or a git repository to a worker."""

from collections.abc import Callable
from typing import Any

from django import forms
from django.http import HttpResponse
from django.shortcuts import redirect, render

from console.web.access import MemberRequest
from console.web.fields import text_field
from console.web.launching import Body, LimitedForm, form_key, launch_key
from runs.actions.storage import store_upload
from runs.models import Run
from teams.models import Membership
from teams.refusals import Refused

ARCHIVES = {"accept": ".zip,.tar,.gz,.tgz,.xz,.bz2"}


def archive_field(help_text: str) -> forms.FileField:
    return forms.FileField(label="Archive", required=False, widget=forms.FileInput(ARCHIVES), help_text=help_text)


class SourceForm(LimitedForm):
    """Each adds the fields `upload`, `git_url` and `path`, in its own words."""

    needs_source = True

    tags = None  # type: ignore[assignment]
    git_ref = text_field("Branch, tag or commit")
    private = forms.BooleanField(required=False, label="The repository is private: use the secret GIT_TOKEN")

    def clean(self) -> dict[str, Any]:
        given = sum(bool(self.cleaned_data.get(name)) for name in ("upload", "git_url"))
        if given > 1 or (self.needs_source and not given and not self.errors):
            self.add_error("upload", "Choose an archive or give a git URL, and not both.")
        return self.cleaned_data

    def body(self) -> Body:
        file, source = self.cleaned_data["upload"], self.values("git_url", "git_ref")
        if file:
            source = {"upload": str(store_upload(self.member, file.name, file).id)}
        return {"source": source or None, **self.values("name", "path", "private", "spending_limit", "time_limit")}


def source_page(
    request: MemberRequest,
    form_class: type[SourceForm],
    template: str,
    launch: Callable[[Membership, Body, str], Run],
    run_page: str,
    **initial: object,
) -> HttpResponse:
    """Shows the form, or launches its run and goes to the URL named `run_page`."""
    member = request.member
    if request.method == "GET":
        form = form_class(member, initial={"spending_limit": member.team.default_spending_limit or "1.00", **initial})
    elif (form := form_class(member, request.POST, request.FILES)).is_valid():
        try:
            body = form.body()
            return redirect(run_page, launch(member, body, launch_key(request, body)).id)
        except Refused as refusal:
            form.show_refusal(refusal)
    context = {"form": form, "form_key": form_key(request)}
    return render(request, template, context, status=400 if form.is_bound else 200)
