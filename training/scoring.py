"""Baseline and evaluation: one greedy attempt at each held-out task, by the same code in the same batches."""

import logging
from contextlib import nullcontext
from itertools import product

from environments.check import check_environment
from recipes.compile import BASELINE_PATH
from runs.protocol.manifest import Conditions
from runs.protocol.text import digest_of
from runs.protocol.vocabulary import Outcome, Phase
from training.adapters import sampling_with
from training.checkpoints import SavedBaseline, saved_baseline
from training.reporter import Event, PhaseReporter
from training.samplers.candidate import CandidateSampler
from training.session import Session
from training.workspace import JobFailure, sha256_of, write_output

logger = logging.getLogger(__name__)


# Results appear a batch at a time. A GPU needs large batches, and finishes them quickly.
BATCH = {"cpu": 32, "cuda": 256}
GREEDY = 0.0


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
    _close_phase(session, Phase.BASELINE, reporter, adapter_sha256=earlier.sha256 if earlier else None)


def run_evaluation(session: Session) -> None:
    """Scores the weights that a user would download, and not those that training left in memory."""
    loaded = sha256_of(session.workspace.outputs / session.recipe.trainer.weights_path)
    reporter = session.reporter(Phase.EVALUATION)
    with sampling_with(session, session.workspace.outputs / session.recipe.trainer.weights_folder):
        score(session, reporter, step=session.settings.steps)
    _close_phase(session, Phase.EVALUATION, reporter, adapter_sha256=loaded)


def score(session: Session, reporter: PhaseReporter, step: int | None) -> list[Event]:
    """With the weights that the sampler has, once in each evaluation harness."""
    hardware = session.policy.hardware
    tasks, size = session.tasks.held_out, BATCH[hardware.device] * hardware.processes
    batches = [tasks[start : start + size] for start in range(0, len(tasks), size)]
    completions = []
    for harness, batch in product(session.evaluation_harnesses, batches):
        harnesses = [harness] * len(batch)
        reporter.started(batch, harnesses, 1, step)
        rollouts = session.play(batch, harnesses, 1, GREEDY)
        completions += reporter.completed(rollouts, step)
    return completions


def _close_phase(session: Session, phase: Phase, reporter: PhaseReporter, adapter_sha256: str | None) -> None:
    tasks = session.manifest.held_out
    record = reporter.record(task_ids=tasks, conditions=conditions(session), adapter_sha256=adapter_sha256)
    session.manifest.phases[phase] = record
    session.save_manifest()
    passed, errors = reporter.outcomes[Outcome.PASSED], reporter.outcomes[Outcome.ERROR]
    unit = "attempts" if session.recipe.harnesses else "tasks"
    logger.info("%s: %d of %d %s passed, with %d errors.", phase.capitalize(), passed, record.attempts, unit, errors)


def conditions(session: Session) -> Conditions:
    decoding, hardware, provenance = session.decoding(GREEDY), session.policy.hardware, session.manifest.provenance
    plan = session.recipe.harnesses
    sandbox = {}
    if plan:
        sandbox = plan.model_dump(mode="json", exclude={"training", "evaluation"})
        sandbox["programs"] = {name: provenance["harnesses"][name]["digest"] for name in plan.evaluation}
    return Conditions(
        harnesses=plan.evaluation if plan else [],
        prompt=session.recipe.prompt.model_dump(mode="json"),
        grader=session.recipe.grader.model_dump(mode="json"),
        decoding={
            "temperature": decoding.temperature,
            "max_new_tokens": decoding.max_new_tokens,
            "stop_ids": sorted(decoding.stop_ids),
            # Each of these changes rounding, and with it a greedy reply wherever two tokens are nearly tied.
            "sampler": session.sampler.name,
            "batch": BATCH[hardware.device],
            "hardware": hardware.name,
            "dtype": hardware.dtype_name,
            **({"quantization": "nf4"} if session.recipe.trainer.method == "qlora" else {}),
            "runtime": digest_of([provenance["libraries"], provenance["source_digest"]]),
            **({"processes": hardware.processes} if hardware.processes > 1 else {}),
            **sandbox,
        },
    )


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
    _check_grading(session)
    run_baseline(session)
    sampler.switch()
    logger.info("Loaded the %s %s.", record.kind, record.id)
    reporter = session.reporter(Phase.EVALUATION)
    score(session, reporter, step=None)
    _close_phase(session, Phase.EVALUATION, reporter, adapter_sha256=digest_of(record.files))


def _check_grading(session: Session) -> None:
    """Nothing is trained, so of a qualification only this part matters, and it is quick enough for every run."""
    if session.recipe.harnesses:
        return
    tasks = session.tasks.held_out[: session.recipe.qualification.tasks]
    judge = session.judge_for(tasks[0])
    report = check_environment(session.tasks.environment, tasks, max_turns=session.driver.max_turns, judge=judge)
    for finding in report.findings:
        if finding.result == "failed":
            raise JobFailure(f"The environment's grading cannot be trusted. {finding.name}: {finding.detail}")
