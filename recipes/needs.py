"""What a recipe needs of a worker besides the training libraries, by the labels that recipes/runtime.py gives one."""

from collections.abc import Mapping

from environments.adapters.hosts import AddressRefused, check_settings
from environments.adapters.registry import BUILT_IN, adapter_named
from environments.graders.spec import GraderSpec, MathPart, PythonPart
from recipes.definition import TaskSource
from recipes.runtime import SANDBOX_LABEL, adapter_label


def unmet_need(source: TaskSource, grader: GraderSpec, labels: Mapping[str, str]) -> str | None:
    """Why a worker with these labels cannot host the environment."""
    adapter = adapter_named(source.adapter)
    if adapter_label(adapter.name) not in labels:
        if adapter.libraries:
            return f"No online worker has {adapter.libraries[0]}. Install the `{adapter.name}` extra on one."
        if adapter.name not in BUILT_IN:
            return f"No online worker has the adapter {adapter.name}. Install its package on one."
    if _executes_code(source, grader) and SANDBOX_LABEL not in labels:
        return "Its grading executes code, and no online worker has a sandbox. Install bubblewrap on one."
    try:
        check_settings(source.settings)
    except AddressRefused as refusal:
        return str(refusal)
    return None


def _executes_code(source: TaskSource, grader: GraderSpec) -> bool:
    family = adapter_named(source.adapter).family(source.name)
    scorer = family is not None and family.executes_replies
    return scorer or any(isinstance(part, MathPart | PythonPart) for part in grader.parts)
