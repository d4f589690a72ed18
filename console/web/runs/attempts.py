from collections import Counter
from uuid import UUID

from django.core.paginator import Paginator
from django.db.models import Count, QuerySet
from django.http import HttpResponse
from django.views.decorators.http import require_GET

from console.filters.attempts import IN_PROGRESS, AttemptFilter
from console.templatetags.figures import words
from console.web.access import MemberRequest, member_required
from console.web.live import render_live
from console.web.runs.address import Chip, changed, filtered, paged, toggled
from console.web.runs.layout import render_tab
from console.web.runs.transcript import turns_of
from runs.models import Attempt, Run
from runs.protocol.conversation import as_text, tools_in
from runs.protocol.vocabulary import Phase
from runs.queries.access import get_attempt, get_run

TURNS_ON_A_PAGE = 50
# Each outcome, and its column in a tally.
_OUTCOMES = {"passed": "passed", "failed": "failed", "scored": "scored", "error": "errors", IN_PROGRESS: IN_PROGRESS}
_NARROWING = {"task_id": "Task", "step": "Step", "harness": "Harness"}


@require_GET
@member_required()
def attempts(request: MemberRequest, run_id: UUID) -> HttpResponse:
    run = get_run(request.member, run_id)
    page = paged(request, _listed(request, run), unique=True)
    context = {
        "chip_groups": _chip_groups(request, run),
        "newest_first": _newest_first(request),
        "reverse_url": changed(request, sort=None if _newest_first(request) else "-seq"),
        "filter_query": changed(request).removeprefix(request.path),
        "graded": any(row.is_graded for row in page["rows"]),
    }
    return render_tab(request, run, "runs/attempts.html", context | page)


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
        "filter_query": changed(request, page=None).removeprefix(request.path),
        "turns": turns,
        "tools": [as_text(tool) for tool in tools_in(trace)],
        "earlier_url": changed(request, page=turns.number - 1) if turns.has_previous() else None,
        "later_url": changed(request, page=turns.number + 1) if turns.has_next() else None,
    }
    return render_live(request, "runs/attempt.html", context)


def _newest_first(request: MemberRequest) -> bool:
    return request.GET.get("sort") == "-seq"


def _listed(request: MemberRequest, run: Run) -> QuerySet[Attempt]:
    return filtered(AttemptFilter(request.GET, run.attempts.order_by("-seq" if _newest_first(request) else "seq")))


def _chip_groups(request: MemberRequest, run: Run) -> list[list[Chip]]:
    """A chip's count is what the list would hold with that chip chosen and the other filters kept."""
    by_phase, by_outcome = Counter[str](), Counter[str]()
    for (phase, outcome), count in _counts(request, run).items():
        by_phase[phase] += count if request.GET.get("outcome", "") in ("", outcome) else 0
        by_outcome[outcome] += count if request.GET.get("phase", "") in ("", phase) else 0
    groups = [
        [toggled(request, "phase", phase, words(phase), by_phase[phase]) for phase in Phase],
        [toggled(request, "outcome", outcome, words(outcome), by_outcome[outcome]) for outcome in _OUTCOMES],
        [
            toggled(request, name, value, f"{label}: {value}")
            for name, label in _NARROWING.items()
            if (value := request.GET.get(name))
        ],
    ]
    return [shown for group in groups if (shown := [chip for chip in group if chip.count or chip.active])]


def _counts(request: MemberRequest, run: Run) -> dict[tuple[str, str], int]:
    narrowing = {name: value for name in ("q", *_NARROWING) if (value := request.GET.get(name))}
    if narrowing:
        rows = AttemptFilter(narrowing, run.attempts.all()).qs.values_list("phase", "outcome").annotate(Count("seq"))
        return {(phase, outcome or IN_PROGRESS): count for phase, outcome, count in rows}
    return {
        (tally.phase, outcome): getattr(tally, column)
        for tally in run.phase_tallies.all()
        for outcome, column in _OUTCOMES.items()
    }
