import django_filters
from django.db.models import Exists, OuterRef, Q, QuerySet
from django.db.models.fields.json import KT

from runs.models import Attempt, Trace
from runs.protocol.vocabulary import Outcome, Phase

IN_PROGRESS = "in_progress"


class AttemptFilter(django_filters.FilterSet):
    phase = django_filters.ChoiceFilter(choices=[(phase.value, phase.capitalize()) for phase in Phase])
    outcome = django_filters.ChoiceFilter(
        choices=[*((outcome.value, outcome.capitalize()) for outcome in Outcome), (IN_PROGRESS, "In progress")],
        method="with_outcome",
    )
    q = django_filters.CharFilter(method="search", max_length=200, label="Text in the task's id, task or message")
    task_id = django_filters.CharFilter(strip=False)
    step = django_filters.NumberFilter(min_value=0, decimal_places=0, max_digits=19)
    harness = django_filters.CharFilter(strip=False)

    class Meta:
        model = Attempt
        fields: list[str] = []

    def with_outcome(self, attempts: QuerySet[Attempt], name: str, value: str) -> QuerySet[Attempt]:
        return attempts.filter(outcome=None if value == IN_PROGRESS else value)

    def search(self, attempts: QuerySet[Attempt], name: str, value: str) -> QuerySet[Attempt]:
        # A list shows the trace's text for a task that has no other.
        traced = Trace.objects.filter(attempt=OuterRef("pk")).filter(
            Q(content__input__icontains=value) | Q(content__messages__icontains=value)
        )
        return attempts.alias(task_text=KT("grading__task")).filter(
            Q(task_id__icontains=value)
            | Q(task_text__icontains=value)
            | Q(message__icontains=value)
            | Q(Exists(traced), has_trace=True, task_text__isnull=True)
        )
