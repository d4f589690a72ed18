from decimal import Decimal

from django.http import HttpResponse
from django.views.decorators.http import require_GET

from console.web.access import MemberRequest, member_required
from console.web.live import render_live
from console.web.runs.layout import can_change
from console.web.runs.rows import RunRow
from runs.protocol.vocabulary import EXECUTING, UNFINISHED
from runs.queries.access import runs_of
from runs.queries.attention import concerns_of, unfinished_runs
from runs.queries.spending import spending_of
from runs.queries.workers import workers_with_load

SHOWN_RUNS = 8


@require_GET
@member_required()
def home(request: MemberRequest) -> HttpResponse:
    runs = runs_of(request.member).defer("spec", "request").filter(archived_at=None)
    unfinished = unfinished_runs(request.member)
    executing = [run for run in unfinished if run.status in EXECUTING]
    recent = list(runs.exclude(status__in=UNFINISHED).order_by("-created_at")[:SHOWN_RUNS])
    workers = [worker for worker in workers_with_load() if getattr(worker, "online", False)]
    context = {
        "unfinished": [RunRow(run) for run in unfinished[:SHOWN_RUNS]],
        "more_unfinished": max(len(unfinished) - SHOWN_RUNS, 0),
        "executing": len(executing),
        "queued": len(unfinished) - len(executing),
        "hourly": sum((run.price_per_hour or 0 for run in executing), Decimal(0)),
        "unbilled": sum(run.cost is None for run in executing),
        "recent": [RunRow(run) for run in recent],
        "concerns": concerns_of(request.member, unfinished),
        "spending": spending_of(request.member.team),
        "workers": workers,
        "slots": sum(worker.slots for worker in workers),
        "busy_slots": sum(getattr(worker, "busy_slots", 0) for worker in workers),
        "is_live": any(map(can_change, unfinished + recent)),
    }
    return render_live(request, "runs/home.html", context)
