"""A managed run's process: `python -m training.job`, with its request in the file `$HELDOUT_SPEC`."""

import logging
import os
import signal
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path

import heldout
from environments.episodes import EnvironmentFailure
from environments.graders.judge_models import JudgeModels
from environments.splits import TooFewTasks
from recipes.compile import JobRequest
from runs.protocol.endpoints import LimitReached, chat
from runs.runtimes.processes import freeze_gc
from training.download import download_candidate, download_model, find_teacher, take_token
from training.launch import Place, fail_unless_explained, launch, needs_torchrun, processes_to_start, take_place
from training.task_plan import environment_of, plan_tasks
from training.workspace import JobFailure, SamplerFailure, Stopped, Workspace

logger = logging.getLogger("training")


def run_job(request: JobRequest, place: Place) -> None:
    token = take_token()
    with ExitStack() as opened:
        # Each environment's process imports its library while this one imports its own.
        recipes = request.scored_recipes()
        environments = {name: opened.enter_context(environment_of(recipe)) for name, recipe in recipes.items()}
        began = time.monotonic()
        model, other = request.recipe.model, request.candidate
        folder = None if model.endpoint else download_model(model, token)
        is_apart = other and not other.endpoint and not (request.rival and other == model)
        candidate = download_candidate(other, token) if other and is_apart else None
        tables = request.recipe.teachers if request.trains else {}
        teachers = {stage: find_teacher(stage, table, token) for stage, table in tables.items()}
        # Before the sampler, which takes whatever is left of a GPU.
        variables = {**os.environ, "HF_TOKEN": token or ""}
        judges = opened.enter_context(closing(JudgeModels(request.recipe.graders, chat, variables)))
        download_seconds = time.monotonic() - began
        # These bring in the training libraries, which take many seconds to import. A failed download need not wait.
        with freeze_gc():
            from training.phases import run_phases
            from training.sharding import joined

        if place.count > 1:
            opened.enter_context(joined(place))
        earlier = Path(os.environ["HELDOUT_RESUME"]) if os.environ.get("HELDOUT_RESUME") else None
        workspace = Workspace(os.environ["HELDOUT_RUN_ID"], Path.cwd(), earlier, candidate, judges, teachers)
        run_phases(request, workspace, plan_tasks(request, environments), folder, download_seconds)


def lend_gpu(request: JobRequest, place: Place) -> int:
    """The work of every rank but 0."""
    # A stop signals every process, and rank 0 needs this one to finish its step and save.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        folder = download_model(request.recipe.model, take_token())
        with freeze_gc():
            from training.sharding import follow, joined

        with joined(place) as hardware:
            follow(folder, hardware)
    except Exception as error:  # Whatever it is, it is the run's reason.
        logger.exception("%s failed.", place)
        cause = str(error) if isinstance(error, JobFailure) else f"{type(error).__name__}: {error}"
        fail_unless_explained(f"{place} failed. {' '.join(cause.split())[:300].rstrip('.')}.")
        return 1
    return 0


def main() -> int:
    logger.addHandler(logging.StreamHandler(sys.stdout))
    logger.setLevel(logging.INFO)
    logger.propagate = False
    request = JobRequest.model_validate_json(Path(os.environ["HELDOUT_SPEC"]).read_bytes())
    try:
        if needs_torchrun(count := processes_to_start(request.recipe.runtime)):
            return launch(count)
        if (place := take_place()).rank:
            return lend_gpu(request, place)
        run_job(request, place)
    except Stopped:
        logger.info("Stopped. Resuming this run continues from its last step.")
        return 128 + signal.SIGTERM
    except (JobFailure, EnvironmentFailure, TooFewTasks, LimitReached) as failure:
        if isinstance(failure, SamplerFailure) and failure.output:
            logger.error("The sampler's last output:\n%s", failure.output)
        heldout.fail(str(failure))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
