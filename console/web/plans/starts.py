"""What a launch form starts from: an earlier run, a draft or a catalog entry, each as a launch body."""

from uuid import UUID

from django.http import Http404

from console.web.access import MemberRequest
from console.web.plans.launch_form import Body
from environments.catalog import find_entry
from recipes.queries.drafts import get_draft, launch_body
from runs.models import Run
from runs.protocol.vocabulary import RunKind
from runs.queries.access import get_run
from teams.refusals import Conflict


def start_of(request: MemberRequest, *, own_command: bool = False) -> Body:
    if run_id := request.GET.get("clone"):
        run = run_named(request, run_id)
        if run.kind == RunKind.IMPORTED:
            raise Conflict("An imported run cannot be cloned. `heldout reproduce` launches its recipe from the bundle.")
        # Code that ran in a sandbox stays in one when an owner, whose default is a plain process, clones it.
        return run.request | ({"runtime": run.specification.runtime} if run.kind == RunKind.CUSTOM else {})
    if draft_id := request.GET.get("draft"):
        return launch_body(get_draft(request.member, _uuid(draft_id)), own_command=own_command)
    if entry_id := request.GET.get("environment"):
        entry = find_entry(entry_id)
        if entry is None:
            raise Http404
        return {"environment": entry.id, "mode": entry.default_mode}
    return {"mode": "evaluate"} if request.GET.get("mode") == "evaluate" else {}


def run_named(request: MemberRequest, run_id: str) -> Run:
    return get_run(request.member, _uuid(run_id))


def _uuid(text: str) -> UUID:
    try:
        return UUID(text)
    except ValueError:
        raise Http404 from None
