from dataclasses import dataclass
from typing import Any

from django.http import HttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_GET

from console.filters.audit import VERBS, AuditFilter
from console.templatetags.figures import money, words
from console.web.access import MemberRequest, member_required
from console.web.runs.address import filtered, paged, toggled
from runs.models import Run
from teams.models import AuditEntry
from teams.queries import audit_log, count_by_subject


@dataclass(frozen=True)
class Line:
    entry: AuditEntry
    of_deleted_run: bool

    @property
    def verb(self) -> str:
        return VERBS.get(self.entry.action, self.entry.action)

    @property
    def is_of_run(self) -> bool:
        return self.entry.action.startswith(("run.", "report."))

    @property
    def is_of_actor(self) -> bool:
        return self.entry.action.startswith("account.")

    @property
    def details(self) -> list[tuple[str, Any]]:
        detail = {key: value for key, value in self.entry.detail.items() if key != "name"}
        # jsonb puts short keys first, and "to" is shorter than "from".
        keys = sorted(detail, key=lambda key: key != "from")
        return [(key.replace("_", " "), self._written(key, detail[key])) for key in keys]

    def _written(self, key: str, value: Any) -> Any:
        return money(value, "none") if key == "spending_limit" or self.entry.action.startswith("budget.") else value


@require_GET
@member_required()
def audit(request: MemberRequest) -> HttpResponse:
    entries = audit_log(request.member)
    page = paged(request, filtered(AuditFilter(request.GET, entries)), unique=True)
    counts = count_by_subject(AuditFilter({**request.GET.dict(), "action": ""}, entries).qs)
    if chosen := request.GET.get("action"):
        counts.setdefault(chosen, 0)
    chips = [toggled(request, "action", name, words(name), count or None) for name, count in counts.items()]
    gone = Run.with_deleted.filter(team=request.member.team, deleted_at__isnull=False)
    deleted = set(map(str, gone.values_list("id", flat=True)))
    lines = [Line(entry, entry.target in deleted) for entry in page["rows"]]
    return render(request, "teams/audit.html", page | {"lines": lines, "chips": chips})
