"""Reading what runs found: verdicts, attempts and metrics."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast
from urllib.parse import urlencode

from heldout.api.requests import LARGEST_PAGE, Requests
from heldout.api.types import (
    AttemptFilters,
    AttemptRow,
    ChangedTask,
    Comparison,
    FilePath,
    Findings,
    Group,
    Json,
    ListedAttempt,
    MetricRow,
    Phase,
    RunSeries,
    SavedFile,
    Step,
    TracedAttempt,
    TwoRuns,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack

_GRADING = ("expected", "answer", "reason", "truncated")
_USAGE = ("turns", "tool_calls", "prompt_tokens", "completion_tokens")
_PASSED: dict[str | None, bool] = {"passed": True, "failed": False}


class Results(Requests):
    def comparison(self, run_id: str) -> Comparison:
        return self.get(f"runs/{run_id}/comparison/")

    def compare(self, before: str, after: str) -> TwoRuns:
        """Two runs on the held-out tasks that they share, and how their settings differ."""
        return self.get(f"runs/{before}/compare/", **{"with": after})

    def changed_tasks(
        self, run_id: str, kind: Literal["fixed", "regressed"], *, after: str | None = None
    ) -> list[ChangedTask]:
        """From the run's baseline to its evaluation, or from this run to the run `after`."""
        return list(self.rows(f"runs/{run_id}/comparison/changes/", kind=kind, **{"with": after}))

    def validation(self, run_id: str) -> Json:
        """The validation score of each checkpoint so far, with its interval."""
        return self.get(f"runs/{run_id}/validation/")

    def steps(self, run_id: str) -> list[Step]:
        """The attempts of each phase and step, counted."""
        return list(self.rows(f"runs/{run_id}/steps/", limit=LARGEST_PAGE))

    def attempts(self, run_id: str, **filters: Unpack[AttemptFilters]) -> Iterator[ListedAttempt]:
        """Such as `q="sys.exit", outcome="failed", ordering="-reward"`. `attempt` gives one's transcript."""
        return self.rows(f"runs/{run_id}/attempts/", **{"limit": LARGEST_PAGE, **filters})

    def attempt_rows(self, run_ids: str | Iterable[str], **filters: Unpack[AttemptFilters]) -> list[AttemptRow]:
        """Every attempt of these runs, as flat rows that all have the same keys: for `pandas.DataFrame`."""
        rows = [_flat(run_id, each) for run_id in _each(run_ids) for each in self.attempts(run_id, **filters)]
        blank = dict.fromkeys(name for row in rows for name in row)
        return [cast(AttemptRow, blank | row) for row in rows]

    def attempt(self, run_id: str, seq: int) -> TracedAttempt:
        return self.get(f"runs/{run_id}/attempts/{seq}/")

    def export_attempts(
        self, run_id: str, to: FilePath, *, transcripts: bool = False, **filters: Unpack[AttemptFilters]
    ) -> SavedFile:
        """As CSV if the file's name ends so, and otherwise as JSON lines."""
        kind = "csv" if Path(to).suffix.lower() == ".csv" else "jsonl"
        return self.download(f"runs/{run_id}/attempts.{kind}", to, transcripts=transcripts, **filters)

    def group(self, run_id: str, seq: int) -> Group:
        """The group of this attempt, with rewards and advantages."""
        return self.get(f"runs/{run_id}/attempts/{seq}/group/")

    def task_history(self, run_id: str, task_id: str, environment: str | None = None) -> Json:
        return self.get(f"runs/{run_id}/task/", task_id=task_id, environment=environment)

    def reward_parts(self, run_id: str) -> list[Json]:
        return self.get(f"runs/{run_id}/reward-parts/")["results"]

    def findings(self, run_id: str) -> Findings:
        """`results` has signs of reward hacking, with examples. `checks` says which could be looked for."""
        return self.get(f"runs/{run_id}/findings/")

    def metrics(self, run_ids: str | Iterable[str], name: str, phase: Phase | None = None) -> list[RunSeries]:
        """One metric of up to 50 runs: a series for each, thinned to at most 1,000 points that keep its spikes."""
        return self.get("metrics/", run=_each(run_ids), name=name, phase=phase)["results"]

    def metric_rows(
        self, run_ids: str | Iterable[str], name: str | None = None, phase: Phase | None = None
    ) -> list[MetricRow]:
        """Every point of one metric, or of all, in these runs: for `pandas.DataFrame`. Nothing is thinned."""
        return [
            {
                "run": run_id,
                "name": series["name"],
                "phase": series["phase"],
                "seq": point["seq"],
                "step": point["step"],
                # JSON has no NaN or infinity, so they come as text.
                "value": float(point["value"]),
                "wall_time": point["wall_time"],
            }
            for run_id in _each(run_ids)
            for series in self.rows(f"runs/{run_id}/metrics/", name=name)
            if phase in (None, series["phase"])
            for point in self._points(run_id, series)
        ]

    def _points(self, run_id: str, series: Json) -> Iterable[Json]:
        if len(series["points"]) == series["count"]:
            return series["points"]
        return self.rows(f"runs/{run_id}/metrics/{series['id']}/points/", limit=LARGEST_PAGE)

    def save_chart_view(self, name: str, run_ids: Iterable[str], *, replace: bool = False, **view: Any) -> Json:
        """`view` takes the Charts page's parameters, such as `smooth=0.9, group="lr"`. The answer has its `link`."""
        query = urlencode({"run": list(run_ids), **view}, True)
        return self.post("chart-views/", {"name": name, "query": query, "replace": replace})

    def chart_views(self) -> list[Json]:
        return list(self.rows("chart-views/"))


def _each(run_ids: str | Iterable[str]) -> list[str]:
    return [run_ids] if isinstance(run_ids, str) else list(run_ids)


def _flat(run_id: str, attempt: ListedAttempt) -> dict[str, Any]:
    row: dict[str, Any] = {"run": run_id, **attempt, "passed": _PASSED.get(attempt["outcome"])}
    grading, usage, parts = (row.pop(name) or {} for name in ("grading", "usage", "reward_parts"))
    del row["distinct_task"], row["reply"]
    row["task"] = grading.get("task") or row["task"]
    row |= {name: grading.get(name) for name in _GRADING} | {name: usage.get(name) for name in _USAGE}
    return row | {f"part.{name}": score for name, score in parts.items()}
