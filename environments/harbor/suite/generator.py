"""Heldout's own file and data tasks. They need no network, and only a POSIX shell and its usual programs."""

import shlex
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, field_validator

from environments.harbor.suite import families
from environments.harbor.suite.families import Draw, Puzzle
from environments.harbor.task import SOLUTION_SCRIPT, TEST_SCRIPT, WORKDIR, File, HarborTask, Script

SUITE = "suite"
Difficulty = Literal["trivial", "easy", "medium", "hard"]
LEVELS: dict[Difficulty, list[Callable[[Draw], Puzzle]]] = {
    "trivial": [
        families.write_word,
        families.copy_file,
        families.rename_file,
        families.delete_file,
        families.append_word,
    ],
    "easy": [families.count_lines, families.sort_lines, families.first_lines, families.join_files, families.find_lines],
    "medium": [
        families.distinct_lines,
        families.replace_word,
        families.sum_column,
        families.filter_rows,
        families.move_logs,
    ],
    "hard": [families.group_totals, families.look_up, families.commonest_word, families.count_errors],
}
FAMILIES = {family.__name__: family for level in LEVELS.values() for family in level}
TEST_SECONDS = 60
_TEST = """#!/bin/sh
reward=1
wrong() {{ reward=0; echo "$1"; }}
holds() {{
  if [ ! -f "{workdir}/$1" ]; then wrong "$1 is missing."
  elif [ "$(head -c 65536 "{workdir}/$1")" != "$2" ]; then wrong "$1 does not hold what it should."
  fi
}}
gone() {{ [ ! -e "{workdir}/$1" ] || wrong "$1 is still there."; }}
{checks}
echo $reward > /logs/verifier/reward.txt
"""


class SuiteSettings(BaseModel):
    model_config = ConfigDict(extra="forbid")

    difficulty: Difficulty = "easy"
    # In place of the difficulty's.
    families: list[str] = []

    @field_validator("families")
    @classmethod
    def _known(cls, families: list[str]) -> list[str]:
        if unknown := [name for name in families if name not in FAMILIES]:
            raise ValueError(f"names {unknown[0]!r}, which is not one of {', '.join(FAMILIES)}")
        return families

    def draws(self, seed: int) -> Iterator[tuple[str, str]]:
        """The arguments of `generate`, without end. The families take turns, so a short list has them all."""
        families = self.families or [family.__name__ for family in LEVELS[self.difficulty]]
        return ((families[index % len(families)], f"{seed}-{index}") for index in count())


def source(settings: dict[str, Any]) -> dict[str, Any]:
    """The fields of a recipe's `environment`."""
    chosen = SuiteSettings.model_validate(settings)
    label = f"File and data tasks: {', '.join(chosen.families) or chosen.difficulty}"
    return {"adapter": "harbor", "name": SUITE, "label": label[:200], "settings": settings}


def puzzle_of(family: str, draw: str) -> Puzzle:
    return FAMILIES[family](Draw(f"{family} {draw}"))


def generate(family: str, draw: str) -> HarborTask:
    puzzle = puzzle_of(family, draw)
    checks = [
        shlex.join(["gone", path] if lines is None else ["holds", path, "\n".join(lines)])
        for path, lines in {**puzzle.before, **puzzle.after}.items()
    ]
    test = _TEST.format(workdir=WORKDIR, checks="\n".join(checks))
    return HarborTask(
        name=f"{family}-{draw}".replace("_", "-"),
        instruction=puzzle.instruction,
        files={f"{WORKDIR}/{path}": _file("\n".join(lines) + "\n") for path, lines in puzzle.before.items()},
        tests=Script(files={TEST_SCRIPT: _file(test)}, seconds=TEST_SECONDS),
        solution=Script(files={SOLUTION_SCRIPT: _file(f"#!/bin/sh\n{puzzle.command}\n")}),
    )


def _file(text: str) -> File:
    return File(content=text.encode())
