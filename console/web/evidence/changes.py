from typing import Any

from console.web.access import MemberRequest
from console.web.runs.address import Chip, changed, whole_number
from runs.evidence.changes import Kind
from runs.queries.asked import exchanges_of
from runs.queries.changes import Changes, KeptChanges

PAGE_ROWS = 10


def changes_context(
    request: MemberRequest, changes: Changes | KeptChanges | None, labels: dict[Kind, str]
) -> dict[str, Any] | None:
    """For evidence/parts/changes.html."""
    if changes is None:
        return None
    counts, start = changes.counts(), whole_number(request, "from") or 0
    asked = request.GET.get("tasks") or ("fixed" if counts["fixed"] or not counts["regressed"] else "regressed")
    kind: Kind = "regressed" if asked == "regressed" else "fixed"
    rows = changes.page(kind, start, PAGE_ROWS)
    before = exchanges_of(changes.before.run, [row.before.seq for row in rows])
    after = exchanges_of(changes.after.run, [row.after.seq for row in rows])

    def link(to: Kind, first: int) -> str:
        return changed(request, **{"tasks": to, "from": first or None}) + "#changes"

    return {
        "before": changes.before.run,
        "after": changes.after.run,
        "kind": kind,
        "tabs": [Chip(label, link(each, 0), counts[each], each == kind) for each, label in labels.items()],
        "rows": [(row, before.get(row.before.seq), after.get(row.after.seq)) for row in rows],
        "previous_url": link(kind, max(start - PAGE_ROWS, 0)) if start else None,
        "next_url": link(kind, start + PAGE_ROWS) if start + PAGE_ROWS < counts[kind] else None,
    }
