from django.http import HttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_http_methods

from console.web.access import MemberRequest, member_required
from console.web.plans.launch_form import Body
from console.web.plans.launching import form_key, launch_from
from console.web.plans.starts import run_named, start_of
from console.web.results.evaluate_form import EvaluateForm
from recipes.queries.checkpoints import stated_base
from teams.models import Role


@member_required(Role.MEMBER)
@require_http_methods(["GET", "POST"])
def evaluate(request: MemberRequest) -> HttpResponse:
    if request.method == "POST":
        form = EvaluateForm(request.member, request.POST, request.FILES)
        answer = launch_from(request, form)
    else:
        form, answer = EvaluateForm(request.member, initial=_start(request)), 200
    if not isinstance(answer, int):
        return answer
    return render(request, "results/evaluate.html", {"form": form, "form_key": form_key(request)}, status=answer)


def _start(request: MemberRequest) -> Body:
    start: Body = {"spending_limit": request.member.team.default_spending_limit}
    if run_id := request.GET.get("run"):
        run, path = run_named(request, run_id), request.GET.get("path", "")
        return start | {"candidate": {"run": str(run.id), "path": path}, "base": stated_base(run, path)}
    cloned = start_of(request) if "clone" in request.GET else {}
    return start | cloned | cloned.get("settings", {})
