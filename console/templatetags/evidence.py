"""A comparison in the same words as its report."""

from typing import Any

from django import template

from runs.evidence import wording
from runs.evidence.comparison import Cause, Comparison, Trust
from runs.evidence.drawing import interval_plot
from runs.models import Run
from runs.queries.comparison import comparison_of, original_trust

register = template.Library()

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
