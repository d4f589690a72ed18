"""The header and tabs that every page of a run shares."""

from typing import Any

from django.http import HttpResponse
from django.urls import reverse

from console.web.access import MemberRequest, render_live
from recipes.plans.resume import why_not_resumable
from recipes.queries.sweeps import part_in_sweep
from recipes.queries.trained import has_weights
from runs.actions.status import is_releasable
from runs.models import Run
from runs.protocol.vocabulary import RunKind, Status
from runs.queries.clusters import successor_of
from runs.queries.progress import attempts_done, progress_of

PROGRESS_MS = 800
# The browser event that makes a tab reload at once.
RUN_CHANGED = "run-changed"
_TABS = {
    "run": "Overview",
    "attempts": "Attempts",
    "run-findings": "Findings",
    "comparison": "Comparison",
    "run-model": "Model",
    "run-chat": "Chat",
    "run-metrics": "Metrics",
    "run-log": "Log",
    "run-outputs": "Outputs",
    "run-details": "Details",
}


def render_tab(
    request: MemberRequest, run: Run, template: str, context: dict[str, Any] | None = None, status: int = 200
) -> HttpResponse:
    """Render a template that extends runs/layout.html. While the run can change, the page polls its own address."""
    shared = {
        "run": run,
        "tabs": _tabs(request, run),
        "live_url": request.get_full_path() if can_change(run) and request.method == "GET" else None,
        "live_trigger": "every 2s",
        "sweep_part": part_in_sweep(run),
        "can_stop": _can_stop(run),
        "can_resume": run.is_finished and not why_not_resumable(run),
        "can_raise": _can_raise(run),
        "successor": successor_of(run),
        "can_clone": run.kind == RunKind.MANAGED or run.is_users_command,
    }
    return render_live(request, template, shared | (context or {}), status)


def _can_raise(run: Run) -> bool:
    is_live = run.spending_limit is not None and run.status in (Status.QUEUED, Status.RUNNING)
    return is_live and not (run.worker and run.worker.cluster)


def progress_poll(run: Run, *, parts: bool = False, every_ms: int = 0) -> dict[str, Any]:
    """Context for a tab that polls the cheap `run-progress`, and reloads in full less often.

    With `parts`, new events and log text are answered with the overview's counters and the end of the log.
    """
    if not can_change(run):
        return {}
    marks = progress_marks(run)
    shown = marks | {"parts": "1"} if parts else {name: marks[name] for name in ("state", "events")}
    return {
        "progress_url": reverse("run-progress", args=[run.id], query=shown),
        "progress_ms": max(every_ms, PROGRESS_MS),
        "live_trigger": f"every 10s, {RUN_CHANGED}",
    }


def progress_marks(run: Run) -> dict[str, str]:
    """How far a run has come. Its `state` decides which parts a tab has."""
    facts = (run.last_seq, run.events_rejected, run.not_finite, run.concluded_at)
    state = run.status + "".join(str(int(bool(fact))) for fact in facts)
    return {"state": state, "events": str(run.events_accepted), "log": str(run.log_size)}


def can_change(run: Run) -> bool:
    """A run that has ended still awaits its verdict, unless its worker is gone and may never deliver."""
    return not run.is_finished or not (run.concluded_at or is_releasable(run))


def _can_stop(run: Run) -> bool:
    may_report_again = run.kind == RunKind.EXTERNAL and is_releasable(run)
    return run.status in (Status.QUEUED, Status.RUNNING) or (may_report_again and not run.stop_requested)


def _tabs(request: MemberRequest, run: Run) -> list[dict[str, Any]]:
    urls = {name: reverse(name, kwargs={"run_id": run.id}) for name in _TABS}
    current = max((url for url in urls.values() if request.path.startswith(url)), key=len, default=None)
    counts = {"attempts": attempts_done(progress_of(run))}
    weights = has_weights(run)
    shown = {"run-model": weights, "run-chat": weights and run.kind == RunKind.MANAGED}
    return [
        {
            "label": label,
            "url": urls[name],
            "current": urls[name] == current,
            "count": counts.get(name),
            "id": f"tab-{name}",
        }
        for name, label in _TABS.items()
        if shown.get(name, True) or urls[name] == current
    ]
