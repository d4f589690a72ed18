"""Records what a run was scored and trained on, for the verdicts of the runs that come after it."""

from uuid import UUID

from django.db import transaction
from django.db.models import Exists, F, OuterRef

from runs.actions.locks import advisory_lock
from runs.evidence.looks import looks_taken
from runs.evidence.task_text import TaskText, Template, key_of, text_key
from runs.models import Look, LookKey, PhaseTally, Run, TrainingRecord
from runs.protocol.manifest import JobManifest
from runs.protocol.text import loosely
from runs.protocol.vocabulary import Phase, RunKind
from runs.queries.looks import environment_of
from runs.queries.texts import task_texts
from runs.queries.training import training_of, weights_of

SAMPLED_ATTEMPTS = 1000


def lock_sealing(run_id: UUID | str, *, wait: bool = True) -> bool:
    """Held while a run's rows are read for its record, or are being removed. Returns whether it was taken."""
    return advisory_lock(f"heldout: seal {UUID(str(run_id))}", wait=wait)


@transaction.atomic
def record_looks(run: Run) -> None:
    """Records the looks of this run, and of the team's unsealed runs that have reported an evaluation.

    A score that was seen counts, even if its run never ends. Call it before sealing begins, so that runs which end
    together see each other.
    """
    advisory_lock(f"heldout: looks {run.team_id}")
    evaluated = Exists(PhaseTally.objects.filter(run=OuterRef("pk"), phase=Phase.EVALUATION))
    unsealed = Run.with_deleted.filter(evaluated, team=run.team_id, concluded_at=None, evidence=None)
    runs = Run.with_deleted.filter(pk__in=[run.pk, *unsealed.values_list("pk", flat=True)])
    for each in runs.exclude(look__events=F("events_accepted")):
        record_look(each)


def record_training(run: Run, job: JobManifest | None = None) -> TrainingRecord:
    """Call once its ingestion has ended, and before any of its rows or traces are removed."""
    record = training_of(run, job)
    record.weights = sorted({*record.weights, *weights_of(run)})
    TrainingRecord.objects.bulk_create(
        [record], update_conflicts=True, unique_fields=["run"], update_fields=["weights"]
    )
    return record


def record_look(run: Run) -> None:
    scored = run.attempts.filter(phase__in=[Phase.BASELINE, Phase.EVALUATION]).exclude(outcome=None)
    # A guard cannot make a run `improved`, so one that every run shares must not make each test stricter.
    guards = (run.spec or {}).get("job", {}).get("recipe", {}).get("guards", [])
    scored = scored.exclude(environment__in=[each["name"] for each in guards])
    # A smaller held-out set is usually the start of a larger one, in one of these two orders.
    firsts = (scored.order_by(order).values_list("seq", flat=True)[:SAMPLED_ATTEMPTS] for order in ("seq", "task_id"))
    managed = run.kind == RunKind.MANAGED
    sample = list(task_texts(scored.filter(seq__in={seq for first in firsts for seq in first}), traces=not managed))
    if not sample:
        return
    steps = set(scored.filter(phase=Phase.EVALUATION).values_list("step", flat=True).distinct())
    texts = _text_keys(sample)
    # A recipe evaluates once, though validation may choose another step than the last.
    count = looks_taken(steps, None if managed else run.final_step)
    facts = {"count": count, "events": run.events_accepted, "has_text": bool(texts)}
    look, _ = Look.objects.update_or_create(run=run, defaults=facts | {"environment": environment_of(run.spec)})
    look.keys.all().delete()
    ids = {key_of("id", item.task_id) for item in sample}
    LookKey.objects.bulk_create(LookKey(look=look, key=key, is_id=key in ids) for key in ids | texts)


def _text_keys(sample: list[TaskText]) -> set[int]:
    """A task is the same under another id if its text is, and under another template if its id and question are.

    Empty if most tasks share their text, as when every game has the same opening.
    """
    tasks = {item.task_id: item for item in sample if item.texts}.values()
    if 2 * len({item.texts[0] for item in tasks}) <= len({item.task_id for item in sample}):
        return set()
    template, keys = Template(tasks), set()
    for item in tasks:
        questions = filter(None, (item.task, template.question(item)))
        keys |= {key_of("question", item.task_id, loosely(question)) for question in questions}
        keys |= {text_key(text) for text in item.texts}
    return keys
