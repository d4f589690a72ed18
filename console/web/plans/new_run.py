from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse
from django.views.decorators.http import require_http_methods, require_POST

from console.web.access import MemberRequest, member_required
from console.web.plans.command_form import CommandForm
from console.web.plans.launch_form import LaunchForm
from console.web.plans.launching import form_key, launch_from, outlook_of_form
from console.web.plans.reported_form import ExternalForm
from console.web.plans.starts import start_of
from recipes.queries.recipes import recipe_of
from teams.models import Role
from teams.refusals import Conflict


@member_required(Role.MEMBER)
@require_http_methods(["GET", "POST"])
def new_run(request: MemberRequest) -> HttpResponse:
    if request.method == "POST":
        form = _posted_form(request, request.FILES)
        answer = launch_from(request, form)
        return _page(request, form, answer) if isinstance(answer, int) else answer
    start = start_of(request, own_command=True)
    if "recipe" in start:
        return _to_recipe(request, start["recipe"])
    if "candidate" in start:
        return redirect(f"{reverse('evaluate')}?{request.GET.urlencode()}")
    if "external" in start or request.GET.get("kind") == "external":
        return _page(request, ExternalForm(request.member, initial=start))
    return _page(request, CommandForm(request.member, start=start))


@member_required(Role.MEMBER)
@require_POST
def new_run_preview(request: MemberRequest) -> HttpResponse:
    return render(request, "plans/preview.html", outlook_of_form(request, _posted_form(request, None)))


def _posted_form(request: MemberRequest, files: object) -> LaunchForm:
    if request.POST.get("kind") == "external":
        return ExternalForm(request.member, request.POST)
    return CommandForm(request.member, request.POST, files)


def _page(request: MemberRequest, form: LaunchForm, status: int = 200) -> HttpResponse:
    context = {"form": form, "form_key": form_key(request), "external": isinstance(form, ExternalForm)}
    if form.is_bound:
        context |= outlook_of_form(request, form)
    else:
        context["preview_at_once"] = context["external"] or "command" in form.initial
    return render(request, "plans/new_run.html", context, status=status)


def _to_recipe(request: MemberRequest, recipe_id: str) -> HttpResponse:
    if recipe_of(request.member.team, recipe_id) is None:
        raise Conflict(f"This console no longer has the recipe {recipe_id}, so the run cannot be cloned.")
    return redirect(f"{reverse('recipe', args=[recipe_id])}?{request.GET.urlencode()}")
