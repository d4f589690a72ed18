from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_GET, require_http_methods, require_POST

from console.web.access import MemberRequest, member_required
from console.web.plans.launching import form_key, launch_from, outlook_of_form
from console.web.plans.recipe_form import RecipeForm
from console.web.plans.starts import start_of
from recipes.actions.qualify import qualify
from recipes.plans.estimate import default_estimate
from recipes.queries.availability import availability_of
from recipes.queries.catalog import entry_of
from recipes.queries.recipes import get_recipe, recipes_of, task_set_of, versions_of
from teams.access import require_role
from teams.models import Role

LISTED_VERSIONS = 20


@member_required()
@require_GET
def recipes(request: MemberRequest) -> HttpResponse:
    states = [(recipe, availability_of(recipe)) for recipe in recipes_of(request.member.team)]
    rows = [(recipe, state, default_estimate(recipe, state)) for recipe, state in states]
    context = {"rows": rows, "qualifying": any(state.qualifying for _, state in states)}
    return render(request, "plans/recipes.html", context)


@member_required()
@require_http_methods(["GET", "POST"])
def recipe(request: MemberRequest, recipe_id: str) -> HttpResponse:
    chosen = get_recipe(request.member, recipe_id)
    if request.method == "POST":
        require_role(request.member, Role.MEMBER)
        form = previewed = RecipeForm(request.member, chosen, request.POST)
        answer = launch_from(request, form)
    else:
        form = RecipeForm(request.member, chosen, start=start_of(request))
        previewed, answer = RecipeForm(request.member, chosen, {field.name: field.value() for field in form}), 200
    if not isinstance(answer, int):
        return answer
    context = {"recipe": chosen, "availability": availability_of(chosen), "entry": entry_of(chosen), "form": form}
    context["versions"] = versions_of(request.member.team, chosen.id)[:LISTED_VERSIONS] if chosen.team else []
    context["task_set"] = task_set_of(request.member.team, chosen)
    context |= {"form_key": form_key(request), **outlook_of_form(request, previewed)}
    return render(request, "plans/recipe.html", context, status=answer)


@member_required()
@require_POST
def recipe_preview(request: MemberRequest, recipe_id: str) -> HttpResponse:
    form = RecipeForm(request.member, get_recipe(request.member, recipe_id), request.POST)
    return render(request, "plans/preview.html", outlook_of_form(request, form))


@member_required(Role.MEMBER)
@require_POST
def recipe_qualify(request: MemberRequest, recipe_id: str) -> HttpResponse:
    return redirect("run", run_id=qualify(request.member, get_recipe(request.member, recipe_id)).id)
