"""What every page goes through: sign-in, choice of team, role, repeated forms, errors and polling."""

import hashlib
import re
from collections.abc import Callable
from functools import partial, wraps
from typing import Any
from urllib.parse import urlencode

from django.contrib import messages
from django.http import Http404, HttpRequest, HttpResponse
from django.http.response import HttpResponseBase
from django.middleware.csrf import CSRF_TOKEN_LENGTH
from django.shortcuts import redirect, render
from django.urls import reverse
from django.utils.cache import patch_cache_control
from django.utils.http import url_has_allowed_host_and_scheme
from django_htmx.http import HttpResponseClientRedirect
from django_htmx.middleware import HtmxDetails

from console.submissions import Once
from teams.access import require_role
from teams.models import Membership, Role, User
from teams.queries import memberships_of
from teams.refusals import Forbidden, Refused

SESSION_TEAM = "team"
# A form that carries this field acts for the team it was rendered for, even if another tab has since switched.
FORM_TEAM = "acting_team"
# How long a repeated POST gets the first one's page: enough for a double click, but not to show a token again later.
REPEAT_PAGE_SECONDS = 30
_OBJECT_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
View = Callable[..., HttpResponseBase]
# The id of the element that htmx refreshes by polling.
LIVE = "live"


class MemberRequest(HttpRequest):
    user: User
    member: Membership
    # The user's memberships, oldest first.
    memberships: list[Membership]
    htmx: HtmxDetails


def member_required(role: Role = Role.VIEWER) -> Callable[[View], View]:
    """Set `request.member`, or send the visitor to sign in. A `Refused` that the view lets through is shown.

    A form that is sent twice reaches the view once.
    """

    def decorate(view: View) -> View:
        @wraps(view)
        def guarded(request: MemberRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
            if not request.user.is_authenticated:
                return _to_sign_in(request)
            request.memberships = list(memberships_of(request.user))
            members = _current_first(request)
            if not members:
                return _redirect_page(request, reverse("no-team"))

            def answer(member: Membership) -> HttpResponseBase:
                request.member = member
                require_role(member, role)
                return view(request, *args, **kwargs)

            try:
                response = _answer_once(request, partial(_answer_in_any_team, request, members, answer))
            except Refused as refusal:
                response = _show_refusal(request, refusal)
            patch_cache_control(response, private=True)
            return response

        return guarded

    return decorate


def choose_team(request: HttpRequest, member: Membership) -> None:
    request.session[SESSION_TEAM] = str(member.team_id)


def local_url(request: HttpRequest, url: str | None) -> str | None:
    """The URL, if following it stays on this console."""
    # `redirect` would take a bare word for the name of a route.
    if not (url and url.isprintable() and url.startswith(("/", "http://", "https://"))):
        return None
    return url if url_has_allowed_host_and_scheme(url, request.get_host(), request.is_secure()) else None


def _current_first(request: MemberRequest) -> list[Membership]:
    members = request.memberships
    if form_team := request.POST.get(FORM_TEAM):
        members = [member for member in members if str(member.team_id) == form_team]
        if not members:
            raise Http404
    return sorted(members, key=lambda member: str(member.team_id) != request.session.get(SESSION_TEAM))


def _answer_once(request: MemberRequest, answer: Callable[[], HttpResponseBase]) -> HttpResponseBase:
    """Django masks the CSRF token afresh for each page, so only a repeat has the same token and the same fields.

    htmx requests are exempt: they only preview or set a state, and one page may send them many times.
    """
    if request.htmx or len(request.POST.get("csrfmiddlewaretoken", "")) != CSRF_TOKEN_LENGTH:
        return answer()
    with Once(request.user.pk, request.get_full_path(), dict(request.POST.lists()), _file_digests(request)) as once:
        if page := once.earlier_page(REPEAT_PAGE_SECONDS):
            return HttpResponse(page)
        if once.earlier:
            messages.info(request, "That form had already been sent, so nothing was done twice.")
            return redirect(str(once.earlier.location))
        response = answer()
        if response.status_code == 302:
            once.keep(response["Location"])
        elif response.status_code == 200 and isinstance(response, HttpResponse):
            once.keep(request.get_full_path(), response.content)
        return response


def _file_digests(request: MemberRequest) -> list[tuple[str, str | None, str]]:
    digests = []
    for field, files in request.FILES.lists():
        for file in files:
            digests.append((field, file.name, hashlib.file_digest(file, "sha256").hexdigest()))
            file.seek(0)
    return digests


def _answer_in_any_team(
    request: MemberRequest, members: list[Membership], answer: Callable[[Membership], HttpResponseBase]
) -> HttpResponseBase:
    """A URL with an object's id is also tried in the user's other teams, since the object belongs to only one."""
    current, *others = members
    try:
        return answer(current)
    except (Http404, Forbidden):
        if _OBJECT_ID.search(request.get_full_path() if request.method == "GET" else request.path):
            for member in others:
                try:
                    return _switch_team_for_page(request, answer(member))
                except (Http404, Forbidden):
                    request.member = current
        raise


def _switch_team_for_page(request: MemberRequest, response: HttpResponseBase) -> HttpResponseBase:
    """Opening a page switches to its team. A poll, a download or a form from an older tab does not."""
    is_page = response.status_code == 200 and not response.streaming and "text/html" in response["Content-Type"]
    if request.method != "GET" or request.htmx or not is_page:
        return response
    choose_team(request, request.member)
    messages.info(request, f"This page belongs to {request.member.team.name}, so you are now in that team.")
    return redirect(request.get_full_path())


def _to_sign_in(request: MemberRequest) -> HttpResponse:
    if request.htmx:
        back = request.htmx.current_url_abs_path
    else:
        back = (
            request.get_full_path() if request.method == "GET" else local_url(request, request.headers.get("Referer"))
        )
    return _redirect_page(request, reverse("sign-in") + (f"?{urlencode({'next': back}, safe='/')}" if back else ""))


def _redirect_page(request: MemberRequest, url: str) -> HttpResponse:
    # htmx would follow a plain redirect and put the whole page inside the fragment that it polls.
    return HttpResponseClientRedirect(url, status=401) if request.htmx else redirect(url)


def _show_refusal(request: MemberRequest, refusal: Refused) -> HttpResponse:
    sentences = " ".join(problem.message for problem in refusal.problems)
    back = local_url(request, request.headers.get("Referer"))
    if request.htmx and request.method == "GET":
        return HttpResponse(sentences, content_type="text/plain; charset=utf-8", status=refusal.status)
    if request.htmx:
        messages.error(request, sentences)
        return HttpResponse(status=refusal.status, headers={"HX-Refresh": "true"})
    if request.method == "POST" and back and not isinstance(refusal, Forbidden):
        messages.error(request, sentences)
        return redirect(back)
    context = {"refusal": refusal, "forbidden": isinstance(refusal, Forbidden), "back": back}
    return render(request, "teams/refused.html", context, status=refusal.status)


def is_poll(request: MemberRequest) -> bool:
    return request.htmx.target == LIVE


def render_live(request: MemberRequest, template: str, context: dict[str, Any], status: int = 200) -> HttpResponse:
    """For a template that extends `frame`: one URL gives the page, or to a poll only its content."""
    frame = "fragment.html" if is_poll(request) else "base.html"
    return render(request, template, {"frame": frame, **context}, status=status)
