"""The chips above the runs list. A chip's count is what the list would hold with it chosen and the rest kept."""

from collections import Counter, defaultdict
from typing import Any, NamedTuple

from django.db.models import Count, Q, TextField
from django.db.models.functions import Cast
from msgspec.json import decode

from console.filters.runs import VERDICTS, RunFilter
from console.templatetags.figures import words
from console.web.access import MemberRequest
from console.web.runs.address import Chip, changed, toggled
from runs.protocol.vocabulary import RunKind, Status
from runs.queries.access import bare_runs_of
from teams.rows import fetch

MOST_TAGS = 30
_VERDICT_WORDS = {name: words(name) for name in VERDICTS} | {"unavailable": "No verdict"}
# The filters that have counts.
_FACETS = ("status", "kind", "verdict", "archived", "tag")


class FacetQuery(NamedTuple):
    # The SQL for the groups of runs that are alike in every facet, each with its size.
    statement: tuple[str, tuple[Any, ...]]
    chosen: dict[str, set[str]]

    @classmethod
    def of(cls, filters: RunFilter) -> "FacetQuery":
        filters.is_valid()
        archived, tags = Q(archived_at__isnull=False), Cast("tags", TextField())
        runs = filters.without(_FACETS).annotate(archived=archived, tag_list=tags)
        alike = runs.values_list("status", "kind", "evidence__verdict", "archived", "tag_list")
        return cls(alike.annotate(size=Count("*")).query.sql_with_params(), _chosen(filters))


def facets_of(request: MemberRequest, filters: RunFilter | None = None) -> dict[str, list[Chip]]:
    query = FacetQuery.of(filters or RunFilter(request.GET, bare_runs_of(request.member)))
    return facet_chips(request, query, fetch(*query.statement))


def facet_chips(request: MemberRequest, query: FacetQuery, alike: list[tuple[Any, ...]]) -> dict[str, list[Chip]]:
    counts = _counts(alike, query.chosen)
    groups = {
        "status": _statuses(request, counts["status"]),
        "verdict": [
            toggled(request, "verdict", name, _VERDICT_WORDS[name], counts["verdict"][name]) for name in VERDICTS
        ],
        "kind": [toggled(request, "kind", kind, words(kind), counts["kind"][kind]) for kind in RunKind],
        "tag": _tags(request, counts["tag"]),
        "other": [toggled(request, "archived", "true", "Archived", counts["archived"]["true"])],
    }
    if recipe := request.GET.get("recipe"):
        groups["other"].append(toggled(request, "recipe", recipe, f"Recipe: {recipe}"))
    if request.GET.get("archived") == "any":
        groups["other"].append(toggled(request, "archived", "any", "Archived or not"))
    return {name: [chip for chip in chips if chip.count or chip.active] for name, chips in groups.items()}


def _statuses(request: MemberRequest, counts: Counter[str]) -> list[Chip]:
    chosen = set(request.GET.getlist("status"))
    return [
        Chip(words(each), changed(request, status=sorted(chosen ^ {each})), counts[each], each in chosen)
        for each in Status
    ]


def _tags(request: MemberRequest, counts: Counter[str]) -> list[Chip]:
    tags = sorted(counts, key=lambda tag: (-counts[tag], tag))[:MOST_TAGS]
    if (chosen := request.GET.get("tag")) and chosen not in tags:
        tags.insert(0, chosen)
    return [toggled(request, "tag", tag, tag, counts[tag]) for tag in tags]


def _counts(alike: list[tuple[Any, ...]], chosen: dict[str, set[str]]) -> dict[str, Counter[str]]:
    """For each facet, how many runs have each value."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for status, kind, verdict, archived, tags, size in alike:
        values = dict(zip(_FACETS, ([status], [kind], [verdict], [str(archived).lower()], decode(tags)), strict=True))
        unmet = [name for name, wanted in chosen.items() if wanted.isdisjoint(values[name])]
        if len(unmet) <= 1:
            for name in unmet or _FACETS:
                for value in values[name]:
                    counts[name][value] += size
    return counts


def _chosen(filters: RunFilter) -> dict[str, set[str]]:
    """Of each facet that narrows the list, the values that a run needs one of."""
    given = filters.form.cleaned_data
    chosen = {name: {given[name]} for name in ("kind", "verdict", "tag") if given.get(name)}
    if given.get("status"):
        chosen["status"] = set(given["status"])
    if given.get("archived") != "any":
        chosen["archived"] = {given.get("archived") or "false"}
    return chosen
