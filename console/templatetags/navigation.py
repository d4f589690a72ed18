from functools import cache, lru_cache
from typing import Any

from django import template
from django.template.loader import render_to_string
from django.urls import reverse

from teams.queries import active_memberships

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


@cache
def _links() -> list[list[dict[str, str]]]:
    return [
        [{"name": name, "url": reverse(name), "label": label, "icon": icon} for name, label, icon in group]
        for group in _GROUPS
    ]


def navigation(context: dict[str, Any]) -> dict[str, Any]:
    """The current section is the one whose address the page's address starts with."""
    groups, path = _links(), context["request"].path
    within = [link["url"] for group in groups for link in group if link["name"] != "home"]
    return {"groups": groups, "current": next((url for url in within if path.startswith(url)), path)}


@register.simple_tag(name="navigation", takes_context=True)
def draw_navigation(context: dict[str, Any]) -> str:
    return _drawn(navigation(context)["current"])


@lru_cache(64)
def _drawn(current: str) -> str:
    """It is the same for everyone who is in that section."""
    return render_to_string("components/navigation.html", {"groups": _links(), "current": current})


@register.inclusion_tag("components/account_menu.html", takes_context=True)
def account_menu(context: dict[str, Any]) -> dict[str, Any]:
    request = context["request"]
    member = getattr(request, "member", None)
    memberships = request.memberships if member else active_memberships(request.user.id)
    return {"user": request.user, "member": member, "others": [other for other in memberships if other != member]}
