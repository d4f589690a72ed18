"""Records what a run was scored and trained on, for the verdicts of the runs that come after it."""

from uuid import UUID

from django.db import connection, transaction
from django.db.models import Exists, F, OuterRef

from runs.evidence.looks import looks_taken
from runs.evidence.task_text import Asked, Template, key_of, text_key
from runs.models import Look, LookKey, PhaseTally, Run, TrainingRecord
from runs.protocol.manifest import JobManifest
from runs.protocol.text import loosely
from runs.protocol.vocabulary import Phase, RunKind
from runs.queries.looks import environment_of
from runs.queries.texts import asked_in
from runs.queries.training import training_of, weights_of

SAMPLED_ATTEMPTS = 1000


def sealing_lock(run_id: UUID | str) -> str:
    """The name of the advisory lock that is held while a run's rows are read for its record, or are being removed."""
    return f"heldout: seal {UUID(str(run_id))}"


@transaction.atomic
def note_looks(run: Run) -> None:
    """Of this run, and of the team's others that have shown an evaluation and are not sealed: a score that was seen
    counts, even if its run never ends. Call it before sealing begins, so that runs which end at once see each other."""
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_advisory_xact_lock(hashtextextended(%s, 0))", [f"heldout: looks {run.team_id}"])
    evaluated = Exists(PhaseTally.objects.filter(run=OuterRef("pk"), phase=Phase.EVALUATION))
    unsealed = Run.with_deleted.filter(evaluated, team=run.team_id, concluded_at=None, evidence=None)
    runs = Run.with_deleted.filter(pk__in=[run.pk, *unsealed.values_list("pk", flat=True)])
    for each in runs.exclude(look__events=F("events_accepted")):
        note_look(each)


def keep_training(run: Run, job: JobManifest | None = None) -> TrainingRecord:
    """Call once its ingestion has ended, and before any of its rows or traces are removed."""
    record = training_of(run, job)
    record.weights = sorted({*record.weights, *weights_of(run)})
    TrainingRecord.objects.bulk_create(
        [record], update_conflicts=True, unique_fields=["run"], update_fields=["weights"]
    )
    return record


def note_look(run: Run) -> None:
    scored = run.attempts.filter(phase__in=[Phase.BASELINE, Phase.EVALUATION]).exclude(outcome=None)
    # A smaller held-out set is usually the start of a larger one, in one of these two orders.
    firsts = (scored.order_by(order).values_list("seq", flat=True)[:SAMPLED_ATTEMPTS] for order in ("seq", "task_id"))
    managed = run.kind == RunKind.MANAGED
    sample = list(asked_in(scored.filter(seq__in={seq for first in firsts for seq in first}), traces=not managed))
    if not sample:
        return
    steps = set(scored.filter(phase=Phase.EVALUATION).values_list("step", flat=True).distinct())
    texts = _text_keys(sample)
    facts = {"count": looks_taken(steps, run.final_step), "events": run.events_accepted, "has_text": bool(texts)}
    look, _ = Look.objects.update_or_create(run=run, defaults=facts | {"environment": environment_of(run.spec)})
    look.keys.all().delete()
    ids = {key_of("id", asked.task_id) for asked in sample}
    LookKey.objects.bulk_create(LookKey(look=look, key=key, is_id=key in ids) for key in ids | texts)


def _text_keys(sample: list[Asked]) -> set[int]:
    """A task is the same under another id if its text is, and under another template if its id and question are.

    Empty if the texts tell the tasks apart no better than a game's opening does.
    """
    tasks = {asked.task_id: asked for asked in sample if asked.texts}.values()
    if 2 * len({asked.texts[0] for asked in tasks}) <= len({asked.task_id for asked in sample}):
        return set()
    template, keys = Template(tasks), set()
    for asked in tasks:
        questions = filter(None, (asked.task, template.question(asked)))
        keys |= {key_of("question", asked.task_id, loosely(question)) for question in questions}
        keys |= {text_key(text) for text in asked.texts}
    return keys
