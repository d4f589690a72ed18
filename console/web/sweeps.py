"""The list of sweeps, and a sweep's standings."""

from uuid import UUID

from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_GET, require_POST

from console.web.access import MemberRequest, member_required, render_live
from console.web.charts import Chart, Series
from console.web.query_string import paged
from console.web.runs.layout import can_change
from recipes.actions.conclude import checked
from recipes.actions.sweeps import stop_sweep
from recipes.definition import LABELS
from recipes.queries.sweeps import SweepRun, get_sweep, standings_of, sweeps_of
from runs.protocol.vocabulary import Phase
from runs.queries.access import ancestors
from runs.queries.metrics import step_buckets
from teams.models import Role

# Green is kept for a verdict. The arms beyond these are drawn in grey.
TONES = ("accent", "training", "warn", "info", "bad")


@require_GET
@member_required()
def sweeps(request: MemberRequest) -> HttpResponse:
    page = paged(request, sweeps_of(request.member), size=20)
    return render(request, "sweeps/list.html", page | {"rows": [standings_of(each) for each in page["rows"]]})


@require_GET
@member_required()
def sweep(request: MemberRequest, sweep_id: UUID) -> HttpResponse:
    standings = standings_of(get_sweep(request.member, sweep_id))
    tones = [*TONES, *["baseline"] * len(standings.arms)]
    arms = list(zip(standings.arms, tones, strict=False))
    lines = (Series(f"Arm {number}", tone, _rewards(arm)) for number, (arm, tone) in enumerate(arms, 1))
    series = [line for line in lines if line.points]
    note = "On training tasks. The winner is chosen on the validation tasks, not by this chart."
    context = {
        "standings": standings,
        "sweep": standings.sweep,
        "winner": checked(standings.winner.run),
        "columns": [LABELS[name] for name in standings.varied],
        "arms": [(arm, tone, [arm.job.settings.overrides[name] for name in standings.varied]) for arm, tone in arms],
        "chart": Chart("Mean reward by step", series, note=note) if series else None,
        "is_live": any(map(can_change, standings.runs)),
    }
    return render_live(request, "sweeps/sweep.html", context)


@require_POST
@member_required(Role.MEMBER)
def stop(request: MemberRequest, sweep_id: UUID) -> HttpResponse:
    stop_sweep(request.member, get_sweep(request.member, sweep_id))
    return redirect("sweep", sweep_id)


def _rewards(arm: SweepRun) -> list[tuple[int, float]]:
    buckets = [bucket for run in (*ancestors(arm.run), arm.run) for bucket in step_buckets(run)]
    training = (bucket for bucket in buckets if bucket.phase == Phase.TRAINING)
    return sorted({each.step: each.mean_reward for each in training if each.mean_reward is not None}.items())
