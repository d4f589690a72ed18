"""Fixes a warm start's dataset when its recipe is saved, so that nothing which later befalls the run can change it."""

import tempfile
from collections import deque

from recipes.queries.datasets import examples_of
from recipes.queries.ended import ended_run
from recipes.warm_start import DATASET_NAME, MAX_EXAMPLES, WARM_START_FOLDER, Example, WarmStart
from runs.actions.uploads import store_upload
from runs.models import Run
from runs.protocol.spec import Input
from teams.models import Membership
from teams.refusals import Conflict

FIELD = "warm_start.run"
# The job leaves out the tasks that its own environment holds back, so it is given more than it needs.
SPARE = 2


def pin_warm_start(member: Membership, warm_start: WarmStart) -> tuple[WarmStart, Input | None]:
    if warm_start.run is None:
        return warm_start.model_copy(update={"sha256": None}), None
    run = ended_run(member, warm_start.run, FIELD, "attempts")
    try:
        examples = examples_of(run)
    except Conflict as refusal:
        raise Conflict(refusal.message, FIELD) from None
    system = _recipes_system_prompt(run)
    # The latest, because they come from the best model.
    lines = deque((_portable(each, system).line() for each in examples), min(SPARE * warm_start.examples, MAX_EXAMPLES))
    if not lines:
        sentence = "Its passed attempts are at held-out tasks, or their traces hold no prompt and reply."
        raise Conflict(f"{run.name} has nothing to learn from. {sentence}", FIELD)
    with tempfile.TemporaryFile() as file:
        file.writelines(lines)
        file.seek(0)
        stored = store_upload(member, DATASET_NAME, file).as_stored_file()
    pinned = warm_start.model_copy(update={"run": str(run.id), "sha256": stored.sha256})
    return pinned, Input(name=WARM_START_FOLDER, files=[stored], origin=f"run {run.id}")


def _recipes_system_prompt(run: Run) -> str | None:
    manifest = run.evidence.manifest if hasattr(run, "evidence") else None
    prompt = (manifest or {}).get("recipe", {}).get("prompt")
    return str(prompt.get("system", "")) if isinstance(prompt, dict) else None


def _portable(example: Example, system: str | None) -> Example:
    """Without the source's system prompt: the job puts its own recipe's there, as in a rollout. A harness's stays."""
    first, *rest = example.messages
    if example.harness or first["role"] != "system":
        return example
    own = "" if system is None else str(first.get("content")).removeprefix(system).lstrip("\n")
    return example.model_copy(update={"messages": [*([first | {"content": own}] if own else []), *rest]})
