"""Members, their roles, and the invitations that bring them in."""

from functools import partial
from uuid import UUID

from django import forms
from django.conf import settings
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_http_methods, require_POST

from console.web.access import MemberRequest, choose_team, member_required
from console.web.editing import locked
from console.web.teams.forms import InvitationForm, RoleForm, SignUpForm, form_for, render_form, submit
from console.web.teams.sessions import start_session
from teams.access import require_role
from teams.actions.invitations import accept_invitation, invite, revoke_invitation, sign_up
from teams.actions.members import change_role, remove_member
from teams.models import Role, User
from teams.queries import find_invitation, get_member, invitations_of, members_of
from teams.refusals import Refused

RIGHTS = {
    Role.VIEWER: "Viewers read runs, logs, outputs and spending, and start nothing.",
    Role.MEMBER: "Members read everything, launch and stop runs, and set secrets.",
    Role.OWNER: "Owners do what members do, and manage people, the budget and webhooks.",
}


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
def remove(request: MemberRequest, member_id: UUID) -> HttpResponse:
    other = remove_member(request.member, member_id)
    messages.success(request, f"{other.user.username} is no longer in {other.team.name}.")
    return redirect("team")


@require_POST
@member_required()
def revoke(request: MemberRequest, invitation_id: UUID) -> HttpResponse:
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
