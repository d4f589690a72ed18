from dataclasses import dataclass
from decimal import Decimal
from uuid import UUID

from django.db.models import QuerySet

from recipes.definition import Recipe
from recipes.models import ManagedRun, Qualification
from recipes.needs import unmet_need
from recipes.queries.harnesses import harness_obstacle, has_harnesses
from recipes.runtime import TRAINING_LABEL
from runs.models import Run, Worker
from runs.protocol.vocabulary import Status
from runs.queries.workers import online_workers


@dataclass(frozen=True)
class Availability:
    # None when the recipe is available.
    reason: str | None = None
    # The workers that a launch or a qualification would go to. They share one runtime digest.
    workers: tuple[Worker, ...] = ()
    # The latest record. Its speeds give the estimates if it passed.
    qualification: Qualification | None = None
    # A qualification run that has not concluded. It may be another team's.
    qualifying: Run | None = None
    # It passed before, but the recipe or the runtime has changed since.
    stale: bool = False
    # Its qualification on this runtime failed.
    failed: bool = False

    @property
    def available(self) -> bool:
        return self.reason is None

    @property
    def launchable(self) -> bool:
        """A launch that is not yet qualified waits for a qualification, and fails unbilled if that does."""
        return self.available or self.stale or self.qualifying is not None

    @property
    def runtime_digest(self) -> str | None:
        return self.workers[0].labels[TRAINING_LABEL] if self.workers else None

    def gpus_for(self, recipe: Recipe) -> int:
        return recipe.runtime.gpus if any(worker.labels["device"] == "cuda" for worker in self.workers) else 0

    def price_for(self, recipe: Recipe) -> Decimal:
        """Any of the workers may claim the run, so the dearest counts."""
        return max(worker.price_for(self.gpus_for(recipe)) for worker in self.workers)


def availability_of(recipe: Recipe, online: list[Worker] | None = None) -> Availability:
    """`online` spares a query for a caller that already has the online workers."""
    workers = list(online_workers()) if online is None else online
    if obstacle := _obstacle(recipe, workers):
        return Availability(obstacle)
    by_runtime: dict[str, list[Worker]] = {}
    for worker in sorted(_capable(recipe, workers), key=lambda each: (each.draining, each.labels["device"] != "cuda")):
        by_runtime.setdefault(worker.labels[TRAINING_LABEL], []).append(worker)
    choices = [_on_runtime(recipe, digest, tuple(group)) for digest, group in by_runtime.items()]
    return max(choices, key=lambda choice: (choice.available, choice.launchable))


def _capable(recipe: Recipe, workers: list[Worker]) -> list[Worker]:
    """A worker that trains on its CPU takes any number of processes."""
    fitting, gpus = _capable_but_for_gpus(recipe, workers), recipe.runtime.gpus
    return [each for each in fitting if gpus == 1 or each.labels["device"] != "cuda" or len(each.gpus) >= gpus]


def _capable_but_for_gpus(recipe: Recipe, workers: list[Worker]) -> list[Worker]:
    training = [each for each in workers if TRAINING_LABEL in each.labels and not _unmet(recipe, each)]
    fitting = [worker for worker in training if recipe.runtime.device in ("any", worker.labels["device"])]
    fitting = [worker for worker in fitting if has_harnesses(worker, recipe.harnesses)]
    return [worker for worker in fitting if recipe.model.folder in (None, *worker.folders)]


def _unmet(recipe: Recipe, worker: Worker) -> str | None:
    return unmet_need(recipe.environment, recipe.grader, worker.labels)


def _obstacle(recipe: Recipe, workers: list[Worker]) -> str | None:
    if not workers:
        return "No worker is online. Start one with `heldout worker`."
    if not any(TRAINING_LABEL in worker.labels for worker in workers):
        return "No online worker has the training libraries. Install the `train` extra on one."
    if recipe.model.folder and not any(recipe.model.folder in worker.folders for worker in workers):
        return f"No online worker offers the folder {recipe.model.folder!r}, which holds its model."
    unmet = [_unmet(recipe, worker) for worker in workers if TRAINING_LABEL in worker.labels]
    if all(unmet):
        return unmet[0]
    if missing := harness_obstacle(recipe.harnesses, workers):
        return missing
    return None if _capable(recipe, workers) else _missing_gpus(recipe, workers)


def _missing_gpus(recipe: Recipe, workers: list[Worker]) -> str:
    wanted = "a CUDA GPU" if recipe.runtime.gpus == 1 else f"{recipe.runtime.gpus} CUDA GPUs"
    if most := max((len(worker.gpus) for worker in _capable_but_for_gpus(recipe, workers)), default=0):
        return f"It needs a worker with {wanted}, and no online worker that could run it has more than {most}."
    return f"It needs a worker with {wanted}, and none is online."


def _on_runtime(recipe: Recipe, runtime_digest: str, workers: tuple[Worker, ...]) -> Availability:
    runs = ManagedRun.objects.filter(recipe_id=recipe.id, is_qualification=True)
    if recipe.team:
        runs = runs.filter(run__team=UUID(recipe.team))
    current = runs.filter(recipe_digest=recipe.digest, runtime_digest=runtime_digest)
    latest = _records(current).first()
    # One that has ended badly may be slow to conclude, or never do so. It must not keep another from starting.
    unconcluded = list(Run.objects.filter(managed__in=current, concluded_at=None).order_by("-created_at"))
    pending = next((run for run in unconcluded if not run.is_finished or run.status == Status.SUCCEEDED), None)
    if latest and latest.passed:
        return Availability(None, workers, latest, pending)
    earlier = None if latest else _records(runs).filter(passed=True).first()
    if pending:
        return Availability("Its qualification run has not finished yet.", workers, earlier, pending)
    failures = [run.reason or "" for run in unconcluded if run.status == Status.FAILED]
    if latest or failures:
        cause = latest.failure if latest else failures[0]
        return Availability(f"Its qualification failed. {cause}", workers, latest, failed=True)
    if earlier:
        changed = "runtime" if earlier.managed.recipe_digest == recipe.digest else "recipe"
        reason = f"The {changed} has changed since it qualified. The next launch qualifies it again first."
        return Availability(reason, workers, earlier, stale=True)
    return Availability("It has not qualified yet: a small real run of it must first pass on a worker.", workers)


def _records(runs: QuerySet[ManagedRun]) -> QuerySet[Qualification]:
    return Qualification.objects.filter(managed__in=runs).select_related("managed__run").order_by("-created_at")
