"""What adapters are made of: a declaration, a model of their settings, and tasks drawn by seed."""

import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from environments.episodes import EnvironmentFailure, Task

if TYPE_CHECKING:
    from environments.check.findings import Family
    from environments.graders import Grader

# Drawing a task here can mean a page load or a request, so a source is given up on sooner than a generator is.
# Of equally likely tasks, the last is then missed about once in 20,000 times.
MIN_REPEATS = 50
REPEATS_PER_TASK = 10


@dataclass(frozen=True, kw_only=True)
class Adapter:
    """What the console and the workers know of an adapter without importing its library."""

    # Also the name of its folder, and of the extra that installs its libraries.
    name: str
    # Its `Environment`, as `module:Class`. Empty for an installed package's, which only the host process may load.
    environment: str = ""
    # The distributions that not every worker has. The first one's version becomes a label of the worker.
    libraries: tuple[str, ...] = ()
    # The distribution of its library, where that runs in a team's package and never in Heldout's own Python.
    package: str = ""
    # For such a package: the version of Python that the library needs, and what the adapter needs beside it.
    python: str = ""
    requirements: tuple[str, ...] = ()
    # The programs that it runs from the system's folders, which not every worker has.
    programs: tuple[str, ...] = ()
    needs_sandbox: bool = False
    # The operator's input folder that holds its data, where Heldout may not ship or download that.
    folder: str = ""
    judge: Literal["environment", "grader", "either"] = "either"
    # What a reply is: the answer to a question, a move in a game, or a call by an agent harness. None if it varies.
    replies: Literal["answer", "move", "harness"] | None = None
    # For a client of environment servers, the name of their protocol.
    protocol: str = ""
    # Whether a shipped recipe for one of its environments gives good defaults for the others.
    shares_defaults: bool = False
    # Whether it can read a team's task set, which the setting `sha256` then names.
    reads_task_sets: bool = False
    # The environment to open when a recipe names none.
    default_name: str = ""
    # All its environments, if they are few.
    names: tuple[str, ...] = ()
    # The builder validates a recipe's settings with it.
    settings_model: type[BaseModel] | None = None
    # The group and the label under which the builder offers it, where its catalog entries name no environment.
    offer: tuple[str, str] | None = None

    @property
    def project(self) -> str:
        """Its id in the catalog."""
        return self.name.replace("_", "-")

    @property
    def needs_harness(self) -> bool:
        return self.replies == "harness"

    def problem(self, name: str, settings: dict[str, Any]) -> str | None:
        """Why a recipe cannot name this environment with these settings."""
        if self.names and name not in self.names:
            return f"The adapter {self.name} has no environment {name!r}. It has: {', '.join(self.names)}."
        return None

    def has_programs(self) -> bool:
        return all(shutil.which(program, path=f"/usr/local/bin:{os.defpath}") for program in self.programs)

    def data_folder(self) -> Path:
        """In the host process."""
        path = Path(os.environ.get("HELDOUT_INPUTS", ""), self.folder)
        if not path.is_dir():
            raise EnvironmentFailure(
                f"The adapter {self.name} reads its data from an input folder named {self.folder}."
            )
        return path

    def media(self, name: str, settings: dict[str, Any]) -> list[str]:
        """Which of `image` and `audio` the model must be able to take, as far as is known beforehand."""
        return []

    def family(self, name: str) -> "Family | None":
        """What a stored survey found out about this environment."""
        return None

    def levels(self, name: str) -> dict[str, dict[str, Any]]:
        """The settings of each difficulty, easiest first."""
        family = self.family(name)
        return family.levels if family else {}

    def source(self, name: str, settings: dict[str, Any]) -> dict[str, Any]:
        """The fields of a recipe's `environment`, where the builder's own would not do."""
        return {}


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def read(cls, settings: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(settings)
        except ValidationError as error:
            first = error.errors()[0]
            name = ".".join(map(str, first["loc"]))
            if first["type"] == "extra_forbidden" and len(first["loc"]) == 1:
                known = ", ".join(cls.model_fields) or "none"
                raise EnvironmentFailure(f"The environment has no setting {name}. It has: {known}.") from None
            raise EnvironmentFailure(f"The environment's setting {name} is not valid. {first['msg']}.") from None


def refuse_grader(grader: "Grader | None", judge: str) -> None:
    if grader is not None:
        raise EnvironmentFailure(f"{judge} judges its own episodes. Choose the grader `environment`.")


def seeded_tasks(task_at: Callable[[int], Task], seed: int) -> Iterator[Task]:
    """Ends when seeds have long brought nothing new. They are scattered, since neighbours often share tasks."""
    seeds, seen, last_new = Random(seed), set[str](), 0
    for draw in count():
        task = task_at(seeds.getrandbits(31))
        if task.id not in seen:
            seen.add(task.id)
            last_new = draw
        elif draw - last_new > MIN_REPEATS + REPEATS_PER_TASK * len(seen):
            return
        yield task
