import re
from typing import Any
from uuid import UUID

from django.http import HttpResponse, StreamingHttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_GET
from django_htmx.http import reswap, retarget

from console.downloads import log_response
from console.web.access import MemberRequest, member_required
from console.web.live import is_poll
from console.web.runs.address import search_text, whole_number
from console.web.runs.layout import can_change, render_tab
from console.web.runs.log_window import Window, window_around, window_before, window_from
from console.web.runs.terminal import plain
from runs.models import Run
from runs.queries.access import get_run
from runs.queries.log_search import search_log

# A page that has followed this much starts again from the end, so that the browser's memory stays flat too.
FOLLOWED_BYTES = 2 * 1024 * 1024


@require_GET
@member_required()
def log(request: MemberRequest, run_id: UUID) -> HttpResponse:
    run = get_run(request.member, run_id)
    if is_poll(request):
        # Only the header: the log polls `follow`.
        return render_tab(request, run, "runs/log.html")
    text = search_text(request)
    context = _found(run, text, whole_number(request, "from") or 0) if text else _chosen_window(request, run)
    return render_tab(request, run, "runs/log.html", context)


@require_GET
@member_required()
def follow(request: MemberRequest, run_id: UUID) -> HttpResponse:
    """What to add to a page that shows the log from `start` to `end`, or a new window when it is too far behind."""
    run = get_run(request.member, run_id)
    start, end, resume = (whole_number(request, name) or 0 for name in ("start", "end", "resume"))
    if end == run.log_size and can_change(run):
        return HttpResponse(status=204)
    window = window_from(run, resume) if end and run.log_size - start <= FOLLOWED_BYTES else None
    if window is None or window.end != run.log_size:
        window = window_before(run, run.log_size)
        start = window.start
    continues = window.start == resume and end > 0
    context = {"run": run, "window": window, "start": start, "follow": can_change(run), "continues": continues}
    response = render(request, "runs/parts/log_rows.html", context)
    return response if continues else reswap(retarget(response, "#terminal"), "innerHTML")


@require_GET
@member_required()
def download(request: MemberRequest, run_id: UUID) -> StreamingHttpResponse:
    return log_response(get_run(request.member, run_id))


def _chosen_window(request: MemberRequest, run: Run) -> dict[str, Any]:
    start, before, around = (whole_number(request, name) for name in ("from", "before", "around"))
    if around is not None:
        window = window_around(run, min(around, run.log_size))
        return {"window": window, "start": window.start, "current": _line_at(window, around)}
    if start is not None:
        window = window_from(run, min(start, run.log_size))
        return {"window": window, "start": window.start}
    window = window_before(run, run.log_size if before is None else min(before, run.log_size))
    return {"window": window, "start": window.start, "at_end": True, "follow": before is None and can_change(run)}


def _line_at(window: Window, offset: int) -> int | None:
    return max((line for line, _ in window.settled + window.open if line <= offset), default=None)


def _found(run: Run, text: str, start: int) -> dict[str, Any]:
    search = search_log(run, text, start)
    marked = re.compile(f"({re.escape(text)})", re.IGNORECASE)
    # Split on a group, the parts alternate between plain text and matches.
    hits = [(hit.offset, marked.split(plain(hit.text))) for hit in search.hits]
    return {"text": text, "search": search, "hits": hits, "searched_from": start}
