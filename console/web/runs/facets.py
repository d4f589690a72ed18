"""The chips above the runs list. A chip's count is what the list would hold with it chosen and the rest kept."""

from collections import Counter, defaultdict

from django.db.models import Count, Q

from console.filters.runs import VERDICTS, RunFilter
from console.templatetags.figures import words
from console.web.access import MemberRequest
from console.web.runs.address import Chip, changed, toggled
from runs.protocol.vocabulary import RunKind, Status

MOST_TAGS = 30
_VERDICT_WORDS = {name: words(name) for name in VERDICTS} | {"unavailable": "No verdict"}
# The filters that have counts.
_FACETS = ("status", "kind", "verdict", "archived", "tag")


def facets_of(request: MemberRequest, filters: RunFilter) -> dict[str, list[Chip]]:
    """The filters must be valid."""
    counts = _counts(filters)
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


def _counts(filters: RunFilter) -> dict[str, Counter[str]]:
    """For each facet, how many runs have each value."""
    runs = filters.without(_FACETS).annotate(archived=Q(archived_at__isnull=False))
    alike = runs.values_list("status", "kind", "evidence__verdict", "archived", "tags").annotate(size=Count("*"))
    chosen = _chosen(filters)
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for status, kind, verdict, archived, tags, size in alike:
        values = dict(zip(_FACETS, ([status], [kind], [verdict], [str(archived).lower()], tags), strict=True))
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
