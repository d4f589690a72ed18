"""Moves a sweep on as its runs end. Each step locks the sweep's row, and is idempotent."""

from typing import Any
from uuid import UUID

from django.db import transaction
from django.db.models.functions import Now

from recipes.compile import BASELINE_PATH
from recipes.models import Sweep
from recipes.queries.sweeps import Standings, SweepRun, standings_of
from runs.actions.launch import wake_workers
from runs.actions.status import end_in_queue, stop_run
from runs.models import Run
from runs.protocol.spec import StoredFile
from runs.protocol.vocabulary import Status
from teams.access import require_role
from teams.actions.audit import record
from teams.models import Membership, Role

STOPPED = "The sweep was stopped before a winner was chosen."


@transaction.atomic
def stop_sweep(member: Membership, sweep: Sweep) -> None:
    """Stops all its runs. Asking again, or too late, changes nothing."""
    require_role(member, Role.MEMBER)
    sweep.refresh_from_db(from_queryset=Sweep.objects.select_for_update(no_key=True))
    if _stop_all(standings_of(sweep)):
        record(member, "sweep.stop", sweep.id, name=sweep.name)
    _decide(sweep, STOPPED)
    sweep.refresh_from_db()


@transaction.atomic
def advance_sweep(sweep_id: UUID) -> None:
    sweep = Sweep.objects.select_for_update(no_key=True).filter(pk=sweep_id, decided_at=None).first()
    if sweep is None:
        return
    standings = standings_of(sweep)
    baseline, winner = standings.baseline, standings.winner.run
    if winner.is_finished:
        # Without the run that was to score the winner, the arms would spend money for nothing.
        _stop_all(standings)
        _decide(sweep, STOPPED if winner.status == Status.STOPPED else str(winner.reason))
    elif baseline.absence:
        _give_up(standings, f"The sweep's baseline has no score, so no arm was started. {baseline.absence}")
    elif all(arm.is_settled for arm in standings.arms):
        _choose(standings)
    elif baseline.is_settled:
        shared = [output.as_stored_file() for output in baseline.run.outputs.filter(path=BASELINE_PATH)]
        for arm in (arm for arm in standings.arms if arm.run.held_for):
            _release(arm.run, shared, arm.run.specification.job)


def _choose(standings: Standings) -> None:
    # Of equals, `max` takes the first.
    best = max(standings.arms, key=lambda arm: arm.sort_key)
    if best.validation is None:
        _give_up(standings, "No arm has a score on the validation tasks, so there is no winner.")
        return
    winner, overrides = standings.winner, best.job.settings.overrides
    job = winner.job.with_settings(overrides=overrides).model_dump(mode="json")
    handed_on = [output.as_stored_file() for output in best.run.outputs.exclude(path=BASELINE_PATH)]
    if _release(winner.run, handed_on, job, parent=best.run, config=winner.run.config | overrides):
        _decide(standings.sweep, _reason(standings, best), best.run)


def _reason(standings: Standings, best: SweepRun) -> str:
    scored = [arm for arm in standings.arms if arm.validation]
    level = [arm for arm in scored if arm.sort_key[0] == best.sort_key[0]]
    if len(scored) == 1:
        return "It is the only arm with a score on the validation tasks."
    if len(level) == 1:
        return f"Of the {len(scored)} arms with a score, it passed the most validation tasks."
    tie = f"{len(level)} arms passed equally many validation tasks."
    if sum(arm.sort_key == best.sort_key for arm in level) == 1:
        return f"{tie} Of those, it has the highest mean reward."
    return f"{tie} The mean reward did not settle it, so the one that was listed first was taken."


def _release(run: Run, handed_on: list[StoredFile], job: dict[str, Any], **columns: Any) -> bool:
    """False if the run has been stopped meanwhile."""
    spec = run.specification.model_copy(update={"resume": handed_on, "job": job}).model_dump(mode="json")
    released = Run.objects.filter(pk=run.pk, status=Status.QUEUED).update(spec=spec, held_for=None, **columns)
    if released:
        wake_workers()
    return bool(released)


def _give_up(standings: Standings, reason: str) -> None:
    for run in standings.runs:
        end_in_queue(run.id, Status.FAILED, reason)
    _decide(standings.sweep, reason)


def _stop_all(standings: Standings) -> int:
    return sum(stop_run(run) for run in standings.runs)


def _decide(sweep: Sweep, decision: str, chosen: Run | None = None) -> None:
    Sweep.objects.filter(pk=sweep.pk, decided_at=None).update(decided_at=Now(), decision=decision, chosen=chosen)
