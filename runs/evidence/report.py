"""`report.html`: one file, with no script and nothing to fetch, that says what the evidence shows."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, get_args

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import escape

from runs.evidence import wording
from runs.evidence.assessment import Assessment, Rows
from runs.evidence.comparison import Comparison
from runs.evidence.pairing import Kind, changed_pairs, changes_of
from runs.evidence.record import Record
from runs.evidence.sides import split_key
from runs.protocol.conversation import without_marks
from runs.protocol.vocabulary import Phase

_MOST_POINTS = 400

EXAMPLES = 10
MEDIA_OF_AN_EXAMPLE = 2
_TITLES = re.compile("(<title>|<h1>)[^<]*(?= · Heldout report</title>|</h1>)".encode())
POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; img-src data:; media-src data:; base-uri 'none'; form-action 'none'"
)


@dataclass(frozen=True)
class IntervalPlot:
    """SVG coordinates, each a percentage of the picture's width."""

    zero: float
    low: float
    point: float
    high: float


@dataclass(frozen=True)
class CurvePlot:
    # For a `polyline` in a box of 100 by 100.
    points: str
    first_step: int
    last_step: int
    lowest: float
    highest: float


def interval_plot(comparison: Comparison) -> IntervalPlot | None:
    if comparison.interval is None or comparison.difference is None:
        return None
    low, high = comparison.interval
    left, span = min(low, 0), max(high, 0) - min(low, 0)
    values = (0, low, comparison.difference, high)
    return IntervalPlot(*(round(12 + 76 * (value - left) / span, 2) if span else 50 for value in values))


def _curve_plot(curve: list[tuple[int, float]]) -> CurvePlot | None:
    if len(curve) < 2:
        return None
    first, last = curve[0][0], curve[-1][0]
    lowest, highest = min(0, *(reward for _, reward in curve)), max(reward for _, reward in curve)
    points = " ".join(
        f"{100 * (step - first) / (last - first):.2f},{100 - 100 * (reward - lowest) / (highest - lowest or 1):.2f}"
        for step, reward in curve[:: len(curve) // _MOST_POINTS + 1]
    )
    return CurvePlot(points, first, last, lowest, highest)


def render_report(
    record: Record, assessment: Assessment, rows: Rows, signer: str, excerpts: Callable[[int], list[str]]
) -> bytes:
    """`excerpts` gives data URIs of the images and audio in an attempt's task, by its `seq`."""
    page = _templates().get_template("report.html")
    return page.render(
        record=record,
        run=record.run,
        comparison=assessment.comparison,
        interval=interval_plot(assessment.comparison),
        curve=assessment.training and _curve_plot(assessment.training.curve()),
        changes=_changes(assessment, rows),
        provenance=_provenance(record),
        signer=signer,
        wording=wording,
        policy=POLICY,
        excerpts=excerpts,
        without_marks=without_marks,
    ).encode()


def retitled(report: bytes, name: str) -> bytes:
    """A report is kept as it was written, and its run can be renamed at any time."""
    return _TITLES.sub(lambda found: found[1] + escape(name).encode(), report, count=2)


@cache
def _templates() -> Environment:
    loader = FileSystemLoader(Path(__file__).parent / "templates")
    return Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)


def shown_tasks(assessment: Assessment) -> list[str]:
    """The report needs the rows of no other task."""
    pairing = assessment.pairing
    shown = (pair for kind in get_args(Kind) for pair in changed_pairs(pairing, kind)[:EXAMPLES]) if pairing else ()
    return [split_key(pair.key)[1] for pair in shown]


def _changes(assessment: Assessment, rows: Rows) -> list[dict[str, Any]]:
    if (pairing := assessment.pairing) is None:
        return []
    pairs = {kind: changed_pairs(pairing, kind) for kind in get_args(Kind)}
    shown = [pair for found in pairs.values() for pair in found[:EXAMPLES]]
    changes = changes_of(pairing, shown, rows(Phase.BASELINE), rows(Phase.EVALUATION)) if shown else []
    return [
        {"kind": kind, "count": len(found), "examples": [each for each in changes if each.pair in found[:EXAMPLES]]}
        for kind, found in pairs.items()
        if found
    ]


def _provenance(record: Record) -> dict[str, str]:
    job = record.job
    facts = {"recipe": job.recipe.get("id"), "recipe digest": job.recipe_digest} | job.provenance if job else {}
    return {name.replace("_", " "): plain(value) for name, value in facts.items()}


def plain(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {plain(item)}" for name, item in value.items())
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
