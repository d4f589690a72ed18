"""Whether a recipe can be launched: which workers and harnesses could run it, and whether it has qualified there."""

from dataclasses import dataclass, field, replace
from decimal import Decimal
from uuid import UUID

from django.db.models import QuerySet

from environments.harnesses.definition import API_TITLES, HarnessPlan, SandboxKind, misfit, shipped_harnesses
from environments.harnesses.offer import Offer, label_of, offer_of, sandbox_fields, sandbox_labels
from recipes.definition import Recipe
from recipes.hub import facts_of
from recipes.models import ManagedRun, Qualification
from recipes.runtime import TRAINING_LABEL, unmet_need
from runs.models import Run, Worker
from runs.protocol.vocabulary import Runtime, Status
from runs.queries.clusters import clusters, find_cluster, unknown_cluster
from runs.queries.workers import HOW_TO_OFFER, online_workers, workers_with_load
from runs.runtimes.cloud import PRICES_VARIABLE, PROVIDERS

_ADD_HARBOR = "It needs Harbor's library, which `heldout harness install NAME --harbor` adds."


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
    # Where it was asked for.
    cluster: str | None = None
    nodes: int = 1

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
        """Any of the workers may claim the run, so the most expensive counts."""
        return max(worker.price_for(self.gpus_for(recipe), self.nodes) for worker in self.workers)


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


def availability_on(recipe: Recipe, cluster: str | None, nodes: int = 1) -> Availability:
    """On that cluster, or else on the hosts."""
    if cluster is None:
        return availability_of(recipe)
    if (known := find_cluster(cluster)) is None:
        raise unknown_cluster(cluster)
    if not (online := list(online_workers(cluster))):
        found = Availability(f"The cluster {cluster} is offline. {known.problem or 'No worker is serving it.'}")
    elif recipe.harnesses:
        found = Availability("Its agents need a worker's sandboxes and harnesses, which a cluster does not offer.")
    elif not (found := availability_of(recipe, online)).workers:
        found = Availability(f"The cluster {cluster} is its only worker here. {found.reason}")
    return replace(found, cluster=cluster, nodes=nodes)


def default_availability(recipe: Recipe) -> Availability:
    """What a page offers first: the hosts, or if none of them could run it, a cluster that could."""
    on_hosts = availability_of(recipe)
    if on_hosts.workers:
        return on_hosts
    return max(availability_on_clusters(recipe), key=lambda each: (each.available, each.launchable), default=on_hosts)


def availability_on_clusters(recipe: Recipe) -> list[Availability]:
    """On each that could run it."""
    return [found for each in clusters() if (found := availability_on(recipe, each.name)).workers]


def _capable(recipe: Recipe, workers: list[Worker]) -> list[Worker]:
    """A worker that trains on its CPU takes any number of processes."""
    fitting, gpus = _capable_but_for_gpus(recipe, workers), recipe.runtime.gpus
    return [each for each in fitting if gpus == 1 or each.labels["device"] != "cuda" or len(each.gpus) >= gpus]


def _capable_but_for_gpus(recipe: Recipe, workers: list[Worker]) -> list[Worker]:
    training = [each for each in workers if TRAINING_LABEL in each.labels and not _unmet(recipe, each)]
    fitting = [worker for worker in training if recipe.runtime.device in ("any", worker.labels["device"])]
    fitting = [worker for worker in fitting if _has_harnesses(worker, recipe.harnesses)]
    return [worker for worker in fitting if set(recipe.folders.values()) <= set(worker.folders)]


def _unmet(recipe: Recipe, worker: Worker) -> str | None:
    needs = (
        unmet_need(each.environment, each.grader, worker.labels, worker.folders)
        for each in recipe.by_environment().values()
    )
    return next(filter(None, needs), None)


def _obstacle(recipe: Recipe, workers: list[Worker]) -> str | None:
    if not workers:
        return "No worker is online. Start one with `heldout worker`."
    if not any(TRAINING_LABEL in worker.labels for worker in workers):
        return "No online worker has the training libraries. Install the `train` extra on one."
    # Before anything that could be installed, since that would not help.
    if recipe.runtime.device == "cuda" and not any(worker.labels.get("device") == "cuda" for worker in workers):
        return _missing_gpus(recipe, workers)
    if recipe.model.folder and not any(recipe.model.folder in worker.folders for worker in workers):
        return f"No online worker offers the folder {recipe.model.folder!r}, which holds its model."
    if not any(set(recipe.folders.values()) <= set(worker.folders) for worker in workers):
        return (
            f"No online worker offers all the folders of its model and teacher: {', '.join(recipe.folders.values())}."
        )
    unmet = [_unmet(recipe, worker) for worker in workers if TRAINING_LABEL in worker.labels]
    if all(unmet):
        return unmet[0]
    if missing := _harness_obstacle(recipe.harnesses, workers):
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
    place = f"the cluster {workers[0].name}" if workers[0].cluster else "a worker"
    return Availability(f"It has not qualified yet: a small real run of it must first pass on {place}.", workers)


def _records(runs: QuerySet[ManagedRun]) -> QuerySet[Qualification]:
    return Qualification.objects.filter(managed__in=runs).select_related("managed__run").order_by("-created_at")


@dataclass(frozen=True)
class Installation:
    worker: Worker
    offer: Offer

    @property
    def qualified(self) -> list[str]:
        """The sandboxes in which it has passed its check, and that the worker still offers."""
        return [kind for kind, check in self.offer.checks.items() if check.passed and kind in self.worker.runtimes]


@dataclass(frozen=True)
class KnownHarness:
    about: Offer
    shipped: bool
    installations: list[Installation] = field(default_factory=list)

    @property
    def api_title(self) -> str:
        return API_TITLES[self.about.api]


def known_harnesses() -> list[KnownHarness]:
    """The shipped ones, and then those that operators have added on any worker."""
    known = {name: KnownHarness(offer_of(harness), True) for name, harness in shipped_harnesses().items()}
    for worker in workers_with_load():
        for offer in map(Offer.model_validate, worker.harnesses):
            known.setdefault(offer.name, KnownHarness(offer, False)).installations.append(Installation(worker, offer))
    return list(known.values())


def harness_choices() -> list[tuple[str, str]]:
    return [(each.about.name, each.about.title) for each in known_harnesses()]


def harness_blockers(recipe: Recipe) -> list[str]:
    """Problems that no worker could solve. A context that is not known here is checked by the job."""
    if recipe.harnesses is None:
        return []
    known, names = {each.about.name: each.about for each in known_harnesses()}, recipe.harnesses.names
    problems = [f"There is no harness {name!r}. There are {', '.join(known)}." for name in names if name not in known]
    limits = (recipe.prompt.max_episode_tokens, facts_of(recipe.model, recipe.team).context)
    context = min(filter(None, limits), default=None)
    for about in (known[name] for name in names if name in known):
        if context and (sentence := misfit(about.title, about.prompt_tokens, recipe.prompt.max_new_tokens, context)):
            problems.append(sentence)
    return problems


def _has_harnesses(worker: Worker, plan: HarnessPlan | None) -> bool:
    return plan is None or (_has_sandbox(worker, plan.sandbox) and not _unqualified(worker, plan))


def _has_sandbox(worker: Worker, sandbox: SandboxKind) -> bool:
    has_harbor = sandbox_labels(sandbox).keys() <= worker.labels.keys()
    return has_harbor and sandbox_fields(sandbox)["rollout_runtime"] in worker.runtimes


def sandbox_obstacle(sandbox: SandboxKind, workers: list[Worker]) -> str | None:
    if any(_has_sandbox(worker, sandbox) for worker in workers):
        return None
    opening = f"No online worker offers the {sandbox} sandbox."
    if sandbox in PROVIDERS:
        return f"{opening} The operator sets {PROVIDERS[sandbox]} and {PRICES_VARIABLE} on one. {_ADD_HARBOR}"
    is_offered = any(sandbox in worker.runtimes for worker in workers)
    return f"{opening} {_ADD_HARBOR if is_offered else HOW_TO_OFFER[Runtime(sandbox)]}"


def _harness_obstacle(plan: HarnessPlan | None, workers: list[Worker]) -> str | None:
    if plan is None or any(_has_harnesses(worker, plan) for worker in workers):
        return None
    if obstacle := sandbox_obstacle(plan.sandbox, workers):
        return obstacle
    able = [worker for worker in workers if _has_sandbox(worker, plan.sandbox)]
    nearest = min(able, key=lambda worker: len(_unqualified(worker, plan)))
    options = f" --image {plan.image or 'IMAGE'}" if plan.sandbox == "docker" else ""
    command = f"heldout harness install {' '.join(_unqualified(nearest, plan))}{options}"
    return f"No online worker has all its harnesses qualified in {plan.sandbox}. On {nearest.name}, run `{command}`."


def _unqualified(worker: Worker, plan: HarnessPlan) -> list[str]:
    return [name for name in plan.names if label_of(name, plan.sandbox) not in worker.labels]
