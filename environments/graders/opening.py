"""Turns a specification into something that grades."""

import os
from functools import cache
from pathlib import Path

from environments.graders.composed import Composed
from environments.graders.executing import MATH_SECONDS, Executor
from environments.graders.grade import Grader
from environments.graders.process import LOAD_SECONDS
from environments.graders.spec import GraderSpec, MathPart, PythonPart
from environments.graders.text import GRADERS

GRADER_INPUT = "grader"


def open_grader(spec: GraderSpec, system_prompt: str = "", host_has_network: bool = False) -> Grader | None:
    """None when the environment judges by itself."""
    if spec.kind == "composed":
        files = Path(os.environ.get("HELDOUT_INPUTS", ""), GRADER_INPUT)
        return Composed(spec, _executor(files, system_prompt, host_has_network))
    return GRADERS.get(spec.kind)


# Graders share their processes, since Math-Verify takes seconds to start.
_executor = cache(Executor)


def most_seconds(spec: GraderSpec) -> float:
    """The longest that the parts which run code may take over one attempt, with their loading."""
    limits = [part.timeout_seconds for part in spec.parts if isinstance(part, PythonPart)]
    limits += [MATH_SECONDS for part in spec.parts if isinstance(part, MathPart)]
    return sum(LOAD_SECONDS + limit for limit in limits)
