"""Whether a launch fits the memory of the workers that could take it."""

from dataclasses import dataclass

from recipes.compile import JobRequest
from recipes.definition import METHODS
from recipes.hub import facts_of
from recipes.memory import GIB, Machine, Workload, longest_sequence
from recipes.queries.availability import availability_on
from recipes.queries.recipes import MODEL_INPUT, inputs_of
from runs.models import Worker
from runs.protocol.endpoints import endpoint_name


@dataclass(frozen=True)
class MemoryReview:
    summary: str
    # Each is None where it is not known.
    fits: bool | None = None
    needed_bytes: int | None = None
    available_bytes: int | None = None
    longest_sequence: int | None = None
    remedies: tuple[str, ...] = ()


def review_memory(jobs: list[JobRequest], cluster: str | None = None) -> MemoryReview:
    """Of the job that needs most, on the worker that has least. The jobs share one recipe."""
    recipe = jobs[0].recipe
    machines = [machine for worker in availability_on(recipe, cluster).workers if (machine := _machine(worker))]
    if not machines:
        return MemoryReview("Whether it fits is not known: no worker that could run it has reported its memory.")
    stored = [file for item in inputs_of(recipe) if item.name == MODEL_INPUT for file in item.files]
    facts, machine = facts_of(recipe.model, recipe.team, stored), min(machines, key=lambda each: each.memory)
    if facts.shape is None:
        return MemoryReview("Whether it fits is not known: the model's sizes could not be read from its config.json.")
    works = [
        Workload(facts.shape, job.tuned_recipe, longest_sequence(job.tuned_recipe, facts.context), job.trains)
        for job in jobs
    ]
    work = max(works, key=lambda each: each.needed(machine))
    needed = work.needed(machine)
    fits: bool | None = needed <= machine.memory
    remedies = () if fits else tuple(work.remedies(machine))
    what = METHODS[work.recipe.trainer.method] if work.trains else "Scoring"
    summary = (
        f"{what} with sequences of up to {work.tokens:,} tokens needs about {needed / GIB:.1f} GiB, and "
        f"{'each GPU' if machine.is_gpu else 'the worker'} has {machine.memory / GIB:.1f}."
    )
    if not fits:
        summary += f" To make it fit, {', or '.join(remedies) or 'choose a smaller model or a larger worker'}."
    elif any(not endpoint_name(model) for grader in recipe.graders for model in grader.judge_models):
        summary += " Whether it fits is not known: a judge from the hub is loaded there too, and is not counted."
        fits = None
    return MemoryReview(summary, fits, needed, machine.memory, work.tokens, remedies)


def _machine(worker: Worker) -> Machine | None:
    labels = worker.labels
    is_gpu = labels["device"] == "cuda"
    megabytes = min((gpu["memory_mb"] or 0 for gpu in worker.gpus), default=0) if is_gpu else labels.get("memory_mb")
    number_bytes = 4 if labels.get("dtype") == "float32" else 2
    return Machine(int(megabytes) * 2**20, is_gpu, labels.get("sampler") == "vllm", number_bytes) if megabytes else None
