"""Scores a checkpoint that was trained elsewhere, by the code, the sampler and the tokenizer that scored its base."""

import logging

from environments.check import check_environment
from recipes.training.candidate_sampler import CandidateSampler
from recipes.training.failure import JobFailure
from recipes.training.scoring import close_phase, run_baseline, score
from recipes.training.session import Session
from runs.protocol.digests import digest_of
from runs.protocol.vocabulary import Phase

logger = logging.getLogger(__name__)


def run_candidate(session: Session, sampler: CandidateSampler) -> None:
    session.manifest.candidate = record = sampler.record
    session.manifest.provenance["candidate"] = record.model_dump(exclude_none=True)
    _check_grading(session)
    run_baseline(session)
    (session.ranks or sampler).switch()
    logger.info("Loaded the %s %s.", record.kind, record.id)
    reporter = session.reporter(Phase.EVALUATION)
    score(session, reporter, step=None)
    close_phase(session, Phase.EVALUATION, reporter, adapter_sha256=digest_of(record.files))


def _check_grading(session: Session) -> None:
    """Nothing is trained, so of a qualification only this part matters, and it is quick enough for every run."""
    if session.recipe.harnesses:
        return
    tasks = session.tasks.held_out[: session.recipe.qualification.tasks]
    report = check_environment(session.tasks.environment, tasks=tasks, max_turns=session.driver.max_turns)
    for finding in report.findings:
        if finding.result == "failed":
            raise JobFailure(f"The environment's grading cannot be trusted. {finding.name}: {finding.detail}")
