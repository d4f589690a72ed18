"""Search, filters, order and paging of a run's attempts, for the pages and the API."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import django_filters
from django import forms
from django.core import signing
from django.core.exceptions import ValidationError
from django.db.models import BooleanField, Expression, F, FloatField, Func, Q, QuerySet, Value
from django.db.models.fields.json import KT
from django.db.models.functions import Cast
from django.db.models.lookups import IsNull

from console.filters import choices_of
from console.paging import Page
from runs.models import Attempt, Run
from runs.models.attempt import usage_count
from runs.protocol.events import Usage
from runs.protocol.vocabulary import Outcome, Phase
from runs.queries.search import Search
from teams.refusals import Refused

IN_PROGRESS = "in_progress"
PART_PREFIX = "reward_parts."
_KEYS: dict[str, Expression | F] = {
    **{name: F(name) for name in ("seq", "reward", "step", "duration_ms")},
    **{name: usage_count(name) for name in Usage.model_fields},
    "truncated": Cast(KT("grading__truncated"), BooleanField()),
}
_ORDERS = f"{', '.join(_KEYS)} or {PART_PREFIX}NAME"
# An attempt's value of the list's key, and its `seq`.
Place = tuple[Any, int]


def _part_score(name: str) -> Cast:
    return Cast(Func(F("reward_parts"), Value(name), function="jsonb_object_field_text"), FloatField())


def _check_ordering(value: str) -> None:
    name = value.removeprefix("-")
    if name not in _KEYS and not name.startswith(PART_PREFIX):
        raise ValidationError(f"Order by {_ORDERS}, after a minus sign for descending order.")


class Listing:
    """Attempts by one key and then by arrival. Those that have no value come last, whichever the direction.

    It is read in stretches that an index can each start from, since thousands of attempts may share one reward.
    """

    def __init__(self, attempts: QuerySet[Attempt], ordering: str) -> None:
        self.ordering, self._name, self._descending = ordering, ordering.removeprefix("-"), ordering.startswith("-")
        key = _KEYS.get(self._name) or _part_score(self._name.removeprefix(PART_PREFIX))
        self._attempts = attempts.annotate(key=key)
        self._key = key

    def place_of(self, run: Run, seq: int) -> Place:
        key = seq if self._name == "seq" else run.attempts.filter(seq=seq).values_list(self._key, flat=True).first()
        return key, seq

    def beyond(self, place: Place | None, count: int, *, backwards: bool = False) -> list[Attempt]:
        """The nearest first. With no place, from the start of the list, or `backwards` from its end."""
        found: list[Attempt] = []
        for stretch in self._stretches(place, backwards):
            if len(found) < count:
                found += stretch[: count - len(found)]
        return found

    def page(self, cursor: str | None, size: int) -> Page[Attempt]:
        try:
            place = self._signer.unsign_object(cursor) if cursor else None
        except signing.BadSignature:
            raise Refused("This cursor is not from this list. Start again from the first page.", "cursor") from None
        found = self.beyond(place, size + 1)
        return Page(found[:size], self.cursor_after(found[size - 1]) if len(found) > size else None)

    def cursor_after(self, attempt: Attempt) -> str:
        return self._signer.sign_object([vars(attempt)["key"], attempt.seq])

    @property
    def _signer(self) -> signing.Signer:
        return signing.Signer(salt=f"attempts {self.ordering}")

    def _stretches(self, place: Place | None, backwards: bool) -> Iterator[QuerySet[Attempt]]:
        sign, further = ("-", "lt") if self._descending != backwards else ("", "gt")
        by_arrival = self._attempts.order_by(f"{sign}seq")
        rest = by_arrival.filter(**{f"seq__{further}": place[1]}) if place else by_arrival
        if self._name == "seq":
            yield rest
            return
        # The index of lengths leaves out attempts that report no usage.
        has_value = Q(key__isnull=False) & (Q(usage__isnull=False) if self._name in Usage.model_fields else Q())
        valued = self._attempts.filter(has_value).order_by(f"{sign}key", f"{sign}seq")
        if place and place[0] is not None:
            yield rest.filter(has_value, key=place[0])
            yield valued.filter(**{f"key__{further}": place[0]})
        elif not (place or backwards):
            yield valued
        else:
            yield rest.filter(key=None)
            yield from [valued] if backwards else []
            return
        yield from [] if backwards else [by_arrival.filter(key=None)]


def _count(field: str, lookup: str, label: str) -> django_filters.NumberFilter:
    return django_filters.NumberFilter(field, lookup, label=label, min_value=0, decimal_places=0, max_digits=19)


class _ScoreFilter(django_filters.NumberFilter):
    field_class = forms.FloatField

    def get_max_validator(self) -> None:
        return None


class _FilterForm(forms.Form):
    def clean(self) -> None:
        given = self.cleaned_data
        if not given.get("part") and (given.get("min_part"), given.get("max_part")) != (None, None):
            self.add_error("part", "Name the part of the reward whose score to filter by.")


class AttemptFilter(django_filters.FilterSet):
    q = django_filters.CharFilter(
        method="searched", max_length=200, label="A phrase in a prompt, reply or tool output, or in the task's id"
    )
    phase = django_filters.ChoiceFilter(choices=choices_of(Phase))
    outcome = django_filters.ChoiceFilter(
        choices=[*choices_of(Outcome), (IN_PROGRESS, "In progress")], method="with_outcome"
    )
    task_id = django_filters.CharFilter(strip=False, label="Task")
    environment = django_filters.CharFilter(strip=False, label="Environment")
    harness = django_filters.CharFilter(strip=False, label="Harness")
    group = django_filters.CharFilter(strip=False, label="Group")
    step = _count("step", "exact", "Step")
    min_step = _count("step", "gte", "Step from")
    max_step = _count("step", "lte", "Step up to")
    min_reward = _ScoreFilter("reward", "gte", label="Reward from")
    max_reward = _ScoreFilter("reward", "lte", label="Reward up to")
    min_completion_tokens = _count("length", "gte", "Tokens out from")
    max_completion_tokens = _count("length", "lte", "Tokens out up to")
    truncated = django_filters.ChoiceFilter(
        choices=[("true", "Yes"), ("false", "No")], method="with_truncation", label="Cut off", empty_label="Either"
    )
    part = django_filters.CharFilter(method="with_part", strip=False, label="Reward part")
    min_part = _ScoreFilter("part_score", "gte", label="Part's score from")
    max_part = _ScoreFilter("part_score", "lte", label="Part's score up to")
    ordering = django_filters.CharFilter(
        method="unchanged", validators=[_check_ordering], label=f"One of {_ORDERS}. A leading minus sign reverses it"
    )
    sort = django_filters.ChoiceFilter(
        choices=choices_of(["seq", "-seq"]), method="unchanged", label="Order of arrival, if there is no `ordering`"
    )

    class Meta:
        form = _FilterForm

    def __init__(self, data: Any, run: Run) -> None:
        super().__init__(data, run.attempts.all())
        self._run = run

    @cached_property
    def search(self) -> Search | None:
        return Search(self._run, phrase) if (phrase := self.form.cleaned_data["q"]) else None

    @cached_property
    def listing(self) -> Listing:
        return Listing(self.qs, self.form.cleaned_data["ordering"] or self.form.cleaned_data["sort"] or "seq")

    def filter_queryset(self, queryset: QuerySet[Attempt]) -> QuerySet[Attempt]:
        return self.without()

    def without(self, *names: str) -> QuerySet[Attempt]:
        given = {name: value for name, value in self.form.cleaned_data.items() if name not in names}
        attempts = self.queryset.alias(length=_KEYS["completion_tokens"], part_score=_part_score(given["part"]))
        if (given["min_completion_tokens"], given["max_completion_tokens"]) != (None, None):
            attempts = attempts.filter(usage__isnull=False)
        for name, value in given.items():
            attempts = self.filters[name].filter(attempts, value)
        return attempts

    def searched(self, attempts: QuerySet[Attempt], name: str, value: str) -> QuerySet[Attempt]:
        return self.search.within(attempts) if self.search else attempts

    def with_outcome(self, attempts: QuerySet[Attempt], name: str, value: str) -> QuerySet[Attempt]:
        return attempts.filter(outcome=None if value == IN_PROGRESS else value)

    def with_truncation(self, attempts: QuerySet[Attempt], name: str, value: str) -> QuerySet[Attempt]:
        if value == "true":
            return attempts.filter(grading__truncated=True)
        return attempts.alias(cut_off=_KEYS["truncated"]).filter(Q(cut_off=False) | Q(cut_off=None))

    def with_part(self, attempts: QuerySet[Attempt], name: str, value: str) -> QuerySet[Attempt]:
        return attempts.filter(IsNull(_part_score(value), False))

    def unchanged(self, attempts: QuerySet[Attempt], name: str, value: str) -> QuerySet[Attempt]:
        return attempts
