"""Search, filters and sorting of lists, for the pages and the API."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import date

import django_filters
from django.core.exceptions import ValidationError
from django.db.models import (
    Case,
    CharField,
    DecimalField,
    Expression,
    F,
    Func,
    JSONField,
    Q,
    QuerySet,
    TextField,
    Value,
    When,
)
from django.db.models.functions import Cast, Left, Lower
from django.db.models.lookups import Exact
from django.http import QueryDict
from django_filters.widgets import QueryArrayWidget

from environments.catalog.entries import labels
from recipes.queries.catalog import CATALOG_STATUS_LABELS, CatalogStatus, Listing
from runs.models import Charge, Run
from runs.protocol.vocabulary import RunKind, Status
from teams.models import AuditEntry

# How the audit page words each action. A search finds these words too.
AUDIT_VERBS = {
    "run.launch": "launched",
    "run.resume": "resumed",
    "run.stop": "stopped",
    "run.release": "released",
    "run.store_files": "stored further files of",
    "run.discard_files": "discarded the unstored files of",
    "run.import": "imported",
    "run.delete": "deleted the run",
    "run.prune": "pruned",
    "run.raise_limits": "raised the limits of",
    "sweep.stop": "stopped the sweep",
    "recipe.save": "saved the recipe",
    "recipe.delete": "deleted the recipe",
    "recipe.archive": "archived the recipe",
    "task_set.create": "imported the task set",
    "task_set.delete": "deleted the task set",
    "package.create": "installed the package",
    "package.delete": "deleted the package",
    "grader_file.create": "uploaded the grader",
    "grader_file.delete": "deleted the grader",
    "upload.delete": "deleted the upload",
    "report.share": "shared the report of",
    "report.revoke": "revoked the link to the report of",
    "worker.drain": "drained the worker",
    "worker.undrain": "reopened the worker",
    "team.create": "created the team",
    "team.rename": "renamed the team",
    "budget.monthly": "changed the monthly budget of",
    "budget.default_limit": "changed the default spending limit of",
    "quota.monthly_spending": "changed the monthly spending quota of",
    "quota.gpus": "changed the GPU quota of",
    "quota.runs": "changed the run quota of",
    "member.add": "added",
    "member.join": "joined as",
    "member.leave": "removed",
    "member.remove": "removed",
    "member.role": "changed the role of",
    "invitation.create": "created an invitation",
    "invitation.revoke": "revoked an invitation",
    "account.sign_in": "signed in",
    "account.sign_out": "signed out",
    "account.lock_out": "was locked out after too many wrong passwords",
    "password.set": "set the password of",
    "token.create": "created the token",
    "token.revoke": "revoked the token",
    "secret.create": "set the secret",
    "secret.replace": "replaced the secret",
    "secret.delete": "deleted the secret",
    "endpoint.create": "added the endpoint",
    "endpoint.delete": "deleted the endpoint",
    "webhook.create": "added the webhook",
    "webhook.delete": "deleted the webhook",
}
CATALOG_FACETS = ("status", "task", "project", "category", "goal")
VERDICTS = ("improved", "regressed", "inconclusive", "unavailable")
SORTABLE_COLUMNS = ("created_at", "name", "status", "cost", "finished_at", "model_label")
CONFIG_PREFIX = "config."
_SEARCHED_COLUMNS = ("name", "notes", "tags_text", "model_label", "environment_label", "algorithm_label")


def choices_of(values: Iterable[str]) -> list[tuple[str, str]]:
    return [(str(value), str(value).capitalize()) for value in values]


def _check_sort(value: str) -> None:
    name = value.removeprefix("-")
    if name not in SORTABLE_COLUMNS and not name.startswith(CONFIG_PREFIX):
        raise ValidationError(
            f"Sort by {', '.join(SORTABLE_COLUMNS)} or config.KEY, after a minus sign for descending order."
        )


class RunFilter(django_filters.FilterSet):
    q = django_filters.CharFilter(method="search", max_length=200, label="Words in the name, id, labels, tags or notes")
    # This widget leaves out empty values, as the other filters do.
    status = django_filters.MultipleChoiceFilter(choices=choices_of(Status), distinct=False, widget=QueryArrayWidget)
    kind = django_filters.ChoiceFilter(choices=choices_of(RunKind))
    verdict = django_filters.ChoiceFilter("evidence__verdict", choices=choices_of(VERDICTS), label="Verdict")
    recipe = django_filters.CharFilter("managed__recipe_id", label="A recipe's id")
    tag = django_filters.CharFilter(method="tagged", label="Tag")
    archived = django_filters.ChoiceFilter(
        choices=[("true", "Archived"), ("false", "Not archived"), ("any", "Archived or not")],
        method="with_archived",
        label="Archived runs are left out unless this asks for them",
    )
    sort = django_filters.CharFilter(
        method="sorted_by",
        validators=[_check_sort],
        label=f"One of {', '.join(SORTABLE_COLUMNS)} or config.KEY. A leading minus sign reverses the order",
    )

    def filter_queryset(self, queryset: QuerySet[Run]) -> QuerySet[Run]:
        runs = queryset if self.form.cleaned_data.get("archived") else queryset.filter(archived_at=None)
        return super().filter_queryset(runs.order_by("-created_at"))

    def without(self, names: Collection[str]) -> QuerySet[Run]:
        """Unordered, and as if the named filters let every run through. The others must be valid."""
        runs = self.queryset
        for name, value in self.form.cleaned_data.items():
            if name not in (*names, "sort"):
                runs = self.filters[name].filter(runs, value)
        return runs

    def search(self, runs: QuerySet[Run], name: str, value: str) -> QuerySet[Run]:
        runs = runs.alias(tags_text=Cast("tags", TextField()), id_text=Cast("id", TextField()))
        for word in value.split():
            anywhere = [(f"{column}__icontains", word) for column in _SEARCHED_COLUMNS]
            runs = runs.filter(Q(*anywhere, id_text__istartswith=word, _connector=Q.OR))
        return runs

    def tagged(self, runs: QuerySet[Run], name: str, value: str) -> QuerySet[Run]:
        return runs.filter(tags__contains=[value])

    def with_archived(self, runs: QuerySet[Run], name: str, value: str) -> QuerySet[Run]:
        return runs if value == "any" else runs.filter(archived_at__isnull=value == "false")

    def sorted_by(self, runs: QuerySet[Run], name: str, value: str) -> QuerySet[Run]:
        sign, column = ("-" if value.startswith("-") else ""), value.removeprefix("-")
        if column.startswith(CONFIG_PREFIX):
            runs = runs.alias(**_config_keys(column.removeprefix(CONFIG_PREFIX)))
            return runs.order_by(f"{sign}config_number", f"{sign}config_text", "-created_at")
        if column == "name":
            return runs.alias(lower_name=Lower("name")).order_by(f"{sign}lower_name", "-created_at")
        return runs.order_by(value) if column == "created_at" else runs.order_by(value, "-created_at")


def _config_keys(key: str) -> dict[str, Expression]:
    """Numbers sort as numbers, before anything else, which sorts as text."""
    value = Func(F("config"), Value(key), function="jsonb_object_field", output_field=JSONField())
    kind = Func(value, function="jsonb_typeof", output_field=CharField())
    number = Func(value, template="%(expressions)s::numeric", output_field=DecimalField())
    text = Func(F("config"), Value(key), function="jsonb_object_field_text", output_field=CharField())
    return {"config_number": Case(When(Exact(kind, "number"), then=number)), "config_text": Left(text, 200)}


class ChargeFilter(django_filters.FilterSet):
    month = django_filters.DateFilter(
        method="in_month",
        input_formats=["%Y-%m", "%Y-%m-%d"],
        error_messages={"invalid": "A month is written like 2026-01."},
        label="A calendar month (UTC), as 2026-01 or as any day in it",
    )

    def in_month(self, charges: QuerySet[Charge], name: str, value: date) -> QuerySet[Charge]:
        return charges.filter(month=value.replace(day=1))


class AuditFilter(django_filters.FilterSet):
    q = django_filters.CharFilter(method="search", max_length=200, label="Words of an entry, as its page shows it")
    action = django_filters.CharFilter(method="of_action", label="An action (run.stop) or its subject (run)")
    actor = django_filters.CharFilter(label="A username")

    def search(self, entries: QuerySet[AuditEntry], name: str, value: str) -> QuerySet[AuditEntry]:
        return entries.filter(*map(_audit_match, value.replace("·", " ").lower().split()))

    def of_action(self, entries: QuerySet[AuditEntry], name: str, value: str) -> QuerySet[AuditEntry]:
        return entries.filter(Q(action=value) | Q(action__startswith=f"{value}."))


def _audit_match(word: str) -> Q:
    actions = [action for action, verb in AUDIT_VERBS.items() if word in verb]
    found = Q(actor__icontains=word) | Q(action__icontains=word) | Q(action__in=actions) | Q(target__icontains=word)
    for text in _as_stored(word):
        found |= Q(detail__icontains=text)
    return found


def _as_stored(word: str) -> list[str]:
    """What the JSON of an entry's details may hold where the page shows this word."""
    texts = [json.dumps(word, ensure_ascii=False)[1:-1]]
    if word == "none":
        texts.append(": null")
    if re.fullmatch(r"\$?[0-9][0-9,]*(\.[0-9]+)?", word):
        amount = word.lstrip("$").replace(",", "")
        texts.append(f'"{amount}')
        if "." in amount:
            texts.append(f'"{amount.rstrip("0").rstrip(".")}"')
    return texts


@dataclass(frozen=True)
class Choice:
    facet: str
    value: str
    label: str
    # The results if this were the facet's only value, with the search and the other facets as they are.
    count: int
    chosen: bool


def facet_labels() -> dict[str, dict[str, str]]:
    return {"status": {str(status): label for status, label in CATALOG_STATUS_LABELS.items()}, **labels()}


class CatalogFilter:
    """Every word of the search must occur. Values of one facet widen the results; facets narrow them.

    The catalog is not a table, so this is no FilterSet.
    """

    def __init__(self, query: QueryDict, listings: list[Listing]) -> None:
        self._words = _words(query.get("q", ""))
        self.saved_only = query.get("saved", "").lower() in ("1", "true")
        self.chosen = {facet: _chosen(facet, query.getlist(facet)) for facet in CATALOG_FACETS}
        self._found = [row for row in listings if self._is_found(row)]

    def results(self) -> list[Listing]:
        return sorted(self._within(CATALOG_FACETS), key=self._rank)

    def choices(self, facet: str) -> list[Choice]:
        others = tuple(other for other in CATALOG_FACETS if other != facet)
        counts = Counter(value for row in self._within(others) for value in _facet_values(row, facet))
        named = facet_labels()[facet] | {value: value for value in self.unknown(facet)}
        return [Choice(facet, key, label, counts[key], key in self.chosen[facet]) for key, label in named.items()]

    def unknown(self, facet: str) -> list[str]:
        return [value for value in self.chosen[facet] if value not in facet_labels()[facet]]

    def _is_found(self, row: Listing) -> bool:
        text = _searched_text(row) if self._words else ""
        return (row.saved or not self.saved_only) and all(word in text for word in self._words)

    def _within(self, facets: tuple[str, ...]) -> list[Listing]:
        wanted = {facet: set(self.chosen[facet]) for facet in facets if self.chosen[facet]}
        return [row for row in self._found if all(wanted[facet] & set(_facet_values(row, facet)) for facet in wanted)]

    def _rank(self, row: Listing) -> tuple[int, int, str]:
        name = _words(f"{row.entry.name} {row.entry.family}")
        in_name = sum((word in name) + any(word in part for part in name) for word in self._words)
        in_name += name == self._words
        return -in_name, list(CatalogStatus).index(row.status), row.entry.name.casefold()


def _chosen(facet: str, values: list[str]) -> list[str]:
    """A value may also be given by its label."""
    keys = {text.casefold(): key for key, label in facet_labels()[facet].items() for text in (label, key)}
    return list(dict.fromkeys(keys.get(value.strip().casefold(), value) for value in values if value.strip()))


def _facet_values(row: Listing, facet: str) -> list[str]:
    entry = row.entry
    single = {"status": row.status, "task": entry.task, "project": entry.project.id, "category": entry.category}
    return entry.goals if facet == "goal" else [single[facet]]


def _searched_text(row: Listing) -> str:
    named = [
        labels()[facet][value] for facet in CATALOG_FACETS if facet != "status" for value in _facet_values(row, facet)
    ]
    return " ".join([row.entry.id, row.entry.name, row.entry.summary, *named]).casefold()


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.casefold())
