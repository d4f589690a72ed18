"""The lists of runs: the home page, and the runs page with its columns and filter chips."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import chain
from typing import Any
from uuid import UUID

from django.contrib import messages
from django.db import transaction
from django.db.models import Count, Q, QuerySet, Value
from django.db.models.fields.json import KT
from django.db.models.functions import StrIndex
from django.http import Http404, HttpRequest, HttpResponse, QueryDict
from django.shortcuts import redirect
from django.template.defaultfilters import pluralize
from django.urls import reverse
from django.utils.functional import cached_property
from django.utils.text import Truncator
from django.views.decorators.http import require_GET, require_POST
from django_htmx.http import HttpResponseClientRefresh

from console.filters import CONFIG_PREFIX, VERDICTS, RunFilter
from console.templatetags.figures import words
from console.web.access import MemberRequest, local_url, member_required, render_live
from console.web.query_string import Chip, filtered, paged, toggle_chip, url_with
from console.web.runs.layout import can_change
from runs.actions.launch import annotate
from runs.models import PhaseTally, Run
from runs.protocol.vocabulary import EXECUTING, UNFINISHED, Phase, RunKind, Status
from runs.queries.access import bare_runs_of, runs_of
from runs.queries.attention import concerns_of, flags_of, unfinished_runs
from runs.queries.comparison import original_trust
from runs.queries.progress import PhaseProgress, main_progress, seconds_left
from runs.queries.spending import spending_of
from runs.queries.workers import workers_with_load
from teams.models import Role
from teams.refusals import Refused

SUGGESTED_COLUMNS = 2
MAX_COLUMNS = 12
MAX_COLUMN_CHOICES = 100
MAX_LABEL_LENGTH = 24
_JSON = json.JSONEncoder(ensure_ascii=False)
MAX_TAGS = 30
_VERDICT_WORDS = {name: words(name) for name in VERDICTS} | {"unavailable": "No verdict"}
# The filters that have counts.
_FACETS = ("status", "kind", "verdict", "archived", "tag")
_FLAG_WORDS = {"silent": "silent", "not_finite": "NaN", "near_limit": "near limit", "idle_gpu": "idle GPU"}
_LATEST_FIRST = StrIndex(Value(" ".join(Phase)), "phase").desc()
# Decoding JSON is much of the time that a page of rows takes.
_UNLISTED = (
    *("spec", "request", "plan", "estimate", "gpu_ids", "delivered"),
    *("evidence__manifest", "evidence__omitted", "evidence__damage"),
)
RUNS_ON_A_PAGE = 50
SHOWN_RUNS = 8


@dataclass(frozen=True)
class Heading:
    label: str
    url: str
    # As aria-sort takes it; empty when the list is sorted by something else.
    order: str

    @property
    def short_label(self) -> str:
        return Truncator(self.label).chars(MAX_LABEL_LENGTH)


@dataclass
class RunRow:
    """A run as a list shows it. It should come with its evidence, and for `phase` with its tallies."""

    run: Run
    config: Sequence[str | None] = ()
    # Tells the run's task set from others of the same name.
    task_set_sha256: str | None = None
    # Of the latest phase that has reported.
    tally: PhaseTally | None = None

    @cached_property
    def flags(self) -> list[str]:
        return [_FLAG_WORDS[flag.code] for flag in flags_of(self.run)]

    @cached_property
    def phase(self) -> PhaseProgress | None:
        """The furthest phase that has reported."""
        return next((each for each in reversed(main_progress(self.run)) if each.tally), None)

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
    def trust(self) -> str:
        trusts = (self.comparison and self.comparison["trust"], original_trust(self.run))
        return ", ".join(words(trust).lower() for trust in trusts if trust)

    @property
    def why_no_verdict(self) -> str:
        if self.comparison is None:
            return "pending" if can_change(self.run) else "none"
        return "none" if self.comparison["reason"] == "not_finished" else self.comparison["reason"]


@require_GET
@member_required()
def runs(request: MemberRequest) -> HttpResponse:
    filters = RunFilter(request.GET, _listed(request))
    page = paged(request, filtered(filters), RUNS_ON_A_PAGE)
    shown = page["rows"]
    facets = _facets_of(request, filters)
    applied = [chip for chip in (*facets["kind"], *facets["tag"]) if chip.active]
    context = {
        "facets": facets,
        # Kinds and tags are chosen from menus, and are chips only while they apply.
        "chip_groups": [facets["status"], facets["verdict"], [*applied, *facets["other"]]],
        "is_filtered": any(request.GET.get(name) for name in RunFilter.base_filters if name != "sort"),
        "is_live": any(map(can_change, shown)),
    }
    return render_live(request, "runs/list.html", page | _table(request, shown) | context)


def _listed(request: MemberRequest) -> QuerySet[Run]:
    return bare_runs_of(request.member).select_related("evidence").defer(*_UNLISTED)


def _rows(shown: list[Run], columns: Sequence[str] = ()) -> list[RunRow]:
    # A query of its own, since one that also sorts would unpack the spec of every run and not only of these.
    managed = Run.objects.filter(pk__in=[run.pk for run in shown if run.kind == RunKind.MANAGED])
    hashes = dict(managed.values_list("pk", KT("spec__job__recipe__environment__settings__sha256")))
    tallies = PhaseTally.objects.filter(run__in=[run.pk for run in shown])
    latest = {each.run_id: each for each in tallies.order_by("run_id", _LATEST_FIRST).distinct("run_id")}
    return [
        RunRow(run, [_config_text(run, key) for key in columns], hashes.get(run.pk), latest.get(run.pk))
        for run in shown
    ]


def _table(request: MemberRequest, shown: list[Run]) -> dict[str, Any]:
    columns = _config_columns(request, shown)
    return {
        "rows": _rows(shown, columns),
        "headings": {
            "name": _heading(request, "name", "Run"),
            "status": _heading(request, "status", "Status"),
            "cost": _heading(request, "cost", "Cost", largest_first=True),
            "created": _heading(request, "created_at", "Created", largest_first=True),
            "config": [_heading(request, CONFIG_PREFIX + key, key) for key in columns],
        },
        "column_choices": _column_choices(request, shown, columns),
    }


@require_GET
@member_required()
def pick_two(request: MemberRequest) -> HttpResponse:
    picked = _picked(request, request.GET)
    if len(picked) != 2:
        messages.error(request, f"Pick exactly two runs to compare; you picked {len(picked)}.")
        return redirect("runs")
    return redirect(reverse("compare", query={"a": picked[0].id, "b": picked[1].id}))


@require_POST
@member_required(Role.MEMBER)
def archive(request: MemberRequest) -> HttpResponse:
    picked, archived = _picked(request, request.POST), request.POST.get("archived") != "false"
    if not picked:
        raise Refused("Pick at least one run.")
    with transaction.atomic():
        for run in picked:
            annotate(request.member, run, archived=archived)
    messages.success(request, f"{'Archived' if archived else 'Restored'} {len(picked)} run{pluralize(picked)}.")
    if request.htmx:
        return HttpResponseClientRefresh()
    return redirect(local_url(request, request.headers.get("Referer")) or "runs")


def _picked(request: MemberRequest, values: QueryDict) -> list[Run]:
    """Oldest first."""
    try:
        ids = {UUID(text) for text in values.getlist("run")}
    except ValueError:
        raise Http404 from None
    picked = list(runs_of(request.member).filter(pk__in=ids).order_by("created_at"))
    if len(picked) != len(ids):
        raise Http404
    return picked


@require_GET
@member_required()
def home(request: MemberRequest) -> HttpResponse:
    runs = _listed(request).filter(archived_at=None)
    unfinished = unfinished_runs(request.member)
    executing = [run for run in unfinished if run.status in EXECUTING]
    recent = list(runs.exclude(status__in=UNFINISHED).order_by("-created_at")[:SHOWN_RUNS])
    workers = [
        worker for worker in workers_with_load().filter(cluster__isnull=True) if getattr(worker, "online", False)
    ]
    context = {
        "unfinished": [RunRow(run) for run in unfinished[:SHOWN_RUNS]],
        "more_unfinished": max(len(unfinished) - SHOWN_RUNS, 0),
        "executing": len(executing),
        "queued": len(unfinished) - len(executing),
        "hourly": sum((run.price_per_hour or 0 for run in executing), Decimal(0)),
        "unbilled": sum(run.cost is None for run in executing),
        "recent": _rows(recent),
        "concerns": concerns_of(request.member, unfinished),
        "spending": spending_of(request.member.team),
        "workers": workers,
        "slots": sum(worker.slots for worker in workers),
        "busy_slots": sum(getattr(worker, "busy_slots", 0) for worker in workers),
        "is_live": any(map(can_change, unfinished + recent)),
    }
    return render_live(request, "runs/home.html", context)


def _heading(request: HttpRequest, column: str, label: str, *, largest_first: bool = False) -> Heading:
    current = request.GET.get("sort") or "-created_at"
    order = {column: "ascending", f"-{column}": "descending"}.get(current, "")
    descend = order == "ascending" if order else largest_first
    return Heading(label, url_with(request, sort=f"-{column}" if descend else column), order)


def _config_columns(request: HttpRequest, runs: list[Run]) -> list[str]:
    """The config keys in the URL, or else those that best tell these runs apart, plus the key that is sorted by."""
    chosen = request.GET.getlist("column") or _varying_keys(runs)[:SUGGESTED_COLUMNS]
    sort = request.GET.get("sort", "").removeprefix("-")
    sorted_by = [sort.removeprefix(CONFIG_PREFIX)] if sort.startswith(CONFIG_PREFIX) else []
    return [key for key in dict.fromkeys([*chosen[:MAX_COLUMNS], *sorted_by]) if key]


def _column_choices(request: HttpRequest, runs: list[Run], shown: list[str]) -> list[Chip]:
    choices = []
    for key in sorted(set(shown).union(*(run.config for run in runs)))[:MAX_COLUMN_CHOICES]:
        after = [other for other in shown if other != key] if key in shown else [*shown, key]
        # One empty name stands for no columns, since naming none would bring back the suggested ones.
        choices.append(Chip(key, url_with(request, column=after or [""]), None, key in shown))
    return choices


def _config_text(run: Run, key: str) -> str | None:
    if key not in run.config:
        return None
    value = run.config[key]
    return (value if isinstance(value, str) else _JSON.encode(value))[:200]


def _varying_keys(runs: list[Run]) -> list[str]:
    holders = Counter(chain.from_iterable(run.config for run in runs))
    return sorted((key for key in holders if _varies(key, runs)), key=lambda key: (-holders[key], key))


def _varies(key: str, runs: list[Run]) -> bool:
    values = (repr(run.config[key]) for run in runs if key in run.config)
    first = next(values)
    return any(value != first for value in values)


def _facets_of(request: MemberRequest, filters: RunFilter) -> dict[str, list[Chip]]:
    """A chip counts the runs that it would list, given the other filters. The filters must be valid."""
    counts = _facet_counts(filters)
    groups = {
        "status": _status_chips(request, counts["status"]),
        "verdict": [
            toggle_chip(request, "verdict", name, _VERDICT_WORDS[name], counts["verdict"][name]) for name in VERDICTS
        ],
        "kind": [toggle_chip(request, "kind", kind, words(kind), counts["kind"][kind]) for kind in RunKind],
        "tag": _tag_chips(request, counts["tag"]),
        "other": [toggle_chip(request, "archived", "true", "Archived", counts["archived"]["true"])],
    }
    if recipe := request.GET.get("recipe"):
        groups["other"].append(toggle_chip(request, "recipe", recipe, f"Recipe: {recipe}"))
    if request.GET.get("archived") == "any":
        groups["other"].append(toggle_chip(request, "archived", "any", "Archived or not"))
    return {name: [chip for chip in chips if chip.count or chip.active] for name, chips in groups.items()}


def _status_chips(request: MemberRequest, counts: Counter[str]) -> list[Chip]:
    chosen = set(request.GET.getlist("status"))
    return [
        Chip(words(each), url_with(request, status=sorted(chosen ^ {each})), counts[each], each in chosen)
        for each in Status
    ]


def _tag_chips(request: MemberRequest, counts: Counter[str]) -> list[Chip]:
    tags = sorted(counts, key=lambda tag: (-counts[tag], tag))[:MAX_TAGS]
    if (chosen := request.GET.get("tag")) and chosen not in tags:
        tags.insert(0, chosen)
    return [toggle_chip(request, "tag", tag, tag, counts[tag]) for tag in tags]


def _facet_counts(filters: RunFilter) -> dict[str, Counter[str]]:
    """For each facet, how many runs have each value."""
    runs = filters.without(_FACETS).annotate(archived=Q(archived_at__isnull=False))
    alike = runs.values_list("status", "kind", "evidence__verdict", "archived", "tags").annotate(size=Count("*"))
    chosen = _chosen_facets(filters)
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for status, kind, verdict, archived, tags, size in alike:
        values = dict(zip(_FACETS, ([status], [kind], [verdict], [str(archived).lower()], tags), strict=True))
        unmet = [name for name, wanted in chosen.items() if wanted.isdisjoint(values[name])]
        if len(unmet) <= 1:
            for name in unmet or _FACETS:
                for value in values[name]:
                    counts[name][value] += size
    return counts


def _chosen_facets(filters: RunFilter) -> dict[str, set[str]]:
    """Of each facet that narrows the list, the values that a run needs one of."""
    given = filters.form.cleaned_data
    chosen = {name: {given[name]} for name in ("kind", "verdict", "tag") if given.get(name)}
    if given.get("status"):
        chosen["status"] = set(given["status"])
    if given.get("archived") != "any":
        chosen["archived"] = {given.get("archived") or "false"}
    return chosen
