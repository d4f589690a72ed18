from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

from django.urls import reverse
from django.utils.functional import cached_property
from django.utils.safestring import mark_safe
from jinja2 import Environment, FileSystemLoader, StrictUndefined, Template

from console.templatetags.components import icon
from console.templatetags.figures import ago, escaped, known, money, points, rate, words
from console.templatetags.states import state
from console.web.runs.layout import can_change
from runs.models import PhaseTally, Run
from runs.protocol.vocabulary import Phase
from runs.queries.comparison import original_trust
from runs.queries.flags import flags_of
from runs.queries.progress import PhaseProgress, main_progress, seconds_left, tallies_of

_FLAG_WORDS = {"silent": "silent", "not_finite": "NaN", "near_limit": "near limit"}
_LATEST_FIRST = [phase.value for phase in reversed(Phase)]
# All that the runs list reads. Any other column would cost a query for each row.
LISTED_COLUMNS = (
    *("name", "kind", "status", "created_at", "tags", "notes", "config", "model_label", "environment_label"),
    "provenance",
    *(
        "cost",
        "spending_limit",
        "time_limit",
        "grace_seconds",
        "price_per_hour",
        "started_at",
        "last_heard_at",
        "not_finite",
    ),
    *("plan", "task_target", "parent", "final_step", "ingested_at", "concluded_at"),
)


@dataclass
class RunRow:
    """A run as a list shows it. It should come from `runs_of` or `load_results`, which load what these read."""

    run: Run
    config: list[str | None] = field(default_factory=list)

    @cached_property
    def flags(self) -> list[str]:
        return [_FLAG_WORDS[flag.code] for flag in flags_of(self.run)]

    @cached_property
    def phase(self) -> PhaseProgress | None:
        """The furthest phase that has reported."""
        return next((each for each in reversed(main_progress(self.run)) if each.tally), None)

    @property
    def tally(self) -> PhaseTally | None:
        """Of the latest phase that has reported, without working out what was planned for it."""
        tallies = tallies_of(self.run)
        return next((tallies[phase] for phase in _LATEST_FIRST if phase in tallies), None)

    @cached_property
    def seconds_left(self) -> float | None:
        return seconds_left(self.run)

    @cached_property
    def comparison(self) -> dict[str, Any] | None:
        return self.run.evidence.headline if hasattr(self.run, "evidence") else None

    @property
    def verdict(self) -> str | None:
        verdict = self.comparison and self.comparison["verdict"]
        return verdict if verdict and verdict != "unavailable" else None

    @property
    def trust(self) -> str:
        trusts = (self.comparison and self.comparison["trust"], original_trust(self.run))
        return ", ".join(words(trust).lower() for trust in trusts if trust)

    @property
    def why_no_verdict(self) -> str:
        if self.comparison is None:
            return "pending" if can_change(self.run) else "none"
        return "none" if self.comparison["reason"] == "not_finished" else self.comparison["reason"]


def draw_rows(rows: list[RunRow], *, pick: bool = False) -> str:
    """The `rows` of runs/parts/table.html. Empty when there are none."""
    return mark_safe(_template().render(rows=rows, pick=pick, runs_url=reverse("runs")).strip())


@cache
def _template() -> Template:
    loader = FileSystemLoader(Path(__file__).with_name("templates"))
    # Every value is written through `escaped`, which is several times faster than Jinja's own escaping.
    environment = Environment(
        loader=loader, finalize=escaped, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    # The template reads only attributes that exist. Jinja's own lookup, which falls back on items, is much slower.
    vars(environment)["getattr"] = getattr
    environment.filters.update(
        ago=ago, icon=icon, known=known, money=money, points=points, rate=rate, state=state, words=words
    )
    environment.filters["urlencode"] = lru_cache(512)(quote)
    return environment.get_template("rows.html")
