"""A team's budget, secrets and audit log."""

from collections.abc import Iterable
from functools import partial

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_http_methods, require_POST

from console.web.access import MemberRequest, member_required
from console.web.editing import Shown, locked, stale_error
from console.web.teams.forms import SecretForm, TeamForm, form_for, render_form, submit
from runs.queries.spending import spending_of
from teams.actions.secrets import delete_secret, set_secret
from teams.actions.teams import change_team
from teams.models import Role, Secret
from teams.queries import secrets_of
from teams.refusals import Conflict


@require_http_methods(["GET", "POST"])
@member_required()
def team_settings(request: MemberRequest) -> HttpResponse:
    team = request.member.team
    with locked(request, team):
        form = TeamForm(request, {name: getattr(team, name) for name in TeamForm.base_fields})
        if submit(form, partial(change_team, request.member)):
            messages.success(request, "Saved.")
            return redirect("team-settings")
    return render_form(request, "settings", form, spending=spending_of(team))


@never_cache
@require_http_methods(["GET", "POST"])
@member_required()
def secrets(request: MemberRequest) -> HttpResponse:
    form = form_for(request, SecretForm, name=request.GET.get("name"))
    with locked(request, request.member.team):
        stored, name = list(secrets_of(request.member)), request.POST.get("name", "").strip()
        shown = _shown(request, stored)
        if shown.is_stale(name):
            form.add_error("name", stale_error(f"someone set {name}"))
        if saved := submit(form, partial(set_secret, request.member)):
            secret, is_new = saved
            messages.success(request, f"{'Saved' if is_new else 'Replaced'} {secret.name}.")
            return redirect("secrets")
    rows = [(secret, _shown(request, [secret])) for secret in stored]
    return render_form(request, "secrets", form, secrets=rows, shown=shown)


@require_POST
@member_required(Role.MEMBER)
def remove_secret(request: MemberRequest, name: str) -> HttpResponse:
    with locked(request, request.member.team):
        if _shown(request, secrets_of(request.member)).is_stale(name):
            raise Conflict(f"Not deleted: since you opened this page, someone gave {name} a new value.")
        delete_secret(request.member, name)
    messages.success(request, f"Deleted {name}.")
    return redirect("secrets")


def _shown(request: MemberRequest, secrets: Iterable[Secret]) -> Shown:
    return Shown({secret.name: secret.updated_at for secret in secrets}, request)
