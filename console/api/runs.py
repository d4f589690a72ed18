"""Runs: listing, previewing, launching and controlling."""

from collections.abc import Mapping
from decimal import Decimal
from functools import cached_property
from typing import Any
from uuid import UUID

from django.db.models import QuerySet
from drf_spectacular.utils import (
    OpenApiExample,
    OpenApiParameter,
    PolymorphicProxySerializer,
    extend_schema,
    extend_schema_field,
)
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from console.api.base import ApiView, ListView, MoneyField
from console.api.deletion import DeleteView
from console.api.problems import FieldProblemSerializer
from console.filters import RunFilter
from recipes.actions.conclude import conclude_for_answer
from recipes.actions.launch import launch, resume
from recipes.queries.preview import CHANGED_SHARE, preview
from recipes.requests import (
    Annotations,
    CandidateLaunch,
    CommandLaunch,
    ExternalLaunch,
    Limits,
    RecipeLaunch,
    SelfReportedLaunch,
)
from runs.actions.launch import annotate, raise_limits
from runs.actions.status import release, request_stop
from runs.models import PhaseTally, Run
from runs.protocol.spec import money_text
from runs.protocol.vocabulary import Phase, RunKind, Status, StopReason
from runs.queries.access import get_run, line_cost, runs_of
from runs.queries.attention import concerns_of, flags_of, unfinished_runs
from runs.queries.clusters import successor_of
from runs.queries.comparison import original_trust
from runs.queries.progress import seconds_left, tallies_of
from runs.queries.workers import waiting_for
from teams.models import Role
from teams.validation import validated

# A column that a launch can set is returned without being declared here. Other columns stay private.
_LAUNCH_COLUMNS = [field.name for field in Run._meta.concrete_fields if field.name in SelfReportedLaunch.model_fields]
_EMPTY_TALLY = PhaseTally()
_LAUNCH_KINDS: list[Any] = [RecipeLaunch, CommandLaunch, ExternalLaunch, CandidateLaunch]
LAUNCH = PolymorphicProxySerializer("Launch", _LAUNCH_KINDS, resource_type_field_name=None, many=False)
LAUNCH_EXAMPLES = [
    OpenApiExample("A recipe", {"recipe": "arithmetic-135m", "spending_limit": "1.00"}, request_only=True),
    OpenApiExample("A command", {"command": ["echo", "hello"], "spending_limit": "1.00"}, request_only=True),
    OpenApiExample("An external run", {"external": True}, request_only=True),
]
IDEMPOTENCY_KEY = OpenApiParameter(
    "Idempotency-Key",
    location=OpenApiParameter.HEADER,
    description="With a key that the team has used before: the same run, or 409 if the body differs.",
)


class TallySerializer(serializers.Serializer):
    attempts = serializers.IntegerField(help_text="Completions.")
    passed = serializers.IntegerField()
    failed = serializers.IntegerField()
    scored = serializers.IntegerField()
    errors = serializers.IntegerField()  # type: ignore[assignment]
    in_progress = serializers.IntegerField()
    pass_rate = serializers.FloatField(allow_null=True, help_text="passed / (passed + failed)")
    mean_reward = serializers.FloatField(allow_null=True)


class CheckpointTallySerializer(TallySerializer):
    """The figures of the last checkpoint that was scored."""

    step = serializers.IntegerField(allow_null=True, help_text="Null for attempts with no step, which come last.")
    earlier_attempts = serializers.IntegerField(help_text="Completions at earlier steps, which the figures leave out.")
    mixed = serializers.BooleanField(help_text="The counts may not be the last checkpoint's, so both rates are null.")


class EventCountsSerializer(serializers.Serializer):
    accepted = serializers.IntegerField(source="events_accepted")
    duplicates = serializers.IntegerField(source="events_duplicate")
    rejected = serializers.IntegerField(source="events_rejected")


class PhasesSerializer(serializers.Serializer):
    baseline = TallySerializer()
    training = TallySerializer()
    validation = CheckpointTallySerializer(required=False, help_text="Only if the run reported any.")
    evaluation = CheckpointTallySerializer()

    def to_representation(self, run: Run) -> dict[str, Any]:
        # A phase that has reported nothing has counts of 0 and null rates.
        tallies = tallies_of(run)
        return {
            phase: field.to_representation(tallies.get(phase, _EMPTY_TALLY))
            for phase, field in self.fields.items()
            if field.required or phase in tallies
        }


class FlagSerializer(serializers.Serializer):
    code = serializers.CharField()
    message = serializers.CharField()


class RunSerializer(serializers.ModelSerializer):
    id = serializers.UUIDField()
    name = serializers.CharField()
    kind = serializers.ChoiceField(list(RunKind))
    status = serializers.ChoiceField(list(Status))
    reason = serializers.CharField(
        allow_null=True, help_text=f"Of a stopped run: {', '.join(StopReason)}. Of a failed or lost one: a sentence."
    )
    exit_code = serializers.IntegerField(allow_null=True)
    waiting_for = serializers.SerializerMethodField()
    flags = serializers.SerializerMethodField()
    verdict = serializers.SerializerMethodField()
    original_trust = serializers.SerializerMethodField()
    cost = MoneyField(allow_null=True)
    line_cost = serializers.SerializerMethodField()
    spending_limit = MoneyField(allow_null=True)
    time_limit = serializers.IntegerField(allow_null=True)
    idle_timeout = serializers.IntegerField(allow_null=True)
    price_per_hour = MoneyField(allow_null=True)
    seconds_left = serializers.SerializerMethodField()
    events = EventCountsSerializer(source="*")
    results_lost = serializers.IntegerField(help_text="Rejected, lost or late events that may be held-out results.")
    phases = PhasesSerializer(source="*")
    plan = serializers.DictField(
        child=serializers.IntegerField(), help_text=f"The attempts expected, by phase: {', '.join(Phase)}."
    )
    log_size = serializers.IntegerField()
    pruned = serializers.ListField(child=serializers.ChoiceField(["log", "traces"]), help_text="Removed by retention.")
    config = serializers.DictField()
    tags = serializers.ListField(child=serializers.CharField())
    notes = serializers.CharField()
    request = serializers.DictField(help_text="The launch body. Post it again to clone the run.")
    provenance = serializers.DictField()
    resumes = serializers.UUIDField(source="parent_id", allow_null=True, help_text="The run that this one resumes.")
    resumed_as = serializers.SerializerMethodField()
    worker = serializers.UUIDField(source="worker_id", allow_null=True)
    created_by = serializers.CharField(source="created_by.username", allow_null=True)
    created_at = serializers.DateTimeField()
    started_at = serializers.DateTimeField(allow_null=True)
    finished_at = serializers.DateTimeField(allow_null=True)
    released_at = serializers.DateTimeField(allow_null=True, help_text="When its slot and reserved money were freed.")
    ingested_at = serializers.DateTimeField(allow_null=True, help_text="When its last event, log and output had come.")
    concluded_at = serializers.DateTimeField(allow_null=True, help_text="When its evidence was sealed.")
    archived_at = serializers.DateTimeField(allow_null=True)

    class Meta:
        model = Run
        extra_kwargs = {name: {"required": True} for name in _LAUNCH_COLUMNS}

    def get_field_names(self, declared_fields: Mapping[str, Any], info: Any) -> list[str]:
        return list(dict.fromkeys([*declared_fields, *_LAUNCH_COLUMNS]))

    def get_waiting_for(self, run: Run) -> str | None:
        return waiting_for(run)

    @extend_schema_field(FlagSerializer(many=True))
    def get_flags(self, run: Run) -> Any:
        return [vars(flag) for flag in flags_of(run)]

    def get_verdict(self, run: Run) -> str | None:
        """The comparison's verdict; null until the evidence is sealed."""
        return run.evidence.comparison["verdict"] if hasattr(run, "evidence") else None

    def get_original_trust(self, run: Run) -> str | None:
        """Of an imported run: `verified` or `self_reported`, as its own console had it."""
        return original_trust(run)

    @extend_schema_field(MoneyField(allow_null=True, help_text="Of this run and all that it resumes."))
    def get_line_cost(self, run: Run) -> str | None:
        cost = line_cost(run)
        return None if cost is None else money_text(cost)

    def get_resumed_as(self, run: Run) -> UUID | None:
        """The run that resumed this one by itself, when a cluster took its nodes away."""
        return successor_of(run)

    def get_seconds_left(self, run: Run) -> float | None:
        return seconds_left(run)


class EstimateSerializer(serializers.Serializer):
    seconds = serializers.FloatField()
    cost = MoneyField()
    price_per_hour = MoneyField()
    hardware = serializers.CharField(help_text="Where the speeds were measured.")
    finished_runs = serializers.IntegerField(help_text="How many it comes from. With none, the qualification does.")


class DetectableEffectSerializer(serializers.Serializer):
    difference = serializers.FloatField(allow_null=True, help_text="Null when the tasks are too few to detect any.")
    tasks = serializers.IntegerField()
    power = serializers.FloatField()
    changed_share = serializers.FloatField()
    look = serializers.IntegerField(help_text="Which look at these tasks the launch's last run would be.")
    assumption = serializers.CharField()


class MemorySerializer(serializers.Serializer):
    summary = serializers.CharField()
    fits = serializers.BooleanField(allow_null=True, help_text="By an estimate. Null when it is not known.")
    needed_bytes = serializers.IntegerField(allow_null=True, help_text="On the fullest GPU, or on a CPU worker.")
    available_bytes = serializers.IntegerField(allow_null=True)
    longest_sequence = serializers.IntegerField(allow_null=True, help_text="In tokens.")
    remedies = serializers.ListField(child=serializers.CharField(), help_text="Each would make it fit.")


class PreviewSerializer(serializers.Serializer):
    blockers = FieldProblemSerializer(many=True)
    notes = serializers.ListField(child=serializers.CharField())
    estimate = EstimateSerializer(allow_null=True)
    detectable_effect = DetectableEffectSerializer(allow_null=True)
    memory = MemorySerializer(allow_null=True, help_text="Null for a command or an external run.")
    reserves = MoneyField(allow_null=True)
    waiting_for = serializers.CharField(allow_null=True)


class AssumptionSerializer(serializers.Serializer):
    changed_share = serializers.DecimalField(
        max_digits=None,
        decimal_places=None,
        min_value=Decimal("0.001"),
        max_value=1,
        default=Decimal(str(CHANGED_SHARE)),
        help_text="The share of tasks assumed to change outcome.",
    )


class RunView(ApiView):
    """A route under `runs/ID/`."""

    @cached_property
    def run(self) -> Run:
        return get_run(self.member, self.kwargs["run_id"])

    def show(self, run: Run, status: int = 200) -> Response:
        """Reads the run again, since an action has usually just changed it."""
        return Response(RunSerializer(get_run(self.member, run.id)).data, status)


class Runs(ListView, RunView):
    """The team's runs, newest first."""

    queryset = Run.objects.none()
    serializer_class = RunSerializer
    filterset_class = RunFilter

    def get_queryset(self) -> QuerySet[Run]:
        return runs_of(self.member).defer("spec")

    @extend_schema(
        request=LAUNCH, responses={201: RunSerializer}, parameters=[IDEMPOTENCY_KEY], examples=LAUNCH_EXAMPLES
    )
    def post(self, request: Request) -> Response:
        """Launch a recipe, a command, an external run or an evaluation. The launch reserves its spending limit."""
        return self.show(launch(self.member, self.body, self.idempotency_key), 201)


class Preview(ApiView):
    write_role = Role.VIEWER

    @extend_schema(
        request=LAUNCH, responses=PreviewSerializer, parameters=[AssumptionSerializer], examples=LAUNCH_EXAMPLES
    )
    def post(self, request: Request) -> Response:
        """What a launch would cost, what it could detect and what stands in its way. Allocates nothing."""
        assumption = AssumptionSerializer(data=request.query_params)
        assumption.is_valid(raise_exception=True)
        changed_share = float(assumption.validated_data["changed_share"])
        return Response(PreviewSerializer(preview(self.member, self.body, changed_share)).data)


class Detail(DeleteView, RunView):
    @extend_schema(responses=RunSerializer)
    def get(self, request: Request, **path: Any) -> Response:
        return Response(RunSerializer(self.run).data)

    @extend_schema(request=Annotations, responses=RunSerializer)
    def patch(self, request: Request, **path: Any) -> Response:
        """Rename, tag, annotate or archive the run. Its evidence is untouched."""
        annotate(self.member, self.run, **validated(Annotations, self.body).model_dump())
        return self.show(self.run)


class Stop(RunView):
    @extend_schema(request=None, responses=RunSerializer)
    def post(self, request: Request, **path: Any) -> Response:
        """Stop a queued run at once, or ask a running one to stop. Asking again changes nothing."""
        request_stop(self.member, self.run)
        conclude_for_answer(self.run.id)
        return self.show(self.run)


class RaiseLimits(RunView):
    @extend_schema(request=Limits, responses=RunSerializer)
    def post(self, request: Request, **path: Any) -> Response:
        """Raise the spending limit or the time limit of a queued or running run."""
        raise_limits(self.member, self.run, **validated(Limits, self.body).model_dump())
        return self.show(self.run)


class Release(RunView):
    write_role = Role.OWNER

    @extend_schema(request=None, responses=RunSerializer)
    def post(self, request: Request, **path: Any) -> Response:
        """Free a lost run's slot and reserved money, on an owner's word that its processes are gone."""
        release(self.member, self.run)
        conclude_for_answer(self.run.id)
        return self.show(self.run)


class Resume(RunView):
    @extend_schema(request=Limits, responses={201: RunSerializer}, parameters=[IDEMPOTENCY_KEY])
    def post(self, request: Request, **path: Any) -> Response:
        """Start a new, linked run with this one's outputs. Limits left out are kept; a null `time_limit` is none."""
        return self.show(resume(self.member, self.run, self.body, self.idempotency_key), 201)


class ConcernSerializer(serializers.Serializer):
    run = serializers.UUIDField(source="run.id")
    name = serializers.CharField(source="run.name")
    status = serializers.ChoiceField(list(Status), source="run.status")
    message = serializers.CharField()


class Attention(ListView):
    """The runs that need attention, as on the home page."""

    serializer_class = ConcernSerializer
    filter_backends = ()

    def get_queryset(self) -> Any:
        return concerns_of(self.member, unfinished_runs(self.member))
