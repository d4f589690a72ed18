"""Has Harbor run one trial, and reads its result."""

import json
import math
import os
import re
from pathlib import Path
from typing import Any

from harbor.models.task.config import NetworkMode, TaskConfig
from harbor.models.trial.config import TrialConfig
from harbor.models.trial.error_policy import FailureCause
from harbor.trial.hooks import TrialEvent
from harbor.trial.trial import Trial

from environments.harbor.host.agent import Watched
from environments.harbor.host.messages import Ended
from environments.harbor.host.session import Refused, Session, current

QUOTED_BYTES = 4000
# The job keeps a harness's time, since it leaves out the waits for the model.
NEVER = 10**9
# Where the task sets no limit.
SOLUTION_SECONDS = 600
_PACKAGE = "environments.harbor.host"
_CLOUDS = {"e2b": "E2B", "daytona": "Daytona", "modal": "Modal"}


async def run_trial(session: Session) -> Ended:
    current.set(session)
    request, sandbox = session.request, session.settings.sandbox
    try:
        _prepare_task(session)
    except Refused as refusal:
        return Ended(failure=str(refusal))
    environment: dict[str, Any] = {"override_cpus": request.cpus, "override_memory_mb": request.memory_mb}
    if sandbox == "docker":
        environment["import_path"] = f"{_PACKAGE}.docker:Docker"
        # An engine refuses more cores than it has.
        environment["override_cpus"] = min(request.cpus, os.cpu_count() or math.inf)
    else:
        environment["import_path"] = f"{_PACKAGE}.cloud:{_CLOUDS[sandbox]}"
    harness = {"import_path": f"{_PACKAGE}.agent:Harness", "override_timeout_sec": NEVER}
    config = TrialConfig(
        task={"path": request.folder / "task"},
        trial_name=request.name,
        trials_dir=request.folder,
        environment=environment,
        agent=harness if request.agent == "harness" else {"name": request.agent},
    )
    trial = await Trial.create(config)
    if request.agent == "oracle":
        watched = Watched(trial.agent_environment)

        async def count_processes(_: object) -> None:
            if not session.is_cancelled:
                session.left_processes |= await watched.has_left_processes()

        trial.add_hook(TrialEvent.AGENT_START, lambda _: watched.begin())
        trial.add_hook(TrialEvent.AGENT_END, count_processes)
    return _ended(await trial.run(), trial.paths.trial_dir, session)


def _prepare_task(session: Session) -> None:
    request = session.request
    path, made = request.folder / "task/task.toml", request.folder / "task.json"
    config = (
        TaskConfig.model_validate_json(made.read_text())
        if made.exists()
        else TaskConfig.model_validate_toml(path.read_text())
    )
    # Such as the cloud provider's key, which is the operator's.
    private = os.environ.keys() - {*session.settings.secrets, "PATH", "HOME"}
    if read := private & set(re.findall(r"\$\{([^}:]+)", json.dumps(config.model_dump(mode="json")))):
        raise Refused(f"Its task.toml reads {min(read)}, which is a setting of the worker's.")
    config.agent.timeout_sec = config.agent.timeout_sec or SOLUTION_SECONDS
    if not request.networked:
        steps = config.steps or []
        verifiers = [config.verifier, *(step.verifier for step in steps)]
        agents = [config.agent, *(step.agent for step in steps)]
        for part in filter(None, (config.environment, *agents, *verifiers, *(each.environment for each in verifiers))):
            part.network_mode, part.allowed_hosts = NetworkMode.NO_NETWORK, None
    path.write_text(config.model_dump_toml())


def _ended(result: Any, folder: Path, session: Session) -> Ended:
    steps = result.step_results or []
    last = folder / "steps" / steps[-1].step_name if steps else folder
    ended = Ended(
        output=_tail(last / "verifier/test-stdout.txt"),
        solution_output=_tail(last / "agent/oracle.txt"),
        solution_code=int(code) if (code := _tail(last / "agent/exit-code.txt")).isdecimal() else 0,
        left_processes=session.left_processes,
    )
    if result.reward_valid:
        ended.rewards = result.verifier_result.rewards
        return ended
    errors = [each.exception_info for each in (result, *steps) if each.exception_info]
    if not errors or errors[0].policy.cause == FailureCause.VERIFIER_FAILED:
        ended.no_reward = f"The tests gave no reward{f' ({errors[0].exception_type})' if errors else ''}."
    elif errors[0].exception_type == Refused.__name__:
        ended.failure = errors[0].exception_message
    else:
        # Harbor quotes a failed command with all of its paths, and the cause comes last.
        said = errors[0].exception_message.rpartition("Stdout: ")[2].removesuffix(". Stderr: None. ")
        ended.failure = f"Harbor could not run the task ({errors[0].exception_type}).\n{said[-QUOTED_BYTES:].strip()}"
    return ended


def _tail(path: Path) -> str:
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - QUOTED_BYTES, 0))
        return file.read().decode(errors="replace").strip()
