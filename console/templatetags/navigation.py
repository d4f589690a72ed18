from typing import Any

from django import template
from django.urls import reverse

from teams.queries import memberships_of

register = template.Library()

_GROUPS = (
    (("home", "Home", "house"), ("runs", "Runs", "activity"), ("sweeps", "Sweeps", "git-fork")),
    (
        ("recipes", "Recipes", "flask-conical"),
        ("task-sets", "Own tasks", "table-2"),
        ("catalog", "Catalog", "library"),
        ("drafts", "Drafts", "file-pen"),
    ),
    (("workers", "Workers", "server"), ("spending", "Spending", "wallet"), ("team", "Team", "users")),
    (("api:docs", "API docs", "braces"),),
)


@register.inclusion_tag("components/navigation.html", takes_context=True)
def navigation(context: dict[str, Any]) -> dict[str, Any]:
    """The current section is the one whose address the page's address starts with."""
    groups = [
        [{"name": name, "url": reverse(name), "label": label, "icon": icon} for name, label, icon in group]
        for group in _GROUPS
    ]
    path = context["request"].path
    within = [link["url"] for group in groups for link in group if link["name"] != "home"]
    return {"groups": groups, "current": next((url for url in within if path.startswith(url)), path)}


@register.inclusion_tag("components/account_menu.html", takes_context=True)
def account_menu(context: dict[str, Any]) -> dict[str, Any]:
    request = context["request"]
    member = getattr(request, "member", None)
    memberships = request.memberships if member else memberships_of(request.user)
    others = sorted((other for other in memberships if other != member), key=lambda other: other.team.name.casefold())
    return {"user": request.user, "member": member, "others": others}
