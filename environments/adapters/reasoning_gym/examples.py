"""Writes the catalog's examples: `python -m environments.adapters.reasoning_gym.examples [FILE]`.

This runs Reasoning Gym's code, so nothing in the console imports it.
"""

import json
import os
import random
import re
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

import reasoning_gym

from environments.graders import GRADERS, TextGrader

GENERATED = Path(__file__).parent / "generated.json"
PROJECT = "reasoning-gym"
SEED = 0
# A grader fits a family if it passes the reference answers of this many tasks.
SAMPLE = 50


def generated() -> dict[str, dict[str, Any]]:
    # `composite` only mixes the other families.
    families = sorted(set(reasoning_gym.factory.DATASETS) - {"composite"})
    return {f"{PROJECT}.{family}": _describe(family) for family in families}


def _describe(family: str) -> dict[str, Any]:
    # Some families draw from the global generator as well as from their own.
    random.seed(SEED)
    tasks = reasoning_gym.create_dataset(family, seed=SEED, size=SAMPLE)
    first = tasks[0]
    source = f"Reasoning Gym {metadata.version(PROJECT)}, default settings, seed {SEED}"
    example = {"kind": "generated", "prompt": first["question"], "answer": first["answer"], "source": source}
    graders = [name for name, grader in GRADERS.items() if all(_fits(grader, task["answer"]) for task in tasks)]
    return {"example": example, "graders": graders}


def _fits(grader: TextGrader, expected: str | None) -> bool:
    # Where the answer is a fraction or a formula, its form is what is asked for, and only the library can judge that.
    answer = expected and re.fullmatch(r"-?[\d,]+(\.\d+)?", expected) and grader.read(expected)
    return bool(answer and expected and grader.agrees(answer, expected))


def main() -> None:
    if os.environ.get("PYTHONHASHSEED") != "0":
        # Several families walk through sets, whose order is fixed only when the interpreter starts.
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
    path = Path(sys.argv[1]) if sys.argv[1:] else GENERATED
    path.write_text(json.dumps(generated(), indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
