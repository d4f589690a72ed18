"""A team's pages: settings, secrets, endpoints, audit log, members, webhooks and spending."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any
from uuid import UUID

from django import forms
from django.conf import settings
from django.contrib import messages
from django.db.models import F, Sum
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_GET, require_http_methods, require_POST

from console.filters import AUDIT_VERBS, AuditFilter, ChargeFilter
from console.templatetags.figures import money, words
from console.web.access import MemberRequest, choose_team, member_required, render_live
from console.web.account import start_session
from console.web.editing import Shown, form_for, locked, stale_error
from console.web.query_string import filtered, paged, toggle_chip
from console.web.team_forms import (
    EndpointForm,
    InvitationForm,
    RoleForm,
    SecretForm,
    SignUpForm,
    TeamForm,
    WebhookForm,
    render_form,
    submit,
)
from environments.adapters.hosts import ENDPOINT_HOSTS, allowed_hosts
from recipes.actions.endpoints import create_endpoint, delete_endpoint
from recipes.queries.endpoints import endpoints_of
from runs.actions.webhooks.manage import create_webhook, delete_webhook, send_test
from runs.models import Run
from runs.queries.access import deliveries_of, get_webhook, webhooks_of
from runs.queries.spending import charges_of, reserving_runs, spending_of
from teams.access import require_role
from teams.actions.members import accept_invitation, change_role, invite, remove_member, revoke_invitation, sign_up
from teams.actions.secrets import delete_secret, set_secret
from teams.actions.teams import change_team
from teams.models import AuditEntry, Role, Secret, User
from teams.queries import (
    audit_log,
    count_by_subject,
    find_invitation,
    get_member,
    invitations_of,
    members_of,
    secrets_of,
)
from teams.refusals import Conflict, Refused

RIGHTS = {
    Role.VIEWER: "Viewers read runs, logs, outputs and spending, and start nothing.",
    Role.MEMBER: "Members read everything, launch and stop runs, and set secrets.",
    Role.OWNER: "Owners do what members do, and manage people, the budget and webhooks.",
}
SHOWN_MONTHS = 12
SHOWN_RESERVATIONS = 50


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


@never_cache
@require_http_methods(["GET", "POST"])
@member_required()
def endpoints(request: MemberRequest) -> HttpResponse:
    form, hosts = form_for(request, EndpointForm), allowed_hosts(ENDPOINT_HOSTS)
    if request.method == "POST":
        require_role(request.member, Role.MEMBER)
    if added := submit(form, lambda **body: create_endpoint(request.member, body | _prices(body))):
        messages.success(request, f"Added endpoint:{added.name}.")
        return redirect("endpoints")
    form["url"].help_text = f"Allowed hosts: {', '.join(hosts)}."
    return render_form(request, "endpoints", form, endpoints=endpoints_of(request.member.team), hosts=hosts)


def _prices(body: dict[str, Any]) -> dict[str, str]:
    return {name: str(body[name]) for name in ("input_price", "output_price")}


@require_POST
@member_required()
def remove_endpoint(request: MemberRequest, endpoint_name: str) -> HttpResponse:
    delete_endpoint(request.member, endpoint_name)
    messages.success(request, f"Deleted endpoint:{endpoint_name}.")
    return redirect("endpoints")


@dataclass(frozen=True)
class AuditRow:
    entry: AuditEntry
    of_deleted_run: bool

    @property
    def verb(self) -> str:
        return AUDIT_VERBS.get(self.entry.action, self.entry.action)

    @property
    def is_of_run(self) -> bool:
        return self.entry.action.startswith(("run.", "report."))

    @property
    def is_of_actor(self) -> bool:
        return self.entry.action.startswith("account.")

    @property
    def details(self) -> list[tuple[str, Any]]:
        detail = {key: value for key, value in self.entry.detail.items() if key != "name"}
        # jsonb puts short keys first, and "to" is shorter than "from".
        keys = sorted(detail, key=lambda key: key != "from")
        return [(key.replace("_", " "), self._written(key, detail[key])) for key in keys]

    def _written(self, key: str, value: Any) -> Any:
        is_money = key == "spending_limit" or self.entry.action.startswith(("budget.", "quota.monthly"))
        return money(value, "none") if is_money else value


@require_GET
@member_required()
def audit(request: MemberRequest) -> HttpResponse:
    entries = audit_log(request.member)
    page = paged(request, filtered(AuditFilter(request.GET, entries)), unique=True)
    counts = count_by_subject(AuditFilter({**request.GET.dict(), "action": ""}, entries).qs)
    if chosen := request.GET.get("action"):
        counts.setdefault(chosen, 0)
    chips = [toggle_chip(request, "action", name, words(name), count or None) for name, count in counts.items()]
    gone = Run.with_deleted.filter(team=request.member.team, deleted_at__isnull=False)
    deleted = set(map(str, gone.values_list("id", flat=True)))
    lines = [AuditRow(entry, entry.target in deleted) for entry in page["rows"]]
    return render(request, "teams/audit.html", page | {"lines": lines, "chips": chips})


def invitation_link(key: str) -> str:
    return settings.PUBLIC_URL + reverse("invitation", args=[key])


@never_cache
@require_http_methods(["GET", "POST"])
@member_required()
def members(request: MemberRequest) -> HttpResponse:
    member, form, link = request.member, form_for(request, InvitationForm), None
    if created := submit(form, partial(invite, member)):
        form, link = InvitationForm(), invitation_link(created[1])
    invitations = invitations_of(member) if member.is_owner else []
    rows = [(other, RoleForm(request, {"role": other.role}).shown) for other in members_of(member)]
    return render_form(request, "members", form, members=rows, invitations=invitations, link=link, rights=RIGHTS)


@require_POST
@member_required()
def set_role(request: MemberRequest, member_id: UUID) -> HttpResponse:
    with locked(request, request.member.team):
        other = get_member(request.member, member_id)
        require_role(request.member, Role.OWNER)
        form = RoleForm(request, {"role": other.role})
        if not form.is_valid():
            raise Refused(f"The role of {other.user.username}. {form.errors['role'][0]}")
        other = change_role(request.member, member_id, form.cleaned_data.get("role", other.role))
    messages.success(request, f"{other.user.username} now has the {other.role} role.")
    return redirect("team")


@require_POST
@member_required()
def remove_from_team(request: MemberRequest, member_id: UUID) -> HttpResponse:
    other = remove_member(request.member, member_id)
    messages.success(request, f"{other.user.username} is no longer in {other.team.name}.")
    return redirect("team")


@require_POST
@member_required()
def cancel_invitation(request: MemberRequest, invitation_id: UUID) -> HttpResponse:
    revoke_invitation(request.member, invitation_id)
    messages.success(request, "The invitation is revoked.")
    return redirect("team")


@never_cache
@require_http_methods(["GET", "POST"])
def join(request: HttpRequest, key: str) -> HttpResponse:
    """Opening the link spends nothing, since chat programs open links to preview them."""
    invitation = find_invitation(key)
    if invitation is None:
        return render(request, "teams/invitation_spent.html", status=404)
    if isinstance(request.user, User):
        form = form_for(request, forms.Form)
        member = submit(form, partial(accept_invitation, request.user, key))
    else:
        form = form_for(request, SignUpForm)
        member = submit(form, partial(sign_up, key))
    if member is None:
        return render_form(request, "invitation", form, invitation=invitation, rights=RIGHTS[Role(invitation.role)])
    is_new = not request.user.is_authenticated
    response = start_session(request, member.user, "invitation", "home") if is_new else redirect("home")
    choose_team(request, member)
    messages.success(request, f"You have joined {member.team.name}, with the {member.role} role.")
    return response


@never_cache
@require_http_methods(["GET", "POST"])
@member_required()
def webhooks(request: MemberRequest) -> HttpResponse:
    form, secret = form_for(request, WebhookForm), None
    if created := submit(form, partial(create_webhook, request.member)):
        form, secret = WebhookForm(), created[1]
    hosts = settings.WEBHOOK_HOSTS
    form["url"].help_text = f"Allowed hosts: {', '.join(hosts)}."
    return render_form(request, "webhooks", form, webhooks=webhooks_of(request.member), secret=secret, hosts=hosts)


@require_GET
@member_required()
def webhook(request: MemberRequest, webhook_id: UUID) -> HttpResponse:
    found = get_webhook(request.member, webhook_id)
    return render(request, "teams/webhook.html", paged(request, deliveries_of(found)) | {"webhook": found})


@require_POST
@member_required()
def test_webhook(request: MemberRequest, webhook_id: UUID) -> HttpResponse:
    delivery = send_test(request.member, webhook_id)
    if delivery.error:
        messages.error(request, f"The test was not delivered. {delivery.error}")
    else:
        messages.success(request, "The test was delivered.")
    return redirect("webhook", webhook_id)


@require_POST
@member_required()
def remove_webhook(request: MemberRequest, webhook_id: UUID) -> HttpResponse:
    delete_webhook(request.member, webhook_id)
    messages.success(request, "The webhook is deleted.")
    return redirect("webhooks")


@require_GET
@member_required()
def spending(request: MemberRequest) -> HttpResponse:
    team = request.member.team
    current = spending_of(team)
    charges = charges_of(team).defer("run__spec", "run__request")
    chosen = ChargeFilter({"month": request.GET.get("month") or current.month}, charges)
    of_month = filtered(chosen)
    by_worker = of_month.values("worker", "worker__name", "endpoint")
    reserving = reserving_runs(team).annotate(unspent=F("spending_limit") - F("cost")).order_by("created_at")
    reservations = list(reserving.defer("spec", "request")[:SHOWN_RESERVATIONS])
    context = {
        "spending": current,
        "month": chosen.form.cleaned_data["month"].replace(day=1),
        "months": list(charges.values("month").annotate(total=Sum("amount")).order_by("-month")[:SHOWN_MONTHS]),
        "by_worker": by_worker.annotate(total=Sum("amount"), time=Sum("seconds")).order_by("-total"),
        "reserving": reservations,
        "is_live": any(not run.is_finished for run in reservations),
    }
    return render_live(request, "teams/spending.html", context | paged(request, of_month, unique=True))
