"""A run's Overview, Metrics and Details tabs."""

import json
import shlex
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from django.http import HttpResponse
from django.shortcuts import get_object_or_404, render
from django.utils import timezone
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_GET
from django_htmx.http import trigger_client_event

from console.web.access import MemberRequest, member_required
from console.web.board import board, flattened, with_address
from console.web.charts import Chart, Series, health_charts, reward_chart
from console.web.query_string import paged, url_with
from console.web.runs.layout import PROGRESS_MS, RUN_CHANGED, progress_marks, progress_poll, render_tab
from console.web.runs.log import last_rows
from recipes.models import Qualification
from recipes.regrade import regrader
from runs.actions.evidence.check import quick_check
from runs.actions.ingest.batch import KEPT_REJECTIONS
from runs.actions.status import is_releasable
from runs.evidence.wording import counted
from runs.models import Run
from runs.protocol.vocabulary import Phase, RunKind, Status
from runs.queries.access import ancestors, bare_runs_of, get_run, line_cost
from runs.queries.attention import flags_of
from runs.queries.chart_views import ViewState
from runs.queries.health import health_of, health_series
from runs.queries.outputs import missing_outputs, unfinished_outputs, unstored_of
from runs.queries.progress import PhaseProgress, attempts_done, progress_of, seconds_left, tallies_of
from runs.queries.validation import validation_curve
from runs.queries.workers import waiting_for

_PROGRESS_COLUMNS = (
    *("kind", "status", "created_at", "concluded_at", "plan", "task_target", "parent", "final_step"),
    *("events_accepted", "events_rejected", "last_seq", "not_finite", "log_size"),
)
# The console may share its cores with the job, so a page of many charts is drawn less often.
POLL_MS_PER_CHART = 100


@dataclass(frozen=True)
class PhaseCard:
    progress: PhaseProgress
    # The phase that is reporting now.
    active: bool
    # Why there are no figures, when there are none.
    absence: str = ""


@require_GET
@member_required()
def overview(request: MemberRequest, run_id: UUID) -> HttpResponse:
    run = get_run(request.member, run_id)
    quick_check(run, regrader)
    series = health_series(run)
    context = {
        "phases": _phase_cards(run),
        "waiting_for": waiting_for(run),
        "flags": flags_of(run),
        "health": health_of(run, series),
        "health_charts": health_charts(series),
        "reward_chart": reward_chart(run),
        "validation_chart": _validation_chart(run),
        "log_rows": last_rows(run),
        "seconds_left": seconds_left(run),
        "elapsed": run.started_at and ((run.finished_at or timezone.now()) - run.started_at).total_seconds(),
        "ancestors": ancestors(run),
        "line_cost": line_cost(run),
        **progress_poll(run, parts=True),
    }
    return render_tab(request, run, "runs/overview.html", context | (_finished_context(run) if run.is_finished else {}))


@require_GET
@never_cache
@member_required()
def progress(request: MemberRequest, run_id: UUID) -> HttpResponse:
    """What has changed since the `progress_marks` in the address. It costs a fraction of a whole tab."""
    run = get_object_or_404(bare_runs_of(request.member).only(*_PROGRESS_COLUMNS), pk=run_id)
    marks = progress_marks(run)
    moved = {name for name, mark in marks.items() if request.GET.get(name, mark) != mark}
    has_parts = "parts" in request.GET
    response = HttpResponse(status=204)
    if has_parts and moved - {"state"}:
        phases = progress_of(run) if "events" in moved else []
        active = _active_phase(run, phases)
        context = {
            "run": run,
            "phases": [PhaseCard(each, each.phase == active) for each in phases if each.tally],
            "done": attempts_done(phases),
            "log_rows": last_rows(run) if "log" in moved else [],
            # The state stays as it was, so that the page goes on asking for the whole until it has it.
            "progress_url": url_with(request, events=marks["events"], log=marks["log"]),
            "progress_ms": PROGRESS_MS,
        }
        response = render(request, "runs/parts/progress.html", context)
    if "state" in moved or (moved and not has_parts):
        trigger_client_event(response, RUN_CHANGED)
    return response


def _validation_chart(run: Run) -> Chart | None:
    if Phase.VALIDATION not in tallies_of(run):
        return None
    curve = validation_curve(run)
    scored = [(each, each.score) for each in curve.points if each.score is not None]
    if not scored:
        return None
    points = [(each.step, score) for each, score in scored]
    band = [each.interval or (score, score) for each, score in scored]
    series = [Series("Latest", Phase.VALIDATION, points, band)]
    if chosen := [point for point in points if point[0] == curve.chosen_step]:
        series.append(Series(f"Chosen, step {curve.chosen_step:,}", Phase.EVALUATION, chosen))
    note = f"With 95% intervals, over {counted(scored[-1][0].tasks, 'task')}. The verdict rests on the held-out tasks."
    if curve.measure == "reward":
        return Chart("Validation reward", series, note=note)
    return Chart("Validation pass rate", series, unit="percent", note=note)


def _finished_context(run: Run) -> dict[str, Any]:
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
    if not (run.plan or any(each.tally for each in phases)):
        return []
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


@require_GET
@member_required()
def metrics(request: MemberRequest, run_id: UUID) -> HttpResponse:
    run = get_run(request.member, run_id)
    state = ViewState.read(request.GET)
    context = board(request, [run], state) | {"overlay_query": state.with_runs([run]).query()}
    poll = progress_poll(run, every_ms=POLL_MS_PER_CHART * int(context["line_count"]))
    return with_address(request, render_tab(request, run, "runs/metrics.html", context | poll), state)


@require_GET
@member_required()
def details(request: MemberRequest, run_id: UUID) -> HttpResponse:
    run = get_run(request.member, run_id)
    spec = run.specification if run.spec else None
    context = {
        "spec": spec,
        "command": spec and shlex.join(spec.command),
        "setup_command": spec and shlex.join(spec.setup_command or []),
        "variables": spec and sorted(spec.env.items()),
        "config": list(flattened(run.config).items()),
        "provenance": list(flattened(_provenance(run)).items()),
        "charges": run.charges.select_related("worker").order_by("month"),
        "launch_body": json.dumps(run.request, indent=2, ensure_ascii=False) if run.request else None,
    }
    return render_tab(request, run, "runs/details.html", context)


@require_GET
@member_required()
def rejections(request: MemberRequest, run_id: UUID) -> HttpResponse:
    run = get_run(request.member, run_id)
    return render_tab(
        request, run, "runs/rejections.html", paged(request, run.rejections.all()) | {"kept": KEPT_REJECTIONS}
    )


def _provenance(run: Run) -> dict[str, Any]:
    """What the recipe fixed, what the job says of itself once its evidence is sealed, and what the worker found."""
    managed, evidence = getattr(run, "managed", None), getattr(run, "evidence", None)
    fixed = {name: getattr(managed, name) for name in ("recipe_id", "recipe_digest", "runtime_digest") if managed}
    manifest = evidence and evidence.manifest
    return fixed | (manifest.get("provenance", {}) if manifest else {}) | run.provenance
