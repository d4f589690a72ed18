from dataclasses import dataclass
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
from console.web.runs.plots import health_charts, reward_chart
from recipes.models import Qualification
from recipes.regrade import regrader
from runs.actions.evidence.check import glance
from runs.actions.release import is_releasable
from runs.models import Run
from runs.protocol.vocabulary import Phase, RunKind, Status
from runs.queries.access import get_run
from runs.queries.flags import flags_of
from runs.queries.glimpse import glimpse_tallies
from runs.queries.health import health_of, health_series
from runs.queries.lineage import ancestors, line_cost
from runs.queries.outputs import missing_outputs, unfinished_outputs, unstored_of
from runs.queries.progress import PhaseProgress, attempts_done, progress_of, seconds_left, tallies_of
from runs.queries.workers import waiting_for


@dataclass(frozen=True)
class PhaseCard:
    progress: PhaseProgress
    # The phase that is reporting now.
    active: bool
    # Why there are no figures, when there are none.
    absence: str = ""


def _news(run: Run, seen: Seen) -> str:
    """The counters and the end of the log, which cost a fraction of the whole."""
    phases = progress_of(run, glimpse_tallies(run)) if run.events_accepted != seen.events else []
    active = _active_phase(run, phases)
    cards = [PhaseCard(each, each.phase == active) for each in phases if each.tally]
    are_first = bool(cards) and not (seen.has_attempts or run.plan)
    context = {
        "run": run,
        "are_first": are_first,
        "phases": _cards(run, phases) if are_first else cards,
        "done": attempts_done(phases),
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
        "phases": _phase_cards(run),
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
        "unfinished": unfinished_outputs(run),
        "unstored": unstored_of(run),
        "qualification": Qualification.objects.filter(managed__run=run).first(),
        "resumed_by": run.resumed_by.order_by("created_at"),
    }


def _phase_cards(run: Run) -> list[PhaseCard]:
    """None at all for a program that reports no attempts, which the page says in one sentence instead of three."""
    phases = progress_of(run)
    return _cards(run, phases) if run.plan or any(each.tally for each in phases) else []


def _cards(run: Run, phases: list[PhaseProgress]) -> list[PhaseCard]:
    active = _active_phase(run, phases)
    return [PhaseCard(each, each.phase == active, _absence(run, each.phase)) for each in phases]


def _active_phase(run: Run, phases: list[PhaseProgress]) -> Phase | None:
    heard = {each.phase: each.tally.last_at or each.tally.first_at or run.created_at for each in phases if each.tally}
    return max(reversed(heard), key=heard.__getitem__, default=None) if not run.is_finished else None


def _has_earlier_baseline(run: Run) -> bool:
    return any(Phase.BASELINE in tallies_of(each) for each in ancestors(run))


def _absence(run: Run, phase: Phase) -> str:
    if run.kind != RunKind.MANAGED:
        if phase == Phase.BASELINE and not run.concluded_at and _has_earlier_baseline(run):
            return "Taken from the run that this one resumes, unless the program scores it again."
        return f"The program reported no {phase} attempts." if run.is_finished else f"No {phase} attempts so far."
    if phase not in run.plan:
        scored = "a checkpoint that was trained elsewhere" if Phase.EVALUATION in run.plan else "only the base model"
        return f"Not part of this run, which evaluates {scored}."
    if run.parent_id and run.status == Status.SUCCEEDED:
        return "Completed by the run that this one resumes."
    if run.is_finished:
        return "The run ended before this phase."
    if phase == Phase.TRAINING and run.specification.job["recipe"].get("warm_start"):
        return "Starts after the warm start, which the log follows step by step."
    starting = run.status == Status.RUNNING and phase == Phase.BASELINE
    return "Starts once the model has loaded." if starting else "Not started yet."
