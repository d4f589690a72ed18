from typing import Any

from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from console.api.fields import MoneyField
from runs.models import PhaseTally, Run
from runs.protocol.billing import money_text
from runs.protocol.vocabulary import Phase, RunKind, Status, StopReason
from runs.queries.comparison import original_trust
from runs.queries.flags import flags_of
from runs.queries.lineage import line_cost
from runs.queries.progress import seconds_left, tallies_of
from runs.queries.workers import waiting_for

_NOTHING = PhaseTally()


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
            phase: field.to_representation(tallies.get(phase, _NOTHING))
            for phase, field in self.fields.items()
            if field.required or phase in tallies
        }


class FlagSerializer(serializers.Serializer):
    code = serializers.CharField()
    message = serializers.CharField()


class RunSerializer(serializers.Serializer):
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
    task_target = serializers.IntegerField(allow_null=True)
    final_step = serializers.IntegerField(allow_null=True)
    log_size = serializers.IntegerField()
    pruned = serializers.ListField(child=serializers.ChoiceField(["log", "traces"]), help_text="Removed by retention.")
    model_label = serializers.CharField(allow_null=True)
    environment_label = serializers.CharField(allow_null=True)
    algorithm_label = serializers.CharField(allow_null=True)
    config = serializers.DictField()
    tags = serializers.ListField(child=serializers.CharField())
    notes = serializers.CharField()
    request = serializers.DictField(help_text="The launch body. Post it again to clone the run.")
    provenance = serializers.DictField()
    resumes = serializers.UUIDField(source="parent_id", allow_null=True, help_text="The run that this one resumes.")
    worker = serializers.UUIDField(source="worker_id", allow_null=True)
    created_by = serializers.CharField(source="created_by.username", allow_null=True)
    created_at = serializers.DateTimeField()
    started_at = serializers.DateTimeField(allow_null=True)
    finished_at = serializers.DateTimeField(allow_null=True)
    released_at = serializers.DateTimeField(allow_null=True, help_text="When its slot and reserved money were freed.")
    ingested_at = serializers.DateTimeField(allow_null=True, help_text="When its last event, log and output had come.")
    concluded_at = serializers.DateTimeField(allow_null=True, help_text="When its evidence was sealed.")
    archived_at = serializers.DateTimeField(allow_null=True)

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

    def get_seconds_left(self, run: Run) -> float | None:
        return seconds_left(run)
