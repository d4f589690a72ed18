"""What a recipe needs of a worker besides the training libraries, by the labels that recipes/runtime.py gives one."""

from collections.abc import Mapping

from environments.adapters.extras import ADAPTER_LIBRARIES
from environments.adapters.hosts import AddressRefused, check_settings
from environments.adapters.reasoning_gym_families import families
from environments.adapters.registry import ADAPTERS
from environments.graders.spec import GraderSpec, MathPart, PythonPart
from recipes.definition import TaskSource
from recipes.runtime import SANDBOX_LABEL, adapter_label


def unmet_need(source: TaskSource, grader: GraderSpec, labels: Mapping[str, str]) -> str | None:
    """Why a worker with these labels cannot host the environment."""
    adapter = source.adapter
    if adapter_label(adapter) not in labels:
        if adapter in ADAPTER_LIBRARIES:
            return f"No online worker has {ADAPTER_LIBRARIES[adapter]}. Install the `{adapter}` extra on one."
        if adapter not in ADAPTERS:
            return f"No online worker has the adapter {adapter}. Install its package on one."
    if _executes_code(source, grader) and SANDBOX_LABEL not in labels:
        return "Its grading executes code, and no online worker has a sandbox. Install bubblewrap on one."
    try:
        check_settings(source.settings)
    except AddressRefused as refusal:
        return str(refusal)
    return None


def _executes_code(source: TaskSource, grader: GraderSpec) -> bool:
    family = families().get(source.name) if source.adapter == "reasoning_gym" else None
    scorer = family is not None and family.executes_replies
    return scorer or any(isinstance(part, MathPart | PythonPart) for part in grader.parts)
