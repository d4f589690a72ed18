from dataclasses import dataclass
from typing import Any

from django.http import HttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_GET

from console.filters.audit import AuditFilter
from console.templatetags.figures import money, words
from console.web.access import MemberRequest, member_required
from console.web.runs.address import filtered, paged, toggled
from teams.models import AuditEntry
from teams.queries import audit_log, count_by_subject

_VERBS = {
    "run.launch": "launched",
    "run.resume": "resumed",
    "run.stop": "stopped",
    "run.release": "released",
    "run.import": "imported",
    "run.prune": "pruned",
    "run.raise_limits": "raised the limits of",
    "sweep.stop": "stopped the sweep",
    "recipe.save": "saved the recipe",
    "recipe.delete": "deleted the recipe",
    "recipe.archive": "archived the recipe",
    "report.share": "shared the report of",
    "report.revoke": "revoked the link to the report of",
    "worker.drain": "drained the worker",
    "worker.undrain": "reopened the worker",
    "team.create": "created the team",
    "team.rename": "renamed the team",
    "budget.monthly": "changed the monthly budget of",
    "budget.default_limit": "changed the default spending limit of",
    "member.add": "added",
    "member.join": "joined as",
    "member.leave": "removed",
    "member.remove": "removed",
    "member.role": "changed the role of",
    "invitation.create": "created an invitation",
    "invitation.revoke": "revoked an invitation",
    "password.set": "set the password of",
    "token.create": "created the token",
    "token.revoke": "revoked the token",
    "secret.create": "set the secret",
    "secret.replace": "replaced the secret",
    "secret.delete": "deleted the secret",
    "webhook.create": "added the webhook",
    "webhook.delete": "deleted the webhook",
}


@dataclass(frozen=True)
class Line:
    entry: AuditEntry

    @property
    def verb(self) -> str:
        return _VERBS.get(self.entry.action, self.entry.action)

    @property
    def is_of_run(self) -> bool:
        return self.entry.action.startswith(("run.", "report."))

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
    lines = [Line(entry) for entry in page["rows"]]
    return render(request, "teams/audit.html", page | {"lines": lines, "chips": chips})
