"""The components that pages are built from."""

from collections.abc import Iterable
from decimal import Decimal
from functools import cache, lru_cache
from typing import Any, NamedTuple
from urllib.parse import quote

from django import template
from django.forms import BoundField, Form
from django.template.loader import render_to_string
from django.urls import reverse
from django.utils.html import format_html, format_html_join
from lucide.templatetags.lucide import lucide

from console.templatetags.figures import known, number, words
from console.web.charts import Chart
from runs.models.attempt import Tally
from runs.protocol.conversation import with_short_marks, without_marks
from runs.protocol.media import Part
from runs.queries.spending import Spending
from teams.queries import memberships_of

register = template.Library()
Context = dict[str, Any]
_NOTICE_ICONS = {"good": "circle-check", "warn": "triangle-alert", "bad": "circle-alert"}
_SMALL_MEDIA = 4
_NAVIGATION = (
    (
        ("home", "Home", "house"),
        ("runs", "Runs", "activity"),
        ("charts", "Charts", "chart-line"),
        ("sweeps", "Sweeps", "git-fork"),
    ),
    (
        ("recipes", "Recipes", "flask-conical"),
        ("task-sets", "Own tasks", "table-2"),
        ("catalog", "Catalog", "library"),
        ("drafts", "Drafts", "file-pen"),
    ),
    (("workers", "Workers", "server"), ("spending", "Spending", "wallet"), ("team", "Team", "users")),
    (("api:docs", "API docs", "braces"),),
)
# The tone and icon of each status, outcome, verdict and trust level.
_STATE_BADGES = {
    # A run's status.
    "queued": ("neutral", "circle-dashed"),
    "running": ("info", "circle-play"),
    "stopping": ("warn", "circle-pause"),
    "succeeded": ("neutral", "circle-check"),
    "failed": ("bad", "circle-x"),
    "stopped": ("neutral", "circle-stop"),
    "lost": ("warn", "unplug"),
    # An attempt's outcome.
    "passed": ("good", "check"),
    "scored": ("info", "hash"),
    "error": ("warn", "triangle-alert"),
    "in_progress": ("neutral", "circle-dashed"),
    # A check that did not pass, and does not block.
    "warning": ("warn", "triangle-alert"),
    # A verdict. Green is kept for this, since finishing is not improving.
    "improved": ("good", "trending-up"),
    "regressed": ("bad", "trending-down"),
    "inconclusive": ("neutral", "equal-approximately"),
    # Trust.
    "verified": ("accent", "shield-check"),
    "self_reported": ("neutral", "message-square"),
    "imported": ("neutral", "import"),
}


@register.simple_tag
@cache
def icon(name: str, size: int = 16) -> str:
    """Any icon of the Lucide set. It is decoration: the words beside it carry the meaning."""
    return lucide(name, size=size, aria_hidden="true", **{"class": "icon"})


@register.simple_tag
def badge(label: str, tone: str = "neutral", icon_name: str = "") -> str:
    return format_html('<span class="badge {}">{}{}</span>', tone, icon_name and icon(icon_name, 13), label)


@register.filter
@lru_cache
def state(name: str) -> str:
    return badge(words(name), *_STATE_BADGES.get(name, ("neutral", "")))


@register.filter
@lru_cache
def tag_link(tag: str) -> str:
    return format_html('<a class="tag" href="{}?tag={}">{}</a>', reverse("runs"), quote(tag, safe=""), tag)


@register.simple_tag
def progress(value: float, total: float, label: str, tone: str = "accent") -> str:
    return format_html(
        '<progress class="{}" value="{}" max="{}" aria-label="{}"></progress>', tone, value, total, label
    )


@register.simple_tag
def polling(url: str, element_id: str = "live", trigger: str = "every 2s") -> str:
    """The htmx attributes that poll `url` and refresh the element with this id."""
    markup = 'data-live hx-get="{}" hx-trigger="{}" hx-select="#{}" hx-swap="morph" hx-sync="this:drop"'
    return format_html(markup + ' hx-disinherit="*"', url, trigger, element_id)


@register.simple_tag
def tab(label: str, url: str, current: object = False, count: int | None = None, element_id: str = "") -> str:
    named = element_id and format_html(' id="{}"', element_id)
    counted = format_html(' <span class="count">{}</span>', number(count)) if count else ""
    state = "page" if current else "false"
    return format_html('<a href="{}" aria-current="{}"{}>{}{}</a>', url, state, named, label, counted)


@register.simple_block_tag
def stat(content: str, label: str, value: object) -> str:
    markup = '<div class="stat"><dt>{}</dt><dd class="value">{}</dd><dd class="detail">{}</dd></div>'
    return format_html(markup, label, known(value), content)


@register.simple_block_tag
def table(content: str, label: str) -> str:
    # Focusable, so that a keyboard can scroll a table that is wider than the screen.
    markup = '<div class="table" role="group" aria-label="{}" tabindex="0"><table>{}</table></div>'
    return format_html(markup, label, content)


@register.simple_block_tag
def notice(content: str, tone: str = "info", title: str = "", role: str = "note") -> str:
    heading = title and format_html("<strong>{}</strong>", title)
    markup = '<div class="notice {}" role="{}">{}<div>{}{}</div></div>'
    return format_html(markup, tone, role, icon(_NOTICE_ICONS.get(tone, "info")), heading, content)


@register.simple_block_tag
def empty_state(content: str, title: str, icon_name: str = "inbox") -> str:
    return format_html('<div class="empty">{}<h2>{}</h2>{}</div>', icon(icon_name, 20), title, content)


@register.simple_block_tag
def dialog(content: str, name: str, title: str) -> str:
    markup = (
        '<dialog id="{0}" aria-labelledby="{0}-title" closedby="any"><div class="stack">'
        '<div class="row spread"><h2 id="{0}-title">{1}</h2>'
        '<button type="button" class="button quiet small square" data-close aria-label="Close">{2}</button></div>'
        "{3}</div></dialog>"
    )
    return format_html(markup, name, title, icon("x"), content)


@register.simple_block_tag
def page_header(content: str, title: str, lead: str = "", parent: str = "", parent_url: str = "") -> str:
    context = {"content": content, "title": title, "lead": lead, "parent": parent, "parent_url": parent_url}
    return render_to_string("components/page_header.html", context)


@register.inclusion_tag("components/chip.html")
def chip(label: str, url: str, count: int | None = None, active: object = False) -> Context:
    return {"label": label, "url": url, "count": count, "active": active}


@register.inclusion_tag("components/field.html")
def field(bound: BoundField, optional: bool = False) -> Context:
    return {"field": bound, "optional": optional}


@register.inclusion_tag("components/form_errors.html")
def form_errors(form: Form) -> Context:
    return {"form": form}


@register.inclusion_tag("components/search.html", takes_context=True)
def search(context: Context, label: str) -> Context:
    return {"request": context["request"], "label": label}


@register.inclusion_tag("components/pager.html")
def pager(previous_url: str | None, next_url: str | None, previous_label: str = "Previous", **ends: str) -> Context:
    """`ends` may give a `first_url` and a `last_url`."""
    return {"previous_url": previous_url, "next_url": next_url, "previous_label": previous_label, **ends}


@register.inclusion_tag("components/code.html")
def code(text: str, label: str = "to the clipboard") -> Context:
    return {"text": text, "label": label}


@register.inclusion_tag("components/media.html")
def media(parts: list[Part] | None, small: bool = False, previews: dict[str, str] | None = None) -> Context:
    """`previews` stand in for files that are not stored yet."""
    shown = (parts or [])[: _SMALL_MEDIA if small else None]
    files = [
        (part["type"], previews.get(part["sha256"]) if previews else reverse("media", args=[part["sha256"]]))
        for part in shown
    ]
    return {"files": files, "small": small, "more": len(parts or []) - len(shown)}


@register.filter
def beside(text: str, parts: list[Part] | None) -> str:
    """A task's text, with no marks for the images and audio that are shown with it."""
    return without_marks(text) if parts else with_short_marks(text)


register.filter(with_short_marks)


@register.inclusion_tag("components/chart.html")
def chart(chart: Chart, tall: bool = False) -> Context:
    return {"chart": chart, "tall": tall}


class Segment(NamedTuple):
    name: str
    tone: str
    size: int


@register.filter
def outcomes(tally: Tally) -> list[Segment]:
    """The outcomes that have occurred at least once."""
    parts = (
        Segment("passed", "fill-good", tally.passed),
        Segment("failed", "fill-bad", tally.failed),
        Segment("scored", "info", tally.scored),
        Segment("error", "fill-warn", tally.errors),
        Segment("in_progress", "faint", tally.in_progress),
    )
    return [part for part in parts if part.size]


@register.simple_tag
def outcome_bar(tally: Tally, planned: int | None) -> str:
    """Filled as far as the phase has come."""
    return _bar([(part.tone, part.size) for part in outcomes(tally)], planned or 0)


@register.simple_tag
def budget_bar(spending: Spending) -> str:
    return _bar([("accent", spending.spent), ("faint", spending.reserved)], spending.cap or 0)


def _bar(parts: Iterable[tuple[str, int | Decimal]], whole: int | Decimal) -> str:
    """SVG, because the content security policy allows no widths in a style attribute."""
    rectangles, end = [], 0.0
    for tone, size in parts:
        rectangles.append((tone, end, float(size)))
        end += float(size)
    # Decoration: the figures beside a bar say the same.
    markup = '<svg class="bar" viewBox="0 0 {} 1" preserveAspectRatio="none" aria-hidden="true">{}</svg>'
    drawn = format_html_join("", '<rect class="{}" x="{}" width="{}" height="1"/>', rectangles)
    return format_html(markup, max(end, float(whole)) or 1, drawn)


@register.inclusion_tag("components/navigation.html", takes_context=True)
def navigation(context: Context) -> Context:
    """The current section is the one whose address the page's address starts with. Packages are the catalog's."""
    groups = [
        [{"name": name, "url": reverse(name), "label": label, "icon": icon} for name, label, icon in group]
        for group in _NAVIGATION
    ]
    path = context["request"].path
    if path.startswith(reverse("packages")):
        path = reverse("catalog")
    within = [link["url"] for group in groups for link in group if link["name"] != "home"]
    return {"groups": groups, "current": next((url for url in within if path.startswith(url)), path)}


@register.inclusion_tag("components/account_menu.html", takes_context=True)
def account_menu(context: Context) -> Context:
    request = context["request"]
    member = getattr(request, "member", None)
    memberships = request.memberships if member else memberships_of(request.user)
    others = sorted((other for other in memberships if other != member), key=lambda other: other.team.name.casefold())
    return {"user": request.user, "member": member, "others": others}
