"""What every open page of a run asks each second. As text, because building a query costs more than running it."""

from typing import NamedTuple
from uuid import UUID

from runs.models import PhaseTally, Run
from teams.models import User
from teams.prepared import run_prepared
from teams.rows import columns_of, names_of, stored

_NAMES = (
    *("id", "kind", "status", "created_at", "concluded_at", "plan", "task_target", "parent_id", "final_step"),
    *("events_accepted", "events_rejected", "last_seq", "not_finite", "log_size"),
)
_RUN = f"""
    SELECT password, {", ".join(f"run.{name}" for name in _NAMES).replace("plan", "plan::json")}
    FROM runs_run AS run, teams_user AS viewer
    WHERE run.id = %s AND deleted_at IS NULL AND viewer.id = %s AND is_active
        AND EXISTS (SELECT FROM teams_membership WHERE user_id = viewer.id AND team_id = run.team_id)
"""
_TALLIES = f"SELECT {columns_of(PhaseTally)} FROM runs_phasetally WHERE run_id = %s"


class Glimpse(NamedTuple):
    # With only the columns that say how far it has come.
    run: Run
    # What the user's sessions hold, unless the password has changed since they began.
    session_hash: str


def glimpse_run(user_id: str, run_id: UUID) -> Glimpse | None:
    """A run of any of the user's teams."""
    for password, *values in run_prepared(_RUN, [run_id, user_id]):
        return Glimpse(stored(Run, _NAMES, values), stored(User, ["password"], [password]).get_session_auth_hash())
    return None


def glimpse_tallies(run: Run) -> list[PhaseTally]:
    return [stored(PhaseTally, names_of(PhaseTally), row) for row in run_prepared(_TALLIES, [run.id])]
