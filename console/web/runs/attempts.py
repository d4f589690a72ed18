"""A run's Attempts tab, and the page with one attempt's transcript."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any
from uuid import UUID

from django.core.paginator import Paginator
from django.db.models import Q, QuerySet, Sum
from django.http import HttpResponse
from django.views.decorators.http import require_GET

from console.filters import IN_PROGRESS, AttemptFilter
from console.paging import page_of
from console.templatetags.figures import words
from console.web.access import MemberRequest, member_required, render_live
from console.web.query_string import Chip, filtered, numbered_page_links, toggle_chip, url_with
from console.web.runs.layout import progress_poll, render_tab
from runs.models import Attempt, Run
from runs.protocol.conversation import Call, TraceMessage, as_text, conversation_in, tools_in
from runs.protocol.vocabulary import CHECKPOINT_PHASES, Phase
from runs.queries.access import get_attempt, get_run
from runs.queries.texts import with_texts

LONG_CHARACTERS = 1500
LONG_LINES = 20
ROWS_ON_A_PAGE = 50
TURNS_ON_A_PAGE = 50
# No tally counts the attempts that match a search, a task or a harness. Past this many, the chips show no counts.
MOST_COUNTED = 5000
# Each outcome, and its column in a tally.
_OUTCOMES = {"passed": "passed", "failed": "failed", "scored": "scored", "error": "errors", IN_PROGRESS: IN_PROGRESS}
_NARROWING = {"task_id": "Task", "step": "Step", "harness": "Harness"}


@dataclass(frozen=True)
class Passage:
    text: str
    label: str = ""

    @property
    def is_long(self) -> bool:
        return len(self.text) > LONG_CHARACTERS or self.text.count("\n") > LONG_LINES


@dataclass(frozen=True)
class Turn:
    said: TraceMessage
    # Which of the model's turns this is, where it took several.
    number: int | None
    # The tool whose result this is.
    tool: str | None

    @property
    def passage(self) -> Passage | None:
        return Passage(self.said.text) if self.said.text or not self.said.calls else None

    @property
    def reasoning(self) -> Passage | None:
        return Passage(self.said.reasoning) if self.said.reasoning else None

    @property
    def calls(self) -> list[tuple[str, list[Passage]]]:
        return [(call.name, _arguments(call)) for call in self.said.calls]


def turns_of(trace: dict[str, Any]) -> list[Turn]:
    conversation = conversation_in(trace)
    several = sum(said.role == "assistant" for said in conversation) > 1
    turns, number = [], 0
    tools: dict[str | None, str] = {}
    for said in conversation:
        number += said.role == "assistant"
        # As they come, because some harnesses use the same id in every turn.
        tools.update((call.id, call.name) for call in said.calls if call.id)
        turns.append(Turn(said, number if several and said.role == "assistant" else None, tools.get(said.call_id)))
    return turns


def _arguments(call: Call) -> list[Passage]:
    """One by one, so that a script or a file's content reads as it was written and not as a JSON string."""
    if isinstance(call.arguments, dict):
        return [Passage(as_text(value), name) for name, value in call.arguments.items()]
    return [Passage(as_text(call.arguments), "unreadable")]


@require_GET
@member_required()
def attempts(request: MemberRequest, run_id: UUID) -> HttpResponse:
    run = get_run(request.member, run_id)
    page = _page(request, _listed(request, run))
    with_texts(run, page["rows"])
    context = {
        "chip_groups": _chip_groups(request, run),
        "newest_first": _newest_first(request),
        "reverse_url": url_with(request, sort=None if _newest_first(request) else "-seq"),
        "filter_query": url_with(request).removeprefix(request.path),
        "graded": any(row.is_graded for row in page["rows"]),
    }
    return render_tab(request, run, "runs/attempts.html", context | page | progress_poll(run))


@require_GET
@member_required()
def attempt(request: MemberRequest, run_id: UUID, seq: int) -> HttpResponse:
    run = get_run(request.member, run_id)
    shown = get_attempt(run, seq)
    places = _listed(request, run).values_list("seq", flat=True)
    around = [places.filter(seq__lt=seq).order_by("-seq").first(), places.filter(seq__gt=seq).order_by("seq").first()]
    previous, following = reversed(around) if _newest_first(request) else around
    trace = shown.trace.content if hasattr(shown, "trace") else {}
    turns = Paginator(turns_of(trace), TURNS_ON_A_PAGE).get_page(request.GET.get("page"))
    context = {
        "run": run,
        "attempt": shown,
        "previous": previous,
        "following": following,
        "filter_query": url_with(request, page=None).removeprefix(request.path),
        "turns": turns,
        "tools": [as_text(tool) for tool in tools_in(trace)],
        **numbered_page_links(request, turns),
    }
    return render_live(request, "runs/attempt.html", context)


def _newest_first(request: MemberRequest) -> bool:
    return request.GET.get("sort") == "-seq"


def _listed(request: MemberRequest, run: Run) -> QuerySet[Attempt]:
    return filtered(AttemptFilter(request.GET, run.attempts.order_by("-seq" if _newest_first(request) else "seq")))


def _page(request: MemberRequest, listed: QuerySet[Attempt]) -> dict[str, Any]:
    """Besides a key to go on from, the cursor can be `last` or `before-SEQ`, which are found from the other end."""
    cursor, is_first = request.GET.get("cursor"), not request.GET.get("cursor")
    if back := re.fullmatch("last|before-([0-9]{1,19})", cursor or ""):
        earlier, later = ("seq__gt", "seq__lt") if _newest_first(request) else ("seq__lt", "seq__gt")
        places = (listed.filter(**{earlier: back[1]}) if back[1] else listed).reverse().values_list("seq", flat=True)
        edge = places[ROWS_ON_A_PAGE:].first()
        listed, cursor, is_first = listed if edge is None else listed.filter(**{later: edge}), None, edge is None
    page = page_of(listed, cursor, ROWS_ON_A_PAGE, unique=True)
    return {
        "rows": page.rows,
        "first_url": None if is_first else url_with(request),
        "previous_url": None if is_first or not page.rows else url_with(request, cursor=f"before-{page.rows[0].seq}"),
        "next_url": page.next_cursor and url_with(request, cursor=page.next_cursor),
        "last_url": page.next_cursor and url_with(request, cursor="last"),
    }


def _chip_groups(request: MemberRequest, run: Run) -> list[list[Chip]]:
    """A chip's count is what the list would hold with that chip chosen and the other filters kept."""
    by_phase, by_outcome = Counter[str](), Counter[str]()
    counts = _counts(request, run)
    for (phase, outcome), count in (_tallied(run) if counts is None else counts).items():
        by_phase[phase] += count if request.GET.get("outcome", "") in ("", outcome) else 0
        by_outcome[outcome] += count if request.GET.get("phase", "") in ("", phase) else 0
    groups = [
        [toggle_chip(request, "phase", phase, words(phase), by_phase[phase]) for phase in Phase],
        [toggle_chip(request, "outcome", outcome, words(outcome), by_outcome[outcome]) for outcome in _OUTCOMES],
        [
            toggle_chip(request, name, value, f"{label}: {value}")
            for name, label in _NARROWING.items()
            if (value := request.GET.get(name))
        ],
    ]
    kept = [shown for group in groups if (shown := [chip for chip in group if chip.count or chip.active])]
    return [[replace(chip, count=None) for chip in group] for group in kept] if counts is None else kept


def _counts(request: MemberRequest, run: Run) -> dict[tuple[str, str], int] | None:
    narrowing = {name: value for name in ("q", *_NARROWING) if (value := request.GET.get(name))}
    # No tally has the earlier ones of several evaluations with no step.
    if not narrowing and not any(tally.after_seq for tally in run.phase_tallies.all()):
        return _tallied(run)
    rows = AttemptFilter(narrowing, run.attempts.order_by("seq")).qs.values_list("phase", "outcome")
    counts = Counter((phase, outcome or IN_PROGRESS) for phase, outcome in rows[: MOST_COUNTED + 1])
    return counts if counts.total() <= MOST_COUNTED else None


def _tallied(run: Run) -> dict[tuple[str, str], int]:
    counts = {}
    for tally in run.phase_tallies.all():
        earlier = {}
        if tally.phase in CHECKPOINT_PHASES:
            steps = run.step_tallies.filter(~Q(step=tally.step), phase=tally.phase)
            earlier = steps.aggregate(**{column: Sum(column, default=0) for column in _OUTCOMES.values()})
        for outcome, column in _OUTCOMES.items():
            counts[tally.phase, outcome] = getattr(tally, column) + earlier.get(column, 0)
    return counts
