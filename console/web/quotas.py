"""The quotas that the operator sets for teams."""

from uuid import UUID

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_GET, require_http_methods

from console.web.access import MemberRequest, member_required
from console.web.editing import EditForm, locked, status_of
from console.web.fields import CountField, MoneyField
from console.web.team_forms import submit
from runs.actions.quotas import set_quota
from runs.queries.quotas import quota_of, teams_with_quotas
from runs.queries.spending import standing_of
from teams.access import require_operator
from teams.models import Role


class QuotaForm(EditForm):
    monthly_spending = MoneyField(
        label="Spending in a month",
        required=False,
        help_text="US dollars. A launch whose limit does not fit is refused.",
    )
    gpus = CountField(
        label="GPUs at once", required=False, help_text="On all workers and clusters together. Further runs wait."
    )
    runs = CountField(label="Runs at once", required=False, help_text="Further runs wait.")


@require_GET
@member_required()
def quotas(request: MemberRequest) -> HttpResponse:
    member = request.member
    context = {
        "standings": [standing_of(team) for team in teams_with_quotas(member)],
        "is_operator": member.team.is_operator and member.is_owner,
    }
    return render(request, "workers/quotas.html", context)


@require_http_methods(["GET", "POST"])
@member_required(Role.OWNER)
def edit_quota(request: MemberRequest, team_id: UUID) -> HttpResponse:
    team = get_object_or_404(teams_with_quotas(request.member), pk=team_id)
    require_operator(request.member)
    with locked(request, team):
        quota = quota_of(team)
        form = QuotaForm(request, {name: getattr(quota, name) for name in QuotaForm.base_fields})
        submit(form, lambda **changes: set_quota(request.member, team, changes))
    if form.is_valid():
        messages.success(request, f"Saved the quota of {team.name}.")
        return redirect("quotas")
    return render(request, "workers/quota.html", {"form": form, "limited": team}, status=status_of(form))
