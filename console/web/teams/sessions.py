"""Signing in and out."""

import time

from django.contrib import auth, messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse
from django.utils.html import format_html
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_GET, require_http_methods, require_POST

from console.lockout import client_address, remember_browser
from console.web.access import choose_team, local_url
from console.web.teams.forms import SignInForm, render_form
from teams.actions.audit import record_for_account
from teams.actions.sign_in_links import find_sign_in_link, spend_sign_in_link
from teams.models import User
from teams.queries import memberships_of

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


def is_recovering(request: HttpRequest) -> bool:
    """A sign-in link stands in for a forgotten password, but not for as long as the browser stays open."""
    return bool(time.time() - request.session.get(_LINK_USED_AT, 0) < RECOVERY_SECONDS)


def end_recovery(request: HttpRequest) -> None:
    request.session.pop(_LINK_USED_AT, None)


def start_session(request: HttpRequest, user: User, method: str, landing: str) -> HttpResponse:
    record_for_account(user, "account.sign_in", by=method, address=client_address(request))
    auth.login(request, user, "django.contrib.auth.backends.ModelBackend")
    response = redirect(landing)
    remember_browser(response, user)
    return response


def _next(request: HttpRequest) -> str:
    return local_url(request, request.GET.get("next")) or reverse("home")
