"""Which harnesses the workers have, and whether a recipe's fit its model."""

from dataclasses import dataclass, field

from environments.harnesses.definition import API_TITLES, misfit, shipped_harnesses
from environments.harnesses.offer import Offer, label_of, offer_of
from environments.harnesses.plan import HarnessPlan
from recipes.definition import Recipe
from recipes.model_facts import facts_of
from runs.models import Worker
from runs.protocol.vocabulary import Runtime
from runs.queries.workers import HOW_TO_OFFER, workers_with_load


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
    """What no worker could put right. A context that is not known here is checked by the job."""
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


def has_harnesses(worker: Worker, plan: HarnessPlan | None) -> bool:
    return plan is None or (plan.sandbox in worker.runtimes and not _unqualified(worker, plan))


def harness_obstacle(plan: HarnessPlan | None, workers: list[Worker]) -> str | None:
    if plan is None or any(has_harnesses(worker, plan) for worker in workers):
        return None
    able = [worker for worker in workers if plan.sandbox in worker.runtimes]
    if not able:
        return f"No online worker offers the {plan.sandbox} sandbox. {HOW_TO_OFFER[Runtime(plan.sandbox)]}"
    nearest = min(able, key=lambda worker: len(_unqualified(worker, plan)))
    options = f" --image {plan.image}" if plan.image else ""
    command = f"heldout harness install {' '.join(_unqualified(nearest, plan))}{options}"
    return f"No online worker has all its harnesses qualified in {plan.sandbox}. On {nearest.name}, run `{command}`."


def _unqualified(worker: Worker, plan: HarnessPlan) -> list[str]:
    return [name for name in plan.names if label_of(name, plan.sandbox) not in worker.labels]
