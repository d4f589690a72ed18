from typing import Any

from django.http import HttpResponse
from django.shortcuts import render

from console.web.access import MemberRequest

# The id of the element that htmx polls for on these pages.
LIVE = "live"


def is_poll(request: MemberRequest) -> bool:
    return request.htmx.target == LIVE


def render_live(request: MemberRequest, template: str, context: dict[str, Any], status: int = 200) -> HttpResponse:
    """For a template that extends `frame`: one URL gives the page, or to a poll only its content."""
    frame = "fragment.html" if is_poll(request) else "base.html"
    return render(request, template, {"frame": frame, **context}, status=status)
