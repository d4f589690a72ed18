"""Filters for numbers, money, times and comparisons. A missing value is named, never shown as zero."""

import math
import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from itertools import pairwise
from typing import Any

from django import template
from django.utils import timezone
from django.utils.html import conditional_escape, escape, format_html, format_html_join
from django.utils.safestring import mark_safe

from runs.evidence import wording
from runs.evidence.comparison import Cause, Comparison, Trust
from runs.evidence.report import interval_plot
from runs.models import Run
from runs.models.attempt import Tally
from runs.protocol.text import json_number
from runs.queries.comparison import comparison_of, original_trust

register = template.Library()
MINUS = "−"
_UNITS = (("d", 86_400), ("h", 3600), ("m", 60), ("s", 1))


def _figure(write: Callable[[Any], str]) -> Callable[..., str]:
    """Register a filter whose optional argument is the word for a missing value."""

    def written(value: Any, absent: str = "unavailable") -> str:
        if value is None or value == "":
            return format_html('<span class="absent">{}</span>', absent)
        if isinstance(value, float) and not math.isfinite(value):
            return str(json_number(value))
        return write(value)

    return register.filter(write.__name__, written)


@_figure
def known(value: Any) -> str:
    return conditional_escape(value)


@register.filter
def marked(text: str, phrase: re.Pattern[str] | None) -> str:
    if not phrase:
        return text
    pieces = re.split(f"({phrase.pattern})", text)
    return format_html_join("", "{}<mark>{}</mark>", zip(pieces[::2], pieces[1::2], strict=False)) + escape(pieces[-1])


@register.filter
def pairs(mapping: dict[str, Any] | None) -> list[tuple[str, Any]]:
    """In a template, `.items` would find a key of that name first."""
    return sorted((mapping or {}).items())


@register.filter
def holds(text: str, phrase: re.Pattern[str] | None) -> bool:
    return bool(phrase and phrase.search(text))


@_figure
def money(value: Decimal | float | str) -> str:
    """Cents from a dollar up; below that, enough places that a real cost never reads as nothing."""
    amount = Decimal(str(value))
    places = 2 if abs(amount) >= 1 else 4 if abs(amount) >= Decimal("0.0001") else 6
    whole, fraction = f"{abs(amount):,.{places}f}".split(".")
    return f"{MINUS if amount < 0 else ''}${whole}.{fraction.rstrip('0'):0<2}"


@_figure
def number(value: float | Decimal) -> str:
    if isinstance(value, int) or 1000 <= abs(float(value)) < 1e15:
        return f"{round(value):,}".replace("-", MINUS)
    return f"{float(value) + 0.0:.4g}".replace("-", MINUS)


@_figure
def setting(value: bool | float | str) -> str:
    return str(value).lower() if isinstance(value, bool | str) else number(value)


@_figure
def percent(value: float) -> str:
    """Only a share that is exactly none or all is written as 0% or 100%."""
    if 0 < value < 0.0005:
        return "<0.1%"
    if 0.9995 <= value < 1:
        return ">99.9%"
    return f"{value:.1%}".replace("-", MINUS)


@_figure
def points(value: float) -> str:
    """A difference between two shares, in percentage points, with its sign."""
    return f"{value * 100:+.1f}".replace("-", MINUS) if value else "0.0"


@_figure
def duration(value: float | Decimal | timedelta) -> str:
    seconds = value.total_seconds() if isinstance(value, timedelta) else float(value)
    if 0 < seconds < 0.9995:
        return f"{seconds * 1000:.3g}ms"
    left = round(seconds)
    for (unit, size), (smaller, smaller_size) in pairwise(_UNITS):
        if left >= size:
            rest = left % size // smaller_size
            return f"{left // size:,}{unit} {rest}{smaller}" if rest else f"{left // size:,}{unit}"
    return f"{max(left, 0)}s"


@_figure
def milliseconds(value: float) -> str:
    return f"{value / 1000:.1f}s" if 1000 <= value < 10_000 else duration(value / 1000)


@_figure
def ago(moment: datetime) -> str:
    moment = moment.astimezone(UTC)
    seconds = (timezone.now() - moment).total_seconds()
    if abs(seconds) < 5:
        words = "just now"
    elif abs(seconds) < 7 * 86_400:
        span = duration(abs(seconds)).split()[0]
        words = f"{span} ago" if seconds > 0 else f"in {span}"
    else:
        words = f"{moment.day} {moment:%b} {moment.year}"
    exact = moment.isoformat(timespec="seconds")
    return format_html('<time datetime="{}" title="{} {} UTC">{}</time>', exact, exact[:10], exact[11:19], words)


@_figure
def rate(tally: Tally) -> str:
    """A pass rate, with its denominator and its errors."""
    if getattr(tally, "mixed", False):
        return percent(None)
    errors = f", {tally.errors:,} error{'s' * (tally.errors != 1)}" if tally.errors else ""
    counts = f"{tally.passed:,}/{tally.graded:,}" if tally.graded else "none graded"
    return format_html('{} <span class="muted">{}{}</span>', percent(tally.pass_rate), counts, errors)


@register.filter
def words(name: str) -> str:
    """`spending_limit` as "Spending limit"."""
    text = str(name).replace("self_", "self-").replace("_", " ")
    return text[:1].upper() + text[1:]


@register.filter
def with_code(sentence: str) -> str:
    """Sentences that the API also sends put commands in backticks."""
    return mark_safe(re.sub("`([^`]+)`", r"<code>\1</code>", escape(sentence)))


register.filter("original_trust", original_trust)
register.filter("score", wording.score_text)
register.filter("change", wording.change_text)
register.filter("p_value", wording.p_text)
register.filter("score_interval", wording.interval_text)
register.filter("transfer_note", wording.transfer_text)


@register.filter
def change_interval(interval: tuple[float, float] | None, measure: str | None) -> str:
    return wording.interval_text(interval, measure, of_change=True)


@register.filter
def cause(name: Cause) -> str:
    return wording.CAUSES[name]


@register.filter
def trust_note(trust: Trust | None) -> str:
    return wording.TRUST[trust]


@register.filter
def comparison(run: Run) -> Comparison:
    return Comparison.model_validate(comparison_of(run))


@register.inclusion_tag("evidence/parts/interval.html")
def interval(comparison: Comparison) -> dict[str, Any]:
    return {"comparison": comparison, "plot": interval_plot(comparison)}
