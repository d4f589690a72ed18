"""A user's own tokens, password and teams."""

from functools import partial
from uuid import UUID

from django.conf import settings
from django.contrib import auth, messages
from django.http import Http404, HttpResponse
from django.shortcuts import redirect
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_http_methods, require_POST

from console.web.access import MemberRequest, choose_team, member_required
from console.web.teams.forms import (
    ChangePasswordForm,
    NameForm,
    SetPasswordForm,
    TokenForm,
    form_for,
    render_form,
    submit,
)
from console.web.teams.sessions import end_recovery, is_recovering
from teams.actions.passwords import confirm_password, set_password
from teams.actions.teams import create_team
from teams.actions.tokens import create_token, revoke_token
from teams.models import User
from teams.queries import memberships_of, tokens_of


@never_cache
@require_http_methods(["GET", "POST"])
@member_required()
def tokens(request: MemberRequest) -> HttpResponse:
    form, key = form_for(request, TokenForm), None
    if created := submit(form, partial(create_token, request.member)):
        form, key = TokenForm(), created[1]
    usage = f"export HELDOUT_URL={settings.PUBLIC_URL}\nexport HELDOUT_TOKEN={key or 'YOUR_TOKEN'}\nheldout ls"
    return render_form(request, "tokens", form, tokens=tokens_of(request.member), key=key, usage=usage)


@require_POST
@member_required()
def revoke(request: MemberRequest, token_id: UUID) -> HttpResponse:
    messages.success(request, f"Revoked {revoke_token(request.member, token_id).name}.")
    return redirect("account")


@never_cache
@require_http_methods(["GET", "POST"])
@member_required()
def password(request: MemberRequest) -> HttpResponse:
    def change(new_password: str, current_password: str | None = None) -> User:
        if current_password is not None:
            confirm_password(request, request.member.user, current_password)
        set_password(request.member, new_password)
        return request.member.user

    must_confirm = request.user.has_usable_password() and not is_recovering(request)
    form = form_for(request, ChangePasswordForm if must_confirm else SetPasswordForm)
    if user := submit(form, change):
        request.user = user
        auth.update_session_auth_hash(request, user)
        end_recovery(request)
        messages.success(request, f"Your password is saved. Sign in with it as {user.username}.")
        return redirect("password")
    return render_form(request, "password", form)


@require_http_methods(["GET", "POST"])
@member_required()
def teams(request: MemberRequest) -> HttpResponse:
    form = form_for(request, NameForm)
    if founder := submit(form, partial(create_team, request.member)):
        choose_team(request, founder)
        messages.success(request, f"You are now in {founder.team.name}, as its owner.")
        return redirect("team")
    return render_form(request, "teams", form, memberships=memberships_of(request.user))


@require_POST
@member_required()
def switch_team(request: MemberRequest) -> HttpResponse:
    chosen = {str(member.team_id): member for member in memberships_of(request.user)}.get(request.POST.get("team", ""))
    if chosen is None:
        raise Http404
    choose_team(request, chosen)
    return redirect("home")
