"""Signing in and out, and a user's own tokens, password and teams."""

import time
from functools import partial
from uuid import UUID

from django.conf import settings
from django.contrib import auth, messages
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse
from django.utils.html import format_html
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_GET, require_http_methods, require_POST

from console.lockout import client_address, remember_browser
from console.web.access import MemberRequest, choose_team, local_url, member_required
from console.web.editing import form_for
from console.web.team_forms import (
    ChangePasswordForm,
    NameForm,
    SetPasswordForm,
    SignInForm,
    TokenForm,
    render_form,
    submit,
)
from teams.actions.audit import record_for_account
from teams.actions.credentials import (
    confirm_password,
    create_token,
    find_sign_in_link,
    revoke_token,
    set_password,
    spend_sign_in_link,
)
from teams.actions.teams import create_team
from teams.models import User
from teams.queries import memberships_of, tokens_of

_LINK_USED_AT = "link_used_at"
RECOVERY_SECONDS = 15 * 60


@never_cache
@require_http_methods(["GET", "POST"])
def sign_in(request: HttpRequest) -> HttpResponse:
    if request.user.is_authenticated:
        return redirect(_next(request))
    form = SignInForm(request, request.POST if request.method == "POST" else None)
    if form.is_valid():
        return start_session(request, form.get_user(), "password", _next(request))
    return render_form(request, "sign_in", form)


@never_cache
@require_http_methods(["GET", "POST"])
def sign_in_link(request: HttpRequest, key: str) -> HttpResponse:
    """Only the page's button spends the link. Chat and mail programs open links, and some run their scripts too."""
    link = find_sign_in_link(key)
    if link and request.method == "GET":
        return render(request, "teams/sign_in_link.html", {"username": link.membership.user.username})
    if not (link and spend_sign_in_link(link)):
        if request.user.is_authenticated:
            return redirect(_next(request))
        return render(request, "teams/link_spent.html", {"next": _next(request)}, status=404)
    member = link.membership
    response = start_session(request, member.user, "link", _next(request))
    choose_team(request, member)
    request.session[_LINK_USED_AT] = time.time()
    if not member.user.has_usable_password():
        invitation = 'You have no password yet. <a href="{}">Set one</a> so that you can sign in again.'
        messages.info(request, format_html(invitation, reverse("password")))
    return response


@require_POST
def sign_out(request: HttpRequest) -> HttpResponse:
    if isinstance(request.user, User):
        record_for_account(request.user, "account.sign_out", address=client_address(request))
    auth.logout(request)
    return redirect("sign-in")


@require_GET
def no_team(request: HttpRequest) -> HttpResponse:
    if not request.user.is_authenticated:
        return redirect("sign-in")
    return redirect("home") if memberships_of(request.user).exists() else render(request, "teams/no_team.html")


def _is_recovering(request: HttpRequest) -> bool:
    """A sign-in link stands in for a forgotten password, but not for as long as the browser stays open."""
    return bool(time.time() - request.session.get(_LINK_USED_AT, 0) < RECOVERY_SECONDS)


def start_session(request: HttpRequest, user: User, method: str, landing: str) -> HttpResponse:
    record_for_account(user, "account.sign_in", by=method, address=client_address(request))
    auth.login(request, user, "django.contrib.auth.backends.ModelBackend")
    response = redirect(landing)
    remember_browser(response, user)
    return response


def _next(request: HttpRequest) -> str:
    return local_url(request, request.GET.get("next")) or reverse("home")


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

    must_confirm = request.user.has_usable_password() and not _is_recovering(request)
    form = form_for(request, ChangePasswordForm if must_confirm else SetPasswordForm)
    if user := submit(form, change):
        request.user = user
        auth.update_session_auth_hash(request, user)
        request.session.pop(_LINK_USED_AT, None)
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
