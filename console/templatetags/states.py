"""One look for each word of the shared vocabulary, on every page."""

from django import template

from console.templatetags.components import badge
from console.templatetags.figures import words

register = template.Library()

_LOOKS = {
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


@register.filter
def state(name: str) -> str:
    return badge(words(name), *_LOOKS.get(name, ("neutral", "")))
