"""The runs list's sortable headings, and its columns of `config` values."""

import json
from collections import Counter
from dataclasses import dataclass
from itertools import chain

from django.http import HttpRequest
from django.utils.text import Truncator

from console.filters.runs import CONFIG_PREFIX
from console.web.runs.address import Chip, changed
from runs.models import Run

SUGGESTED_COLUMNS = 2
MOST_COLUMNS = 12
MOST_CHOICES = 100
LONGEST_LABEL = 24
_JSON = json.JSONEncoder(ensure_ascii=False)


@dataclass(frozen=True)
class Heading:
    label: str
    url: str
    # As aria-sort takes it; empty when the list is sorted by something else.
    order: str

    @property
    def short_label(self) -> str:
        return self.label if len(self.label) <= LONGEST_LABEL else Truncator(self.label).chars(LONGEST_LABEL)


def heading(request: HttpRequest, column: str, label: str, *, largest_first: bool = False) -> Heading:
    current = request.GET.get("sort") or "-created_at"
    order = {column: "ascending", f"-{column}": "descending"}.get(current, "")
    descend = order == "ascending" if order else largest_first
    return Heading(label, changed(request, sort=f"-{column}" if descend else column), order)


def config_columns(request: HttpRequest, runs: list[Run]) -> list[str]:
    """Those that the address names, or else the keys that best tell these runs apart; and always the sorted one."""
    chosen = request.GET.getlist("column") or _telling_keys(runs)[:SUGGESTED_COLUMNS]
    sort = request.GET.get("sort", "").removeprefix("-")
    sorted_by = [sort.removeprefix(CONFIG_PREFIX)] if sort.startswith(CONFIG_PREFIX) else []
    return [key for key in dict.fromkeys([*chosen[:MOST_COLUMNS], *sorted_by]) if key]


def column_choices(request: HttpRequest, runs: list[Run], shown: list[str]) -> list[Chip]:
    choices = []
    for key in sorted(set(shown).union(*(run.config for run in runs)))[:MOST_CHOICES]:
        after = [other for other in shown if other != key] if key in shown else [*shown, key]
        # One empty name stands for no columns, since naming none would bring back the suggested ones.
        choices.append(Chip(key, changed(request, column=after or [""]), None, key in shown))
    return choices


def config_text(run: Run, key: str) -> str | None:
    if key not in run.config:
        return None
    value = run.config[key]
    return (value if isinstance(value, str) else _JSON.encode(value))[:200]


def _telling_keys(runs: list[Run]) -> list[str]:
    holders = Counter(chain.from_iterable(run.config for run in runs))
    return sorted((key for key in holders if _varies(key, runs)), key=lambda key: (-holders[key], key))


def _varies(key: str, runs: list[Run]) -> bool:
    values = (repr(run.config[key]) for run in runs if key in run.config)
    first = next(values)
    return any(value != first for value in values)
