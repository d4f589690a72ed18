"""A run's Chat tab: its base and trained model side by side."""

from typing import Any
from uuid import UUID

from django import forms
from django.db import transaction
from django.db.models import Min
from django.http import Http404, HttpResponse
from django.shortcuts import redirect
from django.urls import reverse
from django.views.decorators.http import require_http_methods, require_POST

from console.web.access import MemberRequest, local_url, member_required
from console.web.editing import add_refusal, form_for, status_of
from console.web.fields import DurationField, MoneyField
from console.web.runs.layout import render_tab
from recipes.actions.chats import IDLE_SECONDS, ask, conversation_of, job_of, modalities_in, open_chats, start_chat
from recipes.actions.conclude import checked, conclude_if_quick
from recipes.modalities import NOUNS
from recipes.models import ChatTurn
from recipes.queries.trained import trained_by
from runs.actions.status import request_stop
from runs.models import Run
from runs.protocol.vocabulary import RunKind
from runs.queries.access import get_run
from teams.access import require_role
from teams.models import Role
from teams.refusals import Refused

LISTED_CONVERSATIONS = 50


class MessageForm(forms.Form):
    message = forms.CharField(widget=forms.Textarea(attrs={"rows": 3, "autofocus": True}))
    # The view reads the files themselves.
    files: Any = forms.Field(required=False, widget=forms.FileInput)
    environment = forms.CharField(required=False, label="Prompt settings of", widget=forms.Select)
    # The page has these only while no chat is under way, so nothing is spent that it did not show.
    spending_limit = MoneyField(required=False, help_text="In US dollars, for the worker's time.")
    idle_timeout = DurationField(required=False, label="Ends when idle for", help_text="Such as 90s or 5m.")


@require_http_methods(["GET", "POST"])
@member_required()
def chat(request: MemberRequest, run_id: UUID) -> HttpResponse:
    run, limit = get_run(request.member, run_id), request.member.team.default_spending_limit
    turns = list(conversation_of(run, chosen)) if (chosen := request.GET.get("conversation")) else []
    if chosen and not turns:
        raise Http404
    form = form_for(request, MessageForm, spending_limit=limit, idle_timeout=IDLE_SECONDS)
    if request.method == "POST":
        require_role(request.member, Role.MEMBER)
    if form.is_valid():
        try:
            turn = _send(request, checked(run), form.cleaned_data, chosen)
            return redirect(reverse("run-chat", args=[run.id], query={"conversation": turn.conversation}))
        except Refused as refusal:
            add_refusal(form, refusal)
    return render_tab(request, run, "runs/chat.html", _context(request, run, form, turns), status_of(form))


@transaction.atomic
def _send(request: MemberRequest, run: Run, values: dict[str, Any], conversation: str | None) -> ChatTurn:
    given = {name: value for name, value in values.items() if value not in (None, "")}
    if "spending_limit" in request.POST:
        start_chat(
            request.member, run, {name: given[name] for name in given.keys() - {"message", "environment", "files"}}
        )
    message = {"message": values["message"].replace("\r\n", "\n"), "environment": given.get("environment")}
    return ask(request.member, run, message | {"conversation": conversation or None}, request.FILES.getlist("files"))


def _context(request: MemberRequest, run: Run, form: MessageForm, turns: list[ChatTurn]) -> dict[str, Any]:
    trained = trained_by(run) if run.kind == RunKind.MANAGED else None
    if trained is None:
        return {}
    job, current = job_of(trained), open_chats(run).first()
    form.fields["environment"].widget.choices = [(name, name) for name in job.prompts]
    kinds = modalities_in(trained)
    form.fields["files"].label = " or ".join(NOUNS[kind] for kind in kinds).capitalize()
    form.fields["files"].widget.attrs |= {"multiple": True, "accept": ",".join(f"{kind}/*" for kind in kinds)}
    firsts = run.chat_turns.values("conversation").annotate(first=Min("id")).values("first")
    is_waiting = any(turn.status == "waiting" for turn in turns)
    latest = run.chats.order_by("run__created_at").last()
    is_live = is_waiting or (latest and not latest.run.is_finished)
    return {
        "trained": trained,
        "job": job,
        "takes_files": bool(kinds),
        "prompts": {turns[0].environment: job.prompts[turns[0].environment]} if turns else job.prompts,
        "turns": [(turn, [("Base", turn.base), ("Trained", turn.trained)]) for turn in turns],
        "conversations": run.chat_turns.filter(id__in=firsts).order_by("-id")[:LISTED_CONVERSATIONS],
        "current": current,
        "latest": latest,
        "form": form,
        "live_url": request.get_full_path() if is_live and request.method == "GET" else None,
        "live_trigger": "every 1s" if is_waiting else "every 3s",
    }


@require_POST
@member_required(Role.MEMBER)
def end(request: MemberRequest, run_id: UUID) -> HttpResponse:
    for each in open_chats(get_run(request.member, run_id)):
        request_stop(request.member, each.run)
        conclude_if_quick(each.run.id)
    return redirect(local_url(request, request.POST.get("next")) or reverse("run-chat", args=[run_id]))
