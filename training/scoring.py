"""Baseline and evaluation: the same attempts at each held-out task, by the same code in the same batches."""

import logging
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import groupby, product
from operator import attrgetter

from environments.check import check_environment
from environments.episodes import Task
from recipes.compile import BASELINE_PATH
from recipes.definition import DEFAULT_TURNS, Recipe
from runs.protocol.manifest import Conditions, Serving
from runs.protocol.text import digest_of
from runs.protocol.vocabulary import Outcome, Phase
from training.adapters import sampling_with
from training.checkpoints import SavedBaseline, saved_baseline
from training.reporter import Event, PhaseReporter
from training.samplers.candidate import CandidateSampler
from training.session import BATCH, BaseSession, Session
from training.workspace import JobFailure, sha256_of, write_output

logger = logging.getLogger(__name__)


def run_baseline(session: Session) -> None:
    reporter = session.reporter(Phase.BASELINE)
    if baseline := _inherited_baseline(session):
        logger.info("Baseline: taken over from run %s.", baseline.run_id)
        reporter.inherit(baseline.completions, baseline.replay)
        session.manifest.provenance["baseline_from"] = baseline.run_id
    else:
        with sampling_with(session, session.start_adapter) if session.start_adapter else nullcontext():
            completions = score(session, reporter, step=None)
        baseline = SavedBaseline(
            run_id=session.workspace.run_id,
            task_ids=session.manifest.held_out,
            conditions=conditions(session),
            completions=completions,
            replay=reporter.replayed(),
        )
    if session.request.trains or session.settings.sweep == "baseline":
        write_output(session.workspace.outputs, BASELINE_PATH, baseline)
    earlier = session.recipe.model.adapter
    close_phase(session, Phase.BASELINE, reporter, adapter_sha256=earlier.sha256 if earlier else None)


def run_evaluation(session: Session) -> None:
    """Scores the weights that a user would download, and not those that training left in memory."""
    loaded = sha256_of(session.workspace.outputs / session.recipe.trainer.weights_path)
    reporter = session.reporter(Phase.EVALUATION)
    with sampling_with(session, session.workspace.outputs / session.recipe.trainer.weights_folder):
        # Validation keeps weights only when they are the best so far, or the last.
        chosen = session.manifest.selection
        score(session, reporter, step=max(chosen.weights) if chosen else session.settings.steps)
    close_phase(session, Phase.EVALUATION, reporter, adapter_sha256=loaded)


def score(session: BaseSession, reporter: PhaseReporter, step: int | None) -> list[Event]:
    return [event for batch in scored_batches(session, reporter, step, session.tasks.held_out) for event in batch]


def scored_batches(
    session: BaseSession, reporter: PhaseReporter, step: int | None, tasks: list[Task]
) -> Iterator[list[Event]]:
    """With the weights that the sampler has, in each evaluation harness.

    An attempt draws the same random numbers whatever the weights, so that luck differs less between the sides.
    """
    plan = session.recipe.evaluation
    size = max(session.batch // plan.attempts, 1)
    for name, group in groupby(tasks, attrgetter("environment")):
        own = list(group)
        batches = [own[start : start + size] for start in range(0, len(own), size)]
        for harness, batch in product(session.harnesses(name, "evaluation"), batches):
            harnesses = [harness] * len(batch)
            reporter.started(batch, harnesses, plan.attempts, step)
            for rollouts in session.play(batch, harnesses, plan.attempts, plan.temperature):
                yield reporter.completed(rollouts, step)


def close_phase(
    session: BaseSession,
    phase: Phase,
    reporter: PhaseReporter,
    adapter_sha256: str | None,
    serving: Serving | None = None,
) -> None:
    tasks = session.manifest.held_out
    record = reporter.record(
        task_ids=tasks, conditions=conditions(session), adapter_sha256=adapter_sha256, serving=serving
    )
    session.manifest.phases[phase] = record
    session.save_manifest()
    passed, errors = reporter.outcomes[Outcome.PASSED], reporter.outcomes[Outcome.ERROR]
    unit = "tasks" if record.attempts == len(tasks) else "attempts"
    logger.info("%s: %d of %d %s passed, with %d errors.", phase.capitalize(), passed, record.attempts, unit, errors)


def conditions(session: BaseSession) -> Conditions:
    named = {name: _conditions(session, recipe) for name, recipe in session.recipes.items() if name}
    return _conditions(session, session.recipe).model_copy(update={"environments": named})


def _conditions(session: BaseSession, recipe: Recipe) -> Conditions:
    plan = recipe.harnesses
    # What the two sides share. An endpoint has none of a local model's conditions.
    local = _local_conditions(session, recipe) if isinstance(session, Session) and not session.request.endpoints else {}
    return Conditions(
        harnesses=plan.evaluation if plan else [],
        attempts_per_task=recipe.evaluation.attempts,
        prompt=recipe.prompt.model_dump(mode="json"),
        grader=recipe.grader.model_dump(mode="json"),
        decoding={
            "temperature": recipe.evaluation.temperature,
            "max_new_tokens": recipe.prompt.max_new_tokens,
            **local,
        },
    )


def _local_conditions(session: Session, recipe: Recipe) -> dict[str, object]:
    hardware, provenance, plan = session.policy.hardware, session.manifest.provenance, recipe.harnesses
    sandbox = {}
    if plan:
        sandbox = plan.model_dump(mode="json", exclude={"training", "evaluation"})
        sandbox["programs"] = {name: provenance["harnesses"][name]["digest"] for name in plan.evaluation}
    return {
        "stop_ids": sorted(session.policy.stop_ids),
        # Each of these changes rounding, and with it a greedy reply wherever two tokens are nearly tied.
        "sampler": session.sampler.name,
        "batch": BATCH[hardware.device],
        "hardware": hardware.name,
        "dtype": hardware.dtype_name,
        **({"quantization": "nf4"} if session.recipe.trainer.method == "qlora" else {}),
        "runtime": digest_of([provenance["libraries"], provenance["source_digest"]]),
        **({"processes": hardware.processes} if hardware.processes > 1 else {}),
        **sandbox,
    }


def _inherited_baseline(session: Session) -> SavedBaseline | None:
    saved = saved_baseline(session.workspace.earlier) if session.workspace.earlier else None
    if saved and (saved.task_ids, saved.conditions) != (session.manifest.held_out, conditions(session)):
        logger.info("The earlier baseline was taken on other tasks, hardware or software, so it is taken again.")
        return None
    return saved


def run_candidate(session: Session, sampler: CandidateSampler) -> None:
    """Scores a checkpoint that was trained elsewhere, with the sampler and the tokenizer that scored its base."""
    session.manifest.candidate = record = sampler.record
    session.manifest.provenance["candidate"] = record.model_dump(exclude_none=True)
    check_grading(session)
    run_baseline(session)
    sampler.switch()
    logger.info("Loaded the %s %s.", record.kind, record.id)
    reporter = session.reporter(Phase.EVALUATION)
    score(session, reporter, step=None)
    close_phase(session, Phase.EVALUATION, reporter, adapter_sha256=digest_of(record.files))


def check_grading(session: BaseSession) -> None:
    """Nothing is trained, so of a qualification only this part matters, and it is quick enough for every run."""
    for name, recipe in session.recipes.items():
        if recipe.harnesses:
            continue
        tasks = [task for task in session.tasks.held_out if task.environment == name][: recipe.qualification.tasks]
        turns, judge = recipe.prompt.max_turns or DEFAULT_TURNS, session.judge_for(tasks[0])
        for finding in check_environment(
            session.tasks.environments[name], tasks, max_turns=turns, judge=judge
        ).findings:
            if finding.result == "failed":
                owner = f"The grading of {name}" if name else "The environment's grading"
                raise JobFailure(f"{owner} cannot be trusted. {finding.name}: {finding.detail}")
