"""What every open page of a run asks each second. As text, because building a query costs more than running it."""

from typing import NamedTuple
from uuid import UUID

from runs.models import PhaseTally, Run
from teams.models import User

_RUN = """
    SELECT run.id, status, run.created_at, concluded_at, plan, task_target, parent_id, final_step,
        events_accepted, events_rejected, last_seq, not_finite, log_size, password
    FROM runs_run AS run, teams_user AS viewer
    WHERE run.id = %s AND viewer.id = %s AND is_active
        AND EXISTS (SELECT FROM teams_membership WHERE user_id = viewer.id AND team_id = run.team_id)
"""


class Glimpse(NamedTuple):
    # With only the columns that say how far it has come.
    run: Run
    # What the user's sessions hold, unless the password has changed since they began.
    session_hash: str


def glimpse_run(user_id: str, run_id: UUID) -> Glimpse | None:
    """A run of any of the user's teams."""
    for run in Run.objects.raw(_RUN, [run_id, user_id]):
        return Glimpse(run, User(password=vars(run).pop("password")).get_session_auth_hash())
    return None


def glimpse_tallies(run: Run) -> list[PhaseTally]:
    return list(PhaseTally.objects.raw("SELECT * FROM runs_phasetally WHERE run_id = %s", [run.id]))
