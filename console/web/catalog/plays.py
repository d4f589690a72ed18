import json
from typing import Any
from uuid import UUID

from django.http import HttpResponse, QueryDict
from django.shortcuts import redirect
from django.urls import reverse
from django.views.decorators.http import require_http_methods, require_POST

from console.web.access import MemberRequest, member_required
from console.web.live import render_live
from console.web.runs.transcript import turns_of
from recipes.actions.plays import close_play, make_move, open_play
from recipes.models import Play
from recipes.queries.plays import answered, get_play
from teams.models import Role
from teams.refusals import Refused


@member_required(Role.MEMBER)
@require_POST
def try_it(request: MemberRequest) -> HttpResponse:
    subject = {name: request.POST[name] for name in ("environment", "recipe") if request.POST.get(name)}
    return redirect("play", play_id=open_play(request.member, subject).id)


@member_required(Role.MEMBER)
@require_http_methods(["GET", "POST"])
def play_page(request: MemberRequest, play_id: UUID) -> HttpResponse:
    play = get_play(request.member, play_id)
    if request.method == "GET":
        return _render(request, play)
    try:
        answered(make_move(request.member, play, _move(request.POST)))
    except Refused as refusal:
        return _render(request, play, refusal)
    return redirect("play", play_id=play.id)


@member_required(Role.MEMBER)
@require_POST
def leave(request: MemberRequest, play_id: UUID) -> HttpResponse:
    play = get_play(request.member, play_id)
    close_play(request.member, play)
    return redirect(_origin(play))


def _move(form: QueryDict) -> dict[str, Any]:
    if form.get("move") in ("reference", "next_task"):
        return {str(form["move"]): True}
    if "tool" not in form:
        # Browsers send a text area's line ends as CRLF, which a model would not write.
        return {"reply": form.get("reply", "").replace("\r\n", "\n")}
    try:
        return {"tool": form["tool"], "arguments": json.loads(form.get("arguments", "").strip() or "{}")}
    except (ValueError, RecursionError) as error:
        raise Refused(f"The arguments are not valid JSON: {error}.", "arguments") from None


def _render(request: MemberRequest, play: Play, refusal: Refused | None = None) -> HttpResponse:
    context = {
        "play": play,
        "origin": _origin(play),
        "turns": turns_of({"messages": play.messages}),
        "tools": [_tool(tool["function"], request.POST) for tool in play.tools],
        "refusal": refusal,
    }
    return render_live(request, "catalog/play.html", context, refusal.status if refusal else 200)


def _tool(function: dict[str, Any], sent: QueryDict) -> dict[str, Any]:
    """The arguments start as an outline of the tool's parameters, or as they were last typed."""
    properties = (function.get("parameters") or {}).get("properties")
    outline = json.dumps(dict.fromkeys(properties if isinstance(properties, dict) else (), ""), ensure_ascii=False)
    typed = sent.get("arguments") if sent.get("tool") == function["name"] else None
    return function | {"arguments": typed or outline, "schema": json.dumps(function.get("parameters"), indent=2)}


def _origin(play: Play) -> str:
    return reverse("recipe", args=[play.recipe]) if play.recipe else reverse("environment", args=[play.environment])
