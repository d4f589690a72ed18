from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from django.urls import reverse
from django.utils.safestring import mark_safe
from jinja2 import Environment, FileSystemLoader, StrictUndefined, Template

from console.templatetags.components import icon
from console.templatetags.figures import ago, known, money, points, rate, words
from console.templatetags.states import state
from console.web.runs.layout import can_change
from runs.models import Run
from runs.queries.flags import flags_of
from runs.queries.progress import PhaseProgress, progress_of, seconds_left

_FLAG_WORDS = {"silent": "silent", "not_finite": "NaN", "near_limit": "near limit"}
# All that the runs list reads. Any other column would cost a query for each row.
LISTED_COLUMNS = (
    *("name", "kind", "status", "created_at", "tags", "notes", "config", "model_label", "environment_label"),
    *("cost", "spending_limit", "time_limit", "started_at", "last_heard_at", "not_finite"),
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
        return next((each for each in reversed(progress_of(self.run)) if each.tally), None)

    @cached_property
    def seconds_left(self) -> float | None:
        return seconds_left(self.run)

    @cached_property
    def comparison(self) -> dict[str, Any] | None:
        return self.run.evidence.comparison if hasattr(self.run, "evidence") else None

    @property
    def verdict(self) -> str | None:
        verdict = self.comparison and self.comparison["verdict"]
        return verdict if verdict and verdict != "unavailable" else None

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
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    environment.filters.update(
        ago=ago, icon=icon, known=known, money=money, points=points, rate=rate, state=state, words=words
    )
    return environment.get_template("rows.html")
