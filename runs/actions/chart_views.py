"""Saves and deletes a team's views of charts."""

from uuid import UUID

from django.db import transaction
from django.http import QueryDict

from runs.models.metric import ChartView
from runs.queries.access import bare_runs_of
from runs.queries.chart_views import ViewState, get_view, in_picked_order
from teams.access import require_role
from teams.models import Membership, Role
from teams.names import clean_name
from teams.refusals import Conflict, Refused

MAX_VIEWS = 200
# With the page's path, it must fit the request line that the web server takes.
MAX_QUERY = 4000


@transaction.atomic
def save_view(member: Membership, name: str, query: str, *, replace: bool = False) -> ChartView:
    """A view that is replaced keeps its link."""
    require_role(member, Role.MEMBER)
    name = clean_name(name)
    if len(query) > MAX_QUERY:
        raise Refused(f"A view's address is limited to {MAX_QUERY:,} characters.", "query")
    state = ViewState.read(QueryDict(query.removeprefix("?").encode(errors="replace")))
    if len(in_picked_order(bare_runs_of(member).only("id"), state.run)) < len(state.run):
        raise Refused("The view names a run that this team does not have.", "query")
    fields = {"query": state.query(), "saved_by": member.user}
    view, is_new = member.team.chart_views.update_or_create(name=name, defaults=fields)
    if not (is_new or replace):
        raise Conflict(f"There is a view called “{name}” already. Choose another name, or replace it.", "name")
    if is_new and member.team.chart_views.count() > MAX_VIEWS:
        raise Conflict(f"A team can have {MAX_VIEWS} saved views. Delete one first.")
    return view


def delete_view(member: Membership, view_id: UUID) -> None:
    view = get_view(member, view_id)
    require_role(member, Role.MEMBER)
    view.delete()
