"""An evaluation in which one side or both are endpoints. It also records what each side cost, and how fast it was."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from numpy import quantile

from recipes.definition import Model
from runs.protocol.endpoints import ChatReply, worker_price
from runs.protocol.manifest import CandidateRecord, Serving
from runs.protocol.spec import cost_of
from runs.protocol.text import digest_of
from runs.protocol.vocabulary import Outcome, Phase
from training.endpoints import EndpointPolicy
from training.episodes import EpisodeDriver
from training.reporter import Event
from training.rollouts import TOKEN_COUNTS, known_sum
from training.samplers.candidate import CandidateSampler, record_of
from training.scoring import check_grading, close_phase, score
from training.session import BaseSession


def run_rivals(session: BaseSession, sampler: object = None, folder: Path | None = None) -> None:
    """`sampler` and `folder` are those of the local model, if a side is one."""
    request = session.request
    assert request.candidate
    # Before any token is paid for.
    record = session.manifest.candidate = _load_candidate(request.candidate, sampler, folder)
    session.manifest.provenance["candidate"] = record.model_dump(exclude_none=True)
    check_grading(session)
    sides = {Phase.BASELINE: request.rival or request.recipe.model, Phase.EVALUATION: request.candidate}
    for phase, model in sides.items():
        reporter, began = session.reporter(phase), time.monotonic()
        with _played_by(session, model) as served:
            events = score(session, reporter, step=None)
        serving = _serving(model, events, served, time.monotonic() - began)
        weights = digest_of(record.files) if phase is Phase.EVALUATION and record.files else None
        close_phase(session, phase, reporter, weights, serving)


def _load_candidate(candidate: Model, sampler: object, folder: Path | None) -> CandidateRecord:
    if isinstance(sampler, CandidateSampler):
        sampler.switch()
        return sampler.record
    if candidate.endpoint or folder is None:
        return CandidateRecord(id=candidate.id, kind="endpoint", files={})
    return record_of(candidate, folder)


@contextmanager
def _played_by(session: BaseSession, model: Model) -> Iterator[list[list[ChatReply]]]:
    """Gives an endpoint's replies, in a list for each attempt."""
    local, served = session.episodes, list[list[ChatReply]]()
    if model.endpoint:
        session.episodes = {
            name: EpisodeDriver(session.tasks.environments[name], EndpointPolicy(model.id, recipe.prompt, served))
            for name, recipe in session.recipes.items()
        }
    yield served
    session.episodes = local


def _serving(model: Model, events: list[Event], served: list[list[ChatReply]], seconds: float) -> Serving:
    replies, answered = [reply for each in served for reply in each], [each for each in events if each["usage"]]
    if model.endpoint:
        cost, times = sum(each.cost for each in replies), [sum(r.seconds for r in each) for each in served if each]
    else:
        cost, times = cost_of(seconds, worker_price()), [each["duration_ms"] / 1000 for each in answered]
    median, p95 = quantile(times, (0.5, 0.95)) if times else (None, None)
    return Serving(
        model=model.id,
        served=model.endpoint.model if model.endpoint else None,
        url=model.endpoint.url if model.endpoint else None,
        attempts=len(events),
        errors=sum(each["outcome"] == Outcome.ERROR for each in events),
        cost=float(cost),
        cost_is_bound=any(reply.prompt_tokens is None for reply in replies),
        **{name: known_sum(each["usage"][name] for each in answered) for name in TOKEN_COUNTS},
        median_seconds=median,
        p95_seconds=p95,
        own_temperature=any(reply.own_temperature for reply in replies),
    )
