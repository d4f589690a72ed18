"""A job's work, from loading its model to writing its last output."""

import logging
import shutil
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from statistics import fmean

import psutil
import torch
from jinja2 import TemplateError

from recipes.compile import QUALIFICATION_PATH, JobRequest, QualificationReport
from recipes.definition import StartingAdapter, WarmStart
from training.checkpoints import prune_checkpoints
from training.distillation import check_teacher
from training.download import model_digest
from training.hardware import Hardware, claim_hardware
from training.harnesses import open_harness_drivers
from training.loop import run_training
from training.merge import is_for_encoders
from training.policy import Policy, load_policy
from training.processor import UnusableMedia
from training.qualification import qualification_checks
from training.rivals import run_rivals
from training.samplers.base import Sampler
from training.samplers.candidate import CandidateSampler
from training.samplers.choice import open_sampler
from training.scoring import run_baseline, run_candidate, run_evaluation
from training.session import BaseSession, Session
from training.task_plan import TaskPlan, earlier_stages
from training.teacher import collect
from training.weights import is_adapter
from training.workspace import SCRATCH, JobFailure, Workspace, input_folder, sha256_of, write_output

logger = logging.getLogger(__name__)


# The new name for this argument is unknown to the older transformers that vLLM needs.
warnings.filterwarnings("ignore", "`gradient_checkpointing` is deprecated", FutureWarning)


def run_phases(
    request: JobRequest,
    workspace: Workspace,
    tasks: TaskPlan,
    folder: Path | None,
    download_seconds: float,
) -> None:
    """`folder` holds the model, unless both sides are endpoints."""
    if folder is None:
        with closing(BaseSession(request, workspace, tasks)) as session:
            run_rivals(session)
        return
    try:
        _run(request, workspace, tasks, folder, {"download": download_seconds})
    except torch.OutOfMemoryError as error:
        logger.exception("Out of memory.")
        sentence = f"The GPU ran out of memory for {request.recipe.model.id}. Use a larger one or a smaller recipe."
        raise JobFailure(sentence) from error
    except UnusableMedia as error:
        raise JobFailure(str(error)) from error
    except TemplateError as error:
        raise JobFailure(f"The model's chat template refused a conversation: {str(error).rstrip('.')}.") from error


def _run(
    request: JobRequest,
    workspace: Workspace,
    tasks: TaskPlan,
    folder: Path,
    seconds: dict[str, float],
) -> None:
    model = request.recipe.model
    digest = model_digest(model, folder, request.model_digest)
    with ExitStack() as opened:
        hardware = claim_hardware()
        _prepare_teachers(request, workspace, tasks, folder, hardware)
        # With its own GPUs for sampling and a sharded model for training, nothing computes with this copy.
        is_idle = hardware.processes > 1 and bool(hardware.sampling_gpus)
        method, with_encoders = request.tuned_recipe.trainer.method, _with_encoders(request, workspace)
        policy = load_policy(folder, hardware, method, is_idle, with_encoders)
        sampler = opened.enter_context(closing(_sampler(request, workspace.candidate, workspace.outputs, policy)))
        logger.info("Loaded %s on %s. Sampler: %s.", model.id, policy.hardware, sampler.name)
        session = opened.enter_context(closing(Session(request, workspace, tasks, policy, sampler)))
        if request.recipe.harnesses:
            session.drivers |= opened.enter_context(open_harness_drivers(session))
        if digest:
            session.manifest.provenance["model"]["digest"] = digest
        session.manifest.teachers = {stage: teacher.record for stage, teacher in workspace.teachers.items()}
        if model.adapter:
            _start_from(session, model.adapter)
        session.save_manifest()
        with _timed(seconds, "scoring"):
            if request.endpoints:
                run_rivals(session, sampler, folder)
            elif isinstance(sampler, CandidateSampler):
                run_candidate(session, sampler)
            else:
                run_baseline(session)
        history = []
        if request.trains:
            if request.recipe.warm_start:
                _warm_start(session, request.recipe.warm_start, seconds)
            history = run_training(session)
            with _timed(seconds, "scoring"):
                run_evaluation(session)
            # The newest entry only points at the adapter.
            prune_checkpoints(workspace.outputs, kept=1)
        if request.qualification:
            write_output(workspace.outputs, QUALIFICATION_PATH, _report(session, history, seconds))
    shutil.rmtree(workspace.outputs / SCRATCH)


def _with_encoders(request: JobRequest, workspace: Workspace) -> bool:
    """An adapter fits the model only as it was loaded for that adapter's training."""
    start = input_folder("adapter") / "adapter" if request.recipe.model.adapter else workspace.candidate
    return is_for_encoders(start) if start and is_adapter(start) else bool(request.recipe.media)


def _prepare_teachers(
    request: JobRequest, workspace: Workspace, tasks: TaskPlan, folder: Path, hardware: Hardware
) -> None:
    if "distillation" in workspace.teachers:
        check_teacher(request.recipe, folder, workspace)
    if "warm_start" in workspace.teachers:
        collect(request, workspace, tasks, folder, hardware)


def _sampler(request: JobRequest, candidate: Path | None, outputs: Path, policy: Policy) -> Sampler:
    if request.candidate and candidate:
        return CandidateSampler(policy, request.recipe, outputs, request.candidate, candidate)
    return open_sampler(policy, request.tuned_recipe, outputs)


def _warm_start(session: Session, plan: WarmStart, seconds: dict[str, float]) -> None:
    """Its training takes as long in a run of any size, so a qualification counts that as setup."""
    # Imported here, so that no other run waits for TRL's supervised trainer.
    from training.warm_start import score_warm_start, train_warm_start

    train_warm_start(session, plan)
    with _timed(seconds, "scoring"):
        score_warm_start(session)


def _report(session: Session, history: list[dict[str, float]], seconds: dict[str, float]) -> QualificationReport:
    steps = [figures["step_seconds"] for figures in history]
    age = time.time() - psutil.Process().create_time()
    scorings = 1 + session.request.trains + bool(session.manifest.warm_start)
    return QualificationReport(
        checks=qualification_checks(session, history),
        setup_seconds=max(age - sum(seconds.values()) - sum(steps), 0),
        seconds_per_task=seconds["scoring"] / (scorings * session.request.scored_tasks),
        seconds_per_step=fmean(steps or [0]),
        hardware=str(session.policy.hardware),
        model_digest=session.manifest.provenance["model"].get("digest"),
    )


@contextmanager
def _timed(seconds: dict[str, float], name: str) -> Iterator[None]:
    began = time.monotonic()
    yield
    seconds[name] = seconds.get(name, 0) + time.monotonic() - began


def _start_from(session: Session, adapter: StartingAdapter) -> None:
    """The earlier run's stages become this run's first, so that the leak check sees what it was trained on."""
    outputs = input_folder("adapter")
    weights = outputs / session.recipe.trainer.weights_path
    if not weights.is_file() or sha256_of(weights) != adapter.sha256:
        raise JobFailure(f"The adapter of run {adapter.run} is not the one that the recipe names.")
    session.start_adapter, session.manifest.stages = weights.parent, earlier_stages(adapter)
