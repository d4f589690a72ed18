"""What a run's weights were trained on, in it and in the runs that they came from, and whether that was held out."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from django.db.models import Q

from runs.evidence.record import Leak
from runs.evidence.task_text import TaskText, Template, key_of, text_key
from runs.models import Output, Run, TrainingRecord
from runs.protocol.manifest import JobManifest
from runs.protocol.vocabulary import Phase, RunKind
from runs.queries.access import ancestors
from runs.queries.results import BATCH
from runs.queries.texts import task_texts

if TYPE_CHECKING:
    from numpy.typing import NDArray

# Not a trainer's other files, such as `training_args.bin` and `rng_state.pth`, which unrelated runs have in common.
_WEIGHTS = Q(
    size__gt=0,
    path__iregex=r"\.(safetensors|gguf|ckpt)$|(model|adapter|weights|lora|policy|checkpoint)[^/]*\.(bin|pt|pth)$",
)
TEMPLATE_SAMPLE = 2000
LISTED_TASKS = 20
_KEYS = "<i8"


def training_of(run: Run, job: JobManifest | None = None) -> TrainingRecord:
    """The one that was kept, or else one made from the run's rows. `job` is for a run that is not sealed yet."""
    import numpy as np

    if kept := TrainingRecord.objects.filter(run=run).first():
        return kept
    if hasattr(run, "evidence") and run.evidence.manifest:
        job = JobManifest.model_validate(run.evidence.manifest)
    sources = {*_makers_of(run, _given_files(run, job)), *filter(None, [run.parent_id])}
    tasks = np.unique(np.fromiter(_trained_keys(run, job), _KEYS)).tobytes()
    return TrainingRecord(run=run, tasks=tasks, weights=sorted(weights_of(run)), sources=sorted(map(str, sources)))


def weights_of(run: Run) -> set[str]:
    """The hashes of the weight files that the run made, without those that it was given."""
    return set(run.outputs.filter(_WEIGHTS).values_list("sha256", flat=True)) - _given_files(run)


def leaks_of(run: Run, own: TrainingRecord) -> list[Leak]:
    """The evaluation's tasks that this run trained on, or a run that its weights came from."""
    import numpy as np

    evaluated = run.attempts.filter(phase=Phase.EVALUATION).values("task_id")
    trained = {record.run_id: np.frombuffer(record.tasks, _KEYS) for record in _lineage(own) if len(record.tasks)}
    if not trained or not evaluated.exists():
        return []
    held_out = run.attempts.filter(phase__in=[Phase.BASELINE, Phase.EVALUATION], task_id__in=evaluated)
    found = _matches(task_texts(held_out), np.unique(np.concatenate(list(trained.values()))))
    count = evaluated.distinct().count() if found else 0
    resumed, leaks = {run.id, *(each.id for each in ancestors(run, deleted=True))}, []
    for run_id, keys in trained.items():
        leaked = {
            task_id
            for key in np.intersect1d(keys, np.fromiter(found, _KEYS)).tolist()
            for task_id in _identified(key, found[key], count, same_ids=run_id in resumed)
        }
        if leaked:
            leaks.append(Leak(run_id=str(run_id), tasks=len(leaked), task_ids=sorted(leaked)[:LISTED_TASKS]))
    return leaks


def _matches(attempts: Iterator[TaskText], trained: "NDArray[Any]") -> dict[int, dict[str, TaskText]]:
    """For each key that was trained on, the held-out tasks that have it."""
    found: dict[int, dict[str, TaskText]] = defaultdict(dict)
    while batch := list(islice(attempts, BATCH)):
        keyed = [(key, item) for item in batch for key in _keys(item)]
        nearest = trained.take(trained.searchsorted([key for key, _ in keyed]), mode="clip").tolist()
        for (key, item), other in zip(keyed, nearest, strict=True):
            if key == other:
                found[key].setdefault(item.task_id, item)
    return found


def _identified(key: int, tasks: dict[str, TaskText], held_out: int, *, same_ids: bool) -> Iterable[str]:
    """The tasks that this key identifies. A text that different tasks share, such as a game's opening, names none."""
    first = next(iter(tasks))
    if key == key_of("id", first):
        # Row numbers say nothing of an unrelated run's tasks.
        return tasks if same_ids or not first.isdecimal() else ()
    alike = len({(item.expected, *map(text_key, item.texts)) for item in tasks.values()}) == 1
    return tasks if alike and len(tasks) <= max(held_out // 2, 2) else ()


def _keys(item: TaskText) -> list[int]:
    return [key_of("id", item.task_id), *map(text_key, item.texts)]


def _trained_keys(run: Run, job: JobManifest | None) -> Iterator[int]:
    yield from (key_of("id", task_id) for stage in (job.stages if job else []) for task_id in stage.task_ids)
    # A recipe's `task` is all of the task, whereas its prompt may be the same for many.
    attempts = task_texts(run.attempts.filter(phase=Phase.TRAINING), traces=job is None and run.kind != RunKind.MANAGED)
    sample = list(islice(attempts, TEMPLATE_SAMPLE))
    template = Template(sample)
    for item in chain(sample, attempts):
        yield from _keys(item)
        if question := template.question(item):
            yield text_key(question)


def _lineage(own: TrainingRecord) -> Iterator[TrainingRecord]:
    seen, records = {str(own.run_id)}, [own]
    while records:
        yield (record := records.pop())
        records += map(training_of, Run.with_deleted.filter(pk__in=set(record.sources) - seen))
        seen.update(record.sources)


def _given_files(run: Run, job: JobManifest | None = None) -> set[str]:
    """By hash. A job hashes a candidate itself, so one from a folder or the hub is among them."""
    hashes = set(job.candidate.files.values()) if job and job.candidate else set()
    if run.spec:
        spec = run.specification
        hashes |= {
            file.sha256 for files in (spec.resume or [], *(item.files for item in spec.inputs)) for file in files
        }
    return hashes


def _makers_of(run: Run, hashes: set[str]) -> set[Any]:
    """The team's runs that made any of these files as weights, under whatever name they have come back."""
    if not hashes:
        return set()
    earlier = Q(run__team=run.team_id, run__created_at__lt=run.created_at)
    recorded = TrainingRecord.objects.filter(earlier, weights__has_any_keys=list(hashes))
    # A file can be stored after its run was sealed, and a run that an earlier version sealed has no record.
    holders = Run.with_deleted.filter(pk__in=Output.objects.filter(earlier, _WEIGHTS, sha256__in=hashes).values("run"))
    return {*recorded.values_list("run_id", flat=True), *(each.id for each in holders if weights_of(each) & hashes)}
