from collections.abc import Callable

from django.db import transaction

from recipes.models import ManagedRun
from recipes.plans import Plan, plan_launch
from recipes.plans.resume import plan_resume
from recipes.requests import Limits, parse_launch
from runs.actions.launch import create_runs, lock_team
from runs.models import Run
from runs.protocol.digests import digest_of
from runs.queries.blockers import blockers
from teams.access import require_role
from teams.models import Membership, Role
from teams.refusals import Conflict, Refused, refuse_all
from teams.validation import validated

MAX_KEY_CHARACTERS = 255


def launch(member: Membership, body: object, idempotency_key: str | None = None) -> Run:
    """Start what a launch body asks for. With a key that was used before, return that launch's run."""
    require_role(member, Role.MEMBER)
    request = parse_launch(body)
    return once(member, idempotency_key, request.model_dump(mode="json"), lambda: plan_launch(member, request))


def resume(member: Membership, run: Run, body: object, idempotency_key: str | None = None) -> Run:
    """Start a new run, linked to `run`, with its outputs. The body may set new limits."""
    require_role(member, Role.MEMBER)
    limits = validated(Limits, body)
    asked = {"resume": str(run.id)} | limits.model_dump(mode="json", exclude_unset=True)
    return once(member, idempotency_key, asked, lambda: plan_resume(member, run, limits))


def carry_out(member: Membership, plan: Plan) -> Run:
    if plan.problems:
        # Bad fields come first: they are the caller's to mend whatever the state of workers and budgets.
        refuse_all(sorted([*plan.problems, *blockers(member, plan.runs)], key=lambda problem: problem.status))
    create_runs(member, plan.runs)
    if plan.sweep:
        plan.sweep.save(force_insert=True)
    ManagedRun.objects.bulk_create(plan.managed)
    return plan.runs[0]


@transaction.atomic
def once(member: Membership, key: str | None, asked: object, make_plan: Callable[[], Plan]) -> Run:
    if key and len(key) > MAX_KEY_CHARACTERS:
        raise Refused(f"An Idempotency-Key is limited to {MAX_KEY_CHARACTERS} characters.", "Idempotency-Key")
    team, digest = lock_team(member), digest_of(asked)
    if key and (earlier := team.runs.filter(idempotency_key=key).first()):
        if earlier.request_digest != digest:
            raise Conflict(f"This key launched run {earlier.id}, with a different body.", "Idempotency-Key")
        return earlier
    plan = make_plan()
    plan.runs[0].idempotency_key, plan.runs[0].request_digest = key or None, digest
    return carry_out(member, plan)
