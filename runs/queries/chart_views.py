"""What a page of charts shows, as its address and a saved view hold it, and the runs that it names."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self
from urllib.parse import urlencode
from uuid import UUID

from django.db.models import QuerySet
from django.http import QueryDict
from django.shortcuts import get_object_or_404

from runs.models import Run
from runs.models.metric import ChartView
from runs.queries.curves import Axis
from teams.models import Membership
from teams.refusals import Refused

MAX_RUNS = 50
MAX_PINS = 12
MAX_SMOOTHING = 0.99
AXES = (Axis.STEP, Axis.TIME, Axis.TOKENS, Axis.COST)


@dataclass(frozen=True)
class ViewState:
    """Each field has the name of its parameter."""

    run: Sequence[UUID] = ()
    # Part of the names of the metrics to show.
    q: str = ""
    x: Axis = Axis.STEP
    smooth: float = 0
    log: Sequence[str] = ()
    # The setting whose values group the runs.
    group: str = ""
    pin: Sequence[str] = ()
    zoom: tuple[Axis, float, float] | None = None

    @classmethod
    def read(cls, query: QueryDict) -> Self:
        if any("\0" in value for name in ("pin", "group") for value in query.getlist(name)):
            raise Refused("The address holds a NUL character.")
        if (x := query.get("x") or Axis.STEP) not in AXES:
            raise Refused(f"The x-axis must be one of {', '.join(AXES)}.", "x")
        if len(pins := list(dict.fromkeys(query.getlist("pin")))) > MAX_PINS:
            raise Refused(f"Up to {MAX_PINS} charts can be pinned. Unpin one first.", "pin")
        return cls(
            run=run_ids(query.getlist("run")),
            q=query.get("q", "").replace("\0", "").strip(),
            x=Axis(x),
            smooth=_smoothing(query.get("smooth") or "0"),
            log=[axis for axis in "xy" if axis in query.getlist("log")],
            group=query.get("group", ""),
            pin=pins,
            zoom=_zoom(text) if (text := query.get("zoom")) else None,
        )

    def query(self, **more: object) -> str:
        """Without what is at its default."""
        values = vars(self) | {"x": self.x != Axis.STEP and self.x, "zoom": self.zoom_text} | more
        return urlencode({name: value for name, value in values.items() if value}, doseq=True, safe="/")

    @property
    def zoom_text(self) -> str:
        return "~".join(map(str, self.zoom or ()))

    def with_runs(self, runs: Sequence[Run]) -> Self:
        return replace(self, run=[run.id for run in runs])


def run_ids(texts: list[str]) -> list[UUID]:
    try:
        ids = list(dict.fromkeys(map(UUID, texts)))
    except ValueError:
        raise Refused("Each run must be given by its id.", "run") from None
    if len(ids) > MAX_RUNS:
        raise Refused(f"Up to {MAX_RUNS} runs can be charted together, and {len(ids):,} were picked.", "run")
    return ids


def _smoothing(text: str) -> float:
    try:
        if 0 <= float(text) <= MAX_SMOOTHING:
            return float(text)
    except ValueError:
        pass
    raise Refused(f"Smoothing must be a number from 0 to {MAX_SMOOTHING}.", "smooth")


def _zoom(text: str) -> tuple[Axis, float, float]:
    try:
        axis, low, high = text.split("~")
        if -math.inf < float(low) < float(high) < math.inf:
            return Axis(axis), float(low), float(high)
    except ValueError:
        pass
    raise Refused("The zoom must name an axis and two rising numbers, as in step~100~200.", "zoom")


def in_picked_order(runs: QuerySet[Run], ids: Sequence[UUID]) -> list[Run]:
    """Those of the ids that are among the runs."""
    found = runs.in_bulk(ids)
    return [found[each] for each in ids if each in found]


def views_of(member: Membership) -> QuerySet[ChartView]:
    return member.team.chart_views.order_by("name")


def get_view(member: Membership, view_id: UUID) -> ChartView:
    return get_object_or_404(views_of(member), pk=view_id)
