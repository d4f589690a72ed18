"""Tells whether the rows behind a bundle's table have been written to, far more cheaply than by reading them."""

from collections.abc import Iterable

from django.db import connection

from runs.evidence.bundle import layout
from runs.models import Run
from runs.protocol.vocabulary import Phase


def _version(tables: list[str], rows: str) -> str:
    """Postgres never changes a row where it lies: each write gives it another place and its writer's number."""
    marks = " + ".join(f"hashtid({table}.ctid) + {table}.xmin::text::bigint" for table in tables)
    return f"(SELECT concat(count(*), '-', sum({marks})) FROM {rows})"


_OF_A_PHASE = "a.run_id = %(run)s AND a.phase = '{}'"
_TRACED = "runs_attempt a JOIN runs_trace t ON t.attempt_id = a.id WHERE a.has_trace"
# The bounds hold every point, but the planner cannot see them, so it expects few. It would otherwise take a short
# series for one of average length, and read the points of all runs.
_POINTS = f"""
    runs_metricseries s JOIN runs_metricpoint p ON p.series_id = s.id
    WHERE s.run_id = %(run)s AND p.seq BETWEEN (SELECT 0) AND (SELECT {2**63 - 1})
"""
_VERSIONS = {
    **{layout.RESULTS[each]: _version(["a"], f"runs_attempt a WHERE {_OF_A_PHASE.format(each)}") for each in Phase},
    **{layout.TRACES[each]: _version(["a", "t"], f"{_TRACED} AND {_OF_A_PHASE.format(each)}") for each in Phase},
    layout.METRICS: _version(["s", "p"], _POINTS),
}


def row_versions(run: Run, paths: Iterable[str]) -> dict[str, str]:
    """For each of these files that is written from rows, a text that changes whenever one of them does."""
    tables = [path for path in paths if path in _VERSIONS]
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT {', '.join(['NULL', *(_VERSIONS[path] for path in tables)])}", {"run": run.id})
        return dict(zip(tables, cursor.fetchone()[1:], strict=True))
