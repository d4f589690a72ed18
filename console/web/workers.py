"""Workers and clusters, and the harnesses that are installed on them."""

from collections import defaultdict
from uuid import UUID

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_GET, require_POST

from console.web.access import MemberRequest, member_required, render_live
from recipes.queries.availability import known_harnesses
from runs.actions.workers import set_draining
from runs.models import Worker
from runs.protocol.vocabulary import Status
from runs.queries.workers import clusters_with_use, waiting_for, workers_with_load
from teams.models import Role

SHOWN_QUEUED = 10


@require_GET
@member_required()
def workers(request: MemberRequest) -> HttpResponse:
    """Workers serve every team, but only this team's runs are named."""
    team = request.member.team
    started = team.runs.filter(released_at=None, worker__isnull=False).exclude(status=Status.QUEUED)
    held = defaultdict(list)
    for run in started.only("name", "status", "worker", "team").order_by("created_at"):
        held[run.worker_id].append(run)
    clusters = list(clusters_with_use())
    queued = team.runs.filter(status=Status.QUEUED).select_related("waits_for").order_by("created_at")
    context = {
        "workers": [(worker, held[worker.id]) for worker in workers_with_load().filter(cluster__isnull=True)],
        "clusters": [(cluster, held[cluster.id]) for cluster in clusters],
        "queue": [(run, waiting_for(run)) for run in queued[:SHOWN_QUEUED]],
        "queued": queued.count(),
        "is_operator": team.is_operator and request.member.is_owner,
        "is_live": any(not run.is_finished for runs in held.values() for run in runs)
        or any(getattr(each, "running_runs", 0) or getattr(each, "waiting_runs", 0) for each in clusters),
    }
    return render_live(request, "workers/list.html", context)


@require_POST
@member_required(Role.OWNER)
def drain(request: MemberRequest, worker_id: UUID) -> HttpResponse:
    worker = get_object_or_404(Worker, pk=worker_id)
    set_draining(request.member, worker, request.POST.get("draining") != "false")
    effect = "finishes its runs and takes no more" if worker.draining else "takes runs again"
    messages.success(request, f"{worker.name} {effect}.")
    return redirect("workers")


@require_GET
@member_required()
def harnesses(request: MemberRequest) -> HttpResponse:
    return render(request, "workers/harnesses.html", {"harnesses": known_harnesses()})
