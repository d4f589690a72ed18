from typing import Any
from uuid import UUID

from django.http import HttpResponse
from django.template.loader import render_to_string
from django.utils import timezone
from django.views.decorators.http import require_GET

from console.web.access import MemberRequest, member_required
from console.web.runs.layout import render_tab
from console.web.runs.log_window import last_rows
from console.web.runs.news import Seen, follows_news
from console.web.runs.phases import phase_cards
from console.web.runs.plots import health_charts, reward_chart
from recipes.models import Qualification
from recipes.regrade import regrader
from runs.actions.evidence.check import glance
from runs.actions.release import is_releasable
from runs.models import Run
from runs.queries.access import get_run
from runs.queries.flags import flags_of
from runs.queries.glimpse import glimpse_tallies
from runs.queries.health import health_of, health_series
from runs.queries.lineage import ancestors, line_cost
from runs.queries.outputs import missing_outputs
from runs.queries.progress import seconds_left
from runs.queries.workers import waiting_for


def _news(run: Run, seen: Seen) -> str:
    """The counters and the end of the log, which cost a fraction of the whole."""
    cards = phase_cards(run, glimpse_tallies(run)) if run.events_accepted != seen.events else []
    phases = [card for card in cards if card.progress.tally]
    context = {
        "run": run,
        "phases": phases,
        "done": sum(card.progress.done for card in phases),
        "log_rows": last_rows(run) if run.log_size != seen.log_size else [],
    }
    return render_to_string("runs/parts/news.html", context)


@require_GET
@follows_news(_news)
@member_required()
def overview(request: MemberRequest, run_id: UUID) -> HttpResponse:
    run = get_run(request.member, run_id)
    glance(run, regrader)
    series = health_series(run)
    context = {
        "phases": phase_cards(run),
        "waiting_for": waiting_for(run),
        "flags": flags_of(run),
        "health": health_of(run, series),
        "health_charts": health_charts(series),
        "reward_chart": reward_chart(run),
        "log_rows": last_rows(run),
        "seconds_left": seconds_left(run),
        "elapsed": run.started_at and ((run.finished_at or timezone.now()) - run.started_at).total_seconds(),
        "ancestors": ancestors(run),
        "line_cost": line_cost(run),
    }
    return render_tab(request, run, "runs/overview.html", context | (_aftermath(run) if run.is_finished else {}))


def _aftermath(run: Run) -> dict[str, Any]:
    return {
        "releasable": is_releasable(run),
        "missing_outputs": missing_outputs(run),
        "qualification": Qualification.objects.filter(managed__run=run).first(),
        "resumed_by": run.resumed_by.order_by("created_at"),
    }
