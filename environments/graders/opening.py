"""Turns a specification into something that grades. Only the environment host calls this."""

import os
from pathlib import Path

from environments.graders.composed import Composed
from environments.graders.grade import Grader
from environments.graders.spec import GraderSpec
from environments.graders.text import GRADERS

GRADER_INPUT = "grader"


def open_grader(spec: GraderSpec) -> Grader | None:
    """None when the environment judges by itself."""
    if spec.kind == "composed":
        return Composed(spec, Path(os.environ.get("HELDOUT_INPUTS", ""), GRADER_INPUT))
    return GRADERS.get(spec.kind)
