"""A run's Attempts tab, and the page with one attempt's transcript."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any
from uuid import UUID

from django.core.paginator import Paginator
from django.db.models import Q, Sum
from django.http import HttpResponse
from django.views.decorators.http import require_GET

from console.attempt_lists import IN_PROGRESS, PART_PREFIX, AttemptFilter, Listing
from console.templatetags.figures import words
from console.web.access import MemberRequest, member_required, render_live
from console.web.query_string import Chip, filtered, numbered_page_links, toggle_chip, url_with
from console.web.runs.layout import progress_poll, render_tab
from runs.models import Attempt, Run
from runs.protocol.conversation import Call, TraceMessage, as_text, conversation_in, tools_in
from runs.protocol.media import Part
from runs.protocol.vocabulary import CHECKPOINT_PHASES, Phase
from runs.queries.access import get_attempt, get_run
from runs.queries.texts import excerpts_of, said_in, with_texts

LONG_CHARACTERS = 1500
LONG_LINES = 20
ROWS_ON_A_PAGE = 50
TURNS_ON_A_PAGE = 50
# No tally counts the attempts that match a search or another filter. Past this many, the chips show no counts.
MOST_COUNTED = 5000
# Each outcome, and its column in a tally.
_OUTCOMES = {"passed": "passed", "failed": "failed", "scored": "scored", "error": "errors", IN_PROGRESS: IN_PROGRESS}
_IN_THE_FORM = (
    *("min_reward", "max_reward", "min_completion_tokens", "max_completion_tokens", "min_step", "max_step"),
    *("part", "min_part", "max_part", "truncated", "environment"),
)
_NARROWING = ("task_id", "step", "harness", "group", *_IN_THE_FORM)
_GO_WITH = {"part": ["part", "min_part", "max_part"]}
MOST_PART_COLUMNS = 4
_SORTABLE = {"seq": "No.", "step": "Step", "reward": "Reward", "completion_tokens": "Tokens", "duration_ms": "Time"}
_ORDERS = {
    "seq": "Oldest",
    "-seq": "Newest",
    "-reward": "Highest reward",
    "reward": "Lowest reward",
    "-completion_tokens": "Longest",
    "completion_tokens": "Shortest",
    "-step": "Latest step",
    "-truncated": "Cut off",
}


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
    def pieces(self) -> list[tuple[Passage | None, list[Part]]]:
        """Each is a passage, or images and audio."""
        if self.said.media:
            return [(Passage(each), []) if isinstance(each, str) else (None, each) for each in self.said.pieces()]
        return [(Passage(self.said.text), [])] if self.said.text or not self.said.calls else []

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
    filters = _filters(request, run)
    page = _page(request, run, filters.listing)
    rows = with_texts(run, page["rows"])
    excerpts = excerpts_of(run, rows, filters.search.matcher) if filters.search else {}
    parts = _parts_shown(filters, rows)
    context = {
        "lines": [(row, excerpts.get(row.seq), [(row.reward_parts or {}).get(name) for name in parts]) for row in rows],
        "phrase": filters.search and filters.search.matcher,
        "chip_groups": _chip_groups(request, run, filters),
        "headings": {name: _heading(request, filters, name, label) for name, label in _SORTABLE.items()},
        "part_headings": [_heading(request, filters, PART_PREFIX + name, name) for name in parts],
        "orders": _orders(request, filters, parts),
        "fields": [filters.form[name] for name in _IN_THE_FORM],
        "kept": [(name, value) for name, value in request.GET.items() if name not in (*_IN_THE_FORM, "cursor")],
        "filter_query": url_with(request).removeprefix(request.path),
        "transcripts_query": url_with(request, transcripts="true").removeprefix(request.path),
        "graded": any(row.is_graded for row in rows),
        "has_lengths": any(row.usage for row in rows),
    }
    return render_tab(request, run, "runs/attempts.html", context | page | progress_poll(run))


@require_GET
@member_required()
def attempt(request: MemberRequest, run_id: UUID, seq: int) -> HttpResponse:
    run = get_run(request.member, run_id)
    shown, filters = get_attempt(run, seq), _filters(request, run)
    place = filters.listing.place_of(run, seq)
    previous, following = (filters.listing.beyond(place, 1, backwards=back) for back in (True, False))
    trace = shown.trace.content if hasattr(shown, "trace") else {}
    every, phrase = turns_of(trace), filters.search and filters.search.matcher
    first_match = next((at for at, turn in enumerate(every) if phrase and phrase.search(said_in(turn.said))), 0)
    turns = Paginator(every, TURNS_ON_A_PAGE).get_page(request.GET.get("page", first_match // TURNS_ON_A_PAGE + 1))
    context = {
        "run": run,
        "attempt": shown,
        "previous": previous and previous[0].seq,
        "following": following and following[0].seq,
        "filter_query": url_with(request, page=None).removeprefix(request.path),
        "phrase": phrase,
        "turns": turns,
        "tools": [as_text(tool) for tool in tools_in(trace)],
        **numbered_page_links(request, turns),
    }
    return render_live(request, "runs/attempt.html", context)


def _filters(request: MemberRequest, run: Run) -> AttemptFilter:
    filters = AttemptFilter(request.GET, run)
    filtered(filters)
    return filters


def _parts_shown(filters: AttemptFilter, rows: list[Attempt]) -> list[str]:
    ordering = filters.listing.ordering.removeprefix("-")
    chosen = [
        filters.form.cleaned_data["part"],
        ordering.partition(PART_PREFIX)[2],
    ]
    names = sorted({name for row in rows for name in row.reward_parts or ()})
    return sorted(list(dict.fromkeys(filter(None, [*chosen, *names])))[:MOST_PART_COLUMNS])


def _heading(request: MemberRequest, filters: AttemptFilter, name: str, label: str) -> dict[str, str | None]:
    """The first click puts the highest first."""
    direction = {name: "ascending", f"-{name}": "descending"}.get(filters.listing.ordering)
    url = url_with(request, sort=None, ordering=name if direction == "descending" else f"-{name}")
    return {"label": label, "direction": direction, "url": url}


def _orders(request: MemberRequest, filters: AttemptFilter, parts: list[str]) -> list[Chip]:
    orders = _ORDERS | {f"-{PART_PREFIX}{name}": f"Highest {name}" for name in parts}
    return [
        Chip(label, url_with(request, sort=None, ordering=name), None, name == filters.listing.ordering)
        for name, label in orders.items()
    ]


def _page(request: MemberRequest, run: Run, listing: Listing) -> dict[str, Any]:
    """Besides a key to go on from, the cursor can be `last` or `before-SEQ`, which are found from the other end."""
    cursor = request.GET.get("cursor")
    if back := re.fullmatch("last|before-([0-9]{1,18})", cursor or ""):
        earlier = listing.beyond(
            listing.place_of(run, int(back[1])) if back[1] else None, ROWS_ON_A_PAGE + 1, backwards=True
        )
        cursor = listing.cursor_after(earlier[-1]) if len(earlier) > ROWS_ON_A_PAGE else None
    page = listing.page(cursor, ROWS_ON_A_PAGE)
    return {
        "rows": page.rows,
        "first_url": url_with(request) if cursor else None,
        "previous_url": url_with(request, cursor=f"before-{page.rows[0].seq}") if cursor and page.rows else None,
        "next_url": page.next_cursor and url_with(request, cursor=page.next_cursor),
        "last_url": page.next_cursor and url_with(request, cursor="last"),
    }


def _chip_groups(request: MemberRequest, run: Run, filters: AttemptFilter) -> list[list[Chip]]:
    """A chip's count is what the list would hold with that chip chosen and the other filters kept."""
    by_phase, by_outcome = Counter[str](), Counter[str]()
    counts = _counts(request, run, filters)
    for (phase, outcome), count in (_tallied(run) if counts is None else counts).items():
        by_phase[phase] += count if request.GET.get("outcome", "") in ("", outcome) else 0
        by_outcome[outcome] += count if request.GET.get("phase", "") in ("", phase) else 0
    groups = [
        [toggle_chip(request, "phase", phase, words(phase), by_phase[phase]) for phase in Phase],
        [toggle_chip(request, "outcome", outcome, words(outcome), by_outcome[outcome]) for outcome in _OUTCOMES],
        [
            Chip(
                f"{filters.form[name].label}: {value}",
                url_with(request, **dict.fromkeys(_GO_WITH.get(name, [name]))),
                None,
                True,
            )
            for name in _NARROWING
            if (value := request.GET.get(name))
        ],
    ]
    kept = [shown for group in groups if (shown := [chip for chip in group if chip.count or chip.active])]
    return [[replace(chip, count=None) for chip in group] for group in kept] if counts is None else kept


def _counts(request: MemberRequest, run: Run, filters: AttemptFilter) -> dict[tuple[str, str], int] | None:
    is_narrowed = filters.search or any(map(request.GET.get, _NARROWING))
    # No tally has the earlier ones of several evaluations with no step.
    if not is_narrowed and not any(tally.after_seq for tally in run.phase_tallies.all()):
        return _tallied(run)
    if filters.search and not filters.search.is_resolved:
        return None
    rows = filters.without("phase", "outcome").order_by("seq").values_list("phase", "outcome")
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
