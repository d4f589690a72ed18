from collections.abc import Collection, Iterable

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
from django_filters.widgets import QueryArrayWidget

from runs.models import Run
from runs.protocol.vocabulary import RunKind, Status

VERDICTS = ("improved", "regressed", "inconclusive", "unavailable")
SORTABLE = ("created_at", "name", "status", "cost", "finished_at", "model_label")
CONFIG_PREFIX = "config."
_SEARCHED = ("name", "notes", "tags_text", "model_label", "environment_label", "algorithm_label")


def _choices(values: Iterable[str]) -> list[tuple[str, str]]:
    return [(str(value), str(value).capitalize()) for value in values]


def _check_sort(value: str) -> None:
    name = value.removeprefix("-")
    if name not in SORTABLE and not name.startswith(CONFIG_PREFIX):
        raise ValidationError(f"Sort by {', '.join(SORTABLE)} or config.KEY, after a minus sign for descending order.")


class RunFilter(django_filters.FilterSet):
    q = django_filters.CharFilter(method="search", max_length=200, label="Words in the name, id, labels, tags or notes")
    # This widget leaves out empty values, as the other filters do.
    status = django_filters.MultipleChoiceFilter(choices=_choices(Status), distinct=False, widget=QueryArrayWidget)
    kind = django_filters.ChoiceFilter(choices=_choices(RunKind))
    verdict = django_filters.ChoiceFilter("evidence__verdict", choices=_choices(VERDICTS), label="Verdict")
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
        label=f"One of {', '.join(SORTABLE)} or config.KEY. A leading minus sign reverses the order",
    )

    class Meta:
        model = Run
        fields: list[str] = []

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
            anywhere = [(f"{column}__icontains", word) for column in _SEARCHED]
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
